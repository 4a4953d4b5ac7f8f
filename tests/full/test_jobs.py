"""Jobs and servers that are killed, on one machine and on a real local Ray."""

import json
import subprocess
import sys
import time

import openai
import psutil
import pytest

from outrider import Sampling
from tests.batch import reviews
from tests.cli.test_commands import OUTRIDER
from tests.serving import serving

pytestmark = pytest.mark.full


@pytest.fixture(scope="module")
def batch(target, tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    (folder / "in.txt").write_text("".join(f"the type of object {n}\n" for n in range(2000)))

    def start(output, *more):
        flags = ["--temperature", "0.9", "--seed", "1", "--max-tokens", "40", "--threads", "1"]
        command = [*OUTRIDER, "batch", target, "in.txt", output, *flags, *more]
        return subprocess.Popen(command, cwd=folder, stderr=subprocess.PIPE, text=True)

    unbroken = start("unbroken.jsonl")
    assert "2,000 rows, of which 0 failed" in unbroken.communicate()[1]
    start.same = lambda name: (folder / name).read_text() == (folder / "unbroken.jsonl").read_text()
    return start


def wait_for(process, words):
    assert any(words in line for line in process.stderr)


def workers(process, title):
    children = psutil.Process(process.pid).children(recursive=True)
    return [c for c in children if c.status() != "zombie" and title in " ".join(c.cmdline())]


def test_a_job_killed_three_times_gives_the_rows_of_an_unbroken_one(batch):
    for share in ("20%", "50%", "80%"):
        with batch("killed.jsonl") as process:
            wait_for(process, share)
            process.kill()
    assert "Going on after 1," in batch("killed.jsonl").communicate()[1]
    assert batch.same("killed.jsonl")


def test_two_ray_workers_give_the_same_rows_though_one_is_killed(batch):
    with batch("ray.jsonl", "--ray", "local", "--workers", "2") as process:
        wait_for(process, "30%")
        victim, _ = workers(process, "ray::MapWorker")
        victim.kill()
        wait_for(process, "2,000 rows, of which 0 failed")
    assert process.returncode == 0 and batch.same("ray.jsonl")


def test_a_table_with_a_template_and_fields_is_the_same_on_ray(target, tmp_path):
    written = reviews.export(tmp_path / "in.csv", 200)
    for output, *more in (["here.csv"], ["ray.csv", "--ray", "local", "--workers", "2"]):
        command = [*OUTRIDER, "batch", target, "in.csv", output, *reviews.FLAGS, *more]
        subprocess.run(command, cwd=tmp_path, check=True, timeout=300)
    rows = reviews.read(tmp_path / "ray.csv")
    assert rows == reviews.read(tmp_path / "here.csv")
    assert {row["id"]: row["Review Text"] for row in rows} == written
    assert {row["label"] for row in rows} == set(reviews.LABELS)


def test_a_workers_error_comes_back_as_one_line(batch):
    _, said = batch("never.jsonl", "--ray", "local", "--max-context", "99999").communicate()
    assert (
        said.splitlines()[-1].startswith("Error: max_context is 99,999") and "Traceback" not in said
    )


def test_two_replicas_answer_as_one_server_and_come_back_after_a_kill(target, plain):
    def ask(topic, *later, **options):
        messages = [{"role": "user", "content": f"{topic} " + "type " * 20}, *later]
        expected = plain.generate(messages, Sampling(temperature=1, seed=2, max_tokens=20)).text
        options |= {"model": "m", "messages": messages, "seed": 2, "max_tokens": 20}
        return expected, server.client.chat.completions.create(**options)

    with serving(target, "--ray", "local", "--replicas", 2) as server:
        for topic in "abcdef":
            expected, chunks = ask(topic, stream=True)
            assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected
            expected, answer = ask(topic, {"role": "user", "content": "And?"})
            assert answer.choices[0].message.content == expected
            assert answer.usage.prompt_tokens_details.cached_tokens > 20
        assert server.call("/v1/models", Authorization="").status == 401
        assert json.loads(server.call("/v1/completions", "{").text)["error"]

        for replica in (before := workers(server.process, "ray::ServeReplica")):
            replica.kill()
        assert len(before) == 2
        for _ in range(100):
            try:
                expected, answer = ask("again")
                break
            except openai.InternalServerError:
                time.sleep(0.5)
        assert answer.choices[0].message.content == expected
    assert server.process.returncode == 0


DEADLY_ROW = """
import functools, os, sys
from outrider import Engine
from outrider.cli import flags, main

def dying(*arguments, **options):
    engine = Engine(*arguments, **options)
    own = engine.stream
    engine.stream = lambda p, *a, **k: os._exit(1) if "deadly" in str(p) else own(p, *a, **k)
    return engine

recipe = flags.EngineFlags.recipe
changed = lambda usual: functools.partial(dying, *usual.args, **usual.keywords)
flags.EngineFlags.recipe = lambda *a: changed(recipe(*a))
main()
"""


def test_a_row_that_always_ends_its_worker_fails_alone(target, tmp_path):
    (tmp_path / "in.txt").write_text("one\ntwo\ndeadly\nfour\n")
    job = ["batch", target, "in.txt", "out.jsonl", "--max-tokens", "4", "--ray", "local"]
    command = [sys.executable, "-c", DEADLY_ROW, *job, "--workers", "1"]
    subprocess.run(command, cwd=tmp_path, check=True, timeout=300)
    rows = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    assert ["ended its worker" in (row["error"] or "") for row in rows] == [0, 0, 1, 0]
