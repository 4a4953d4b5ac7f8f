import contextlib
import json
import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from outrider import Sampling
from tests.serving import serving

pytestmark = pytest.mark.full

SECONDS = 120


def test_64_unruly_clients_get_their_solo_answers_and_leak_nothing(target, draft, plain):
    prompts = [f"the type of object {n} is " * (1 + n % 5) for n in range(40)]
    options = {"temperature": 0.8, "seed": 1, "max_tokens": 100}
    solo = {prompt: plain.generate(prompt, Sampling(**options)).text for prompt in prompts}

    def client(number):
        choices, finished = random.Random(number), 0
        while time.monotonic() < end:
            body = options | {"model": "m", "prompt": choices.choice(prompts), "stream": True}
            with contextlib.closing(server.send("/v1/completions", body)) as connection:
                if number % 8 == 1:  # never reads
                    time.sleep(choices.uniform(5, 20))
                    continue
                response = connection.getresponse()
                assert response.status == 200
                if number % 3 == 0:  # hangs up
                    response.read(choices.randrange(2000))
                    response.close()
                    continue
                *events, done = (line[6:] for line in response.read().split(b"\n") if line)
                text = "".join(json.loads(event)["choices"][0]["text"] for event in events)
                assert (text, done) == (solo[body["prompt"]], b"[DONE]")
                finished += 1
        return finished

    flags = [
        "--drafters",
        f"lookup(memory=4096),model:{draft}",
        "--draft-tokens",
        2,
        "--threads",
        1,
    ]
    with serving(target, *flags) as server, ThreadPoolExecutor(64) as pool:
        end, memory = time.monotonic() + SECONDS, []
        counts = pool.map(client, range(64))
        while time.monotonic() < end:
            assert server.call("/health").status == 200
            memory.append(server.metrics()["process_resident_memory_bytes"])
            time.sleep(1)
        assert sum(counts) > 100
        metrics = server.wait_for(lambda m: not m["running"] and not m["waiting"])
        assert "Traceback" not in server.log.read_text()
    statuses = {name.split()[1] for name in metrics if name.startswith("requests_total")}
    assert statuses == {"200", "499"}
    assert metrics["kv_bytes"] == metrics["cached_kv_bytes"]
    assert 0 < metrics["accepted_total"] < metrics["drafted_total"]
    assert memory[-1] < 1.1 * memory[len(memory) // 3]
