"""`outrider serve`: as a real process on a port of its own, or on a thread."""

import contextlib
import functools
import http.client
import json
import re
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from pathlib import Path
from unittest import mock

import openai
from fastapi.testclient import TestClient
from prometheus_client.parser import text_string_to_metric_families

from outrider import cli

_HEALTH_CHECKS = """
import http.client, select, sys, time
while True:
    start, connection = time.perf_counter(), http.client.HTTPConnection("127.0.0.1", {port})
    connection.request("GET", "/health")
    assert connection.getresponse().status == 200
    print(time.perf_counter() - start, flush=True)
    connection.close()
    if select.select([sys.stdin], [], [], {every})[0]:
        break
"""


def metrics_in(text):
    return {
        sample.name.removeprefix("outrider_")
        + "".join(f" {v}" for v in sample.labels.values()): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }


class Server:
    def __init__(self, process, log, key):
        self.process, self.log, self.key = process, log, key
        while not (found := re.search(r"Serving on (http://\S+:(\d+))", log.read_text())):
            assert process.poll() is None, log.read_text()
            time.sleep(0.01)
        self.url, self.port = found[1], int(found[2])

    @functools.cached_property
    def client(self):
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=self.key or "none", max_retries=0)

    def send(self, path, body=None, **headers):
        """Return the connection, with the answer unread."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=300)
        data = json.dumps(body) if isinstance(body, dict) else body
        headers = {"Authorization": f"Bearer {self.key}"} | headers
        connection.request("GET" if body is None else "POST", path, data, headers)
        return connection

    def call(self, path, body=None, **headers):
        with contextlib.closing(self.send(path, body, **headers)) as connection:
            response = connection.getresponse()
            response.text = response.read().decode()
            return response

    @contextlib.contextmanager
    def health_checks(self, every):
        """Yield a list, which gets the seconds that each check took when the block ends.

        The checks come from another process, so the time of this one's threads is not in them.
        """
        command = [sys.executable, "-c", _HEALTH_CHECKS.format(port=self.port, every=every)]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as checking:
            waits = [float(checking.stdout.readline())]
            yield waits
            waits += map(float, checking.communicate()[0].split())
        assert checking.returncode == 0

    def metrics(self):
        return metrics_in(self.call("/metrics").text)

    def wait_for(self, condition):
        for _ in range(1200):
            if condition(metrics := self.metrics()):
                return metrics
            time.sleep(0.05)
        raise AssertionError(metrics)


@contextlib.contextmanager
def serving_here(*arguments):
    """Run the command on a thread, which starts sooner. Yield a client of the app that it makes."""
    made, done = Future(), threading.Event()

    def run(app, *_):
        made.set_result(app)
        done.wait()

    command = ["serve", "--port", "0", *map(str, arguments)]
    with mock.patch("outrider.server.process.run", run), ThreadPoolExecutor() as pool:
        running = pool.submit(cli.app, command, standalone_mode=False)
        try:
            wait([made, running], return_when=FIRST_COMPLETED)
            assert made.done(), running.result()
            with TestClient(made.result(), "http://localhost", client=("127.0.0.1", 1)) as client:
                yield client
        finally:
            done.set()
        running.result()


@contextlib.contextmanager
def serving(model, *flags, key="sesame", python=sys.executable, name="m"):
    command = [
        python,
        "-m",
        "outrider",
        "serve",
        *[model] * bool(model),
        "--port",
        "0",
        *["--name", name] * bool(name),
    ]
    with tempfile.NamedTemporaryFile() as log:
        arguments = map(str, [*command, *["--api-key", key] * bool(key), *flags])
        process = subprocess.Popen(list(arguments), stdout=log, stderr=log)
        try:
            yield Server(process, Path(log.name), key)
        finally:
            process.terminate()
            try:
                process.wait(30)
            finally:
                process.kill()
