import contextlib
import json
import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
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


def test_64_rough_clients_on_all_routes_cause_no_failure_and_no_growth(marked):
    schema = {"type": "object", "properties": {"on": {"type": "boolean"}}}
    function = {"name": "f", "parameters": schema}

    def bodies(text):
        chat, most = [{"role": "user", "content": text}], {"max_tokens": 40}
        tools = [{"type": "function", "function": function}]
        return {
            "/v1/chat/completions": {"messages": chat, "tools": tools, "n": 2, **most},
            "/v1/completions": {"prompt": text, "echo": True, "logprobs": 2, **most},
            "/v1/responses": {"input": text, "max_output_tokens": 40},
            "/v1/messages": {"messages": chat, "tools": [{"name": "f"}], **most},
            "/v1/messages/count_tokens": {"messages": chat},
            "/tokenize": {"prompt": text[:100_000]},
            "/detokenize": {"tokens": [7, 70]},
        }

    def client(number):
        choices = random.Random(number)
        while time.monotonic() < end:
            length = 3_900_000 if choices.random() < 0.005 else choices.choice([1, 50, 300, 5000])
            path, body = choices.choice(list(bodies("a b" * (length // 3) + "c").items()))
            if path.startswith("/v1"):
                body["stream"] = choices.random() < 0.5
            if choices.random() < 0.2:
                body[choices.choice(list(body))] = choices.choice(
                    [[], {}, -1, "\ud800", [{}] * 999]
                )
            with contextlib.closing(server.send(path, body)) as connection:
                if choices.random() < 0.8:  # or it hangs up at once
                    response = connection.getresponse()
                    assert response.status < 500, (path, response.read())
                    response.read(choices.choice([None, None, 300]))
                    response.close()

    flags = ["--drafters", "lookup(memory=4096)", "--kv-memory", 20_000_000, "--threads", 1]
    with serving(marked, *flags) as server, ThreadPoolExecutor(64) as pool:
        end, memory = time.monotonic() + SECONDS, []
        running = pool.map(client, range(64))
        with server.health_checks(every=0.1) as waits:
            while time.monotonic() < end:
                memory.append(psutil.Process(server.process.pid).memory_info().rss)
                time.sleep(0.1)
        list(running)
        server.wait_for(lambda m: not m["running"] and not m["waiting"])
        # Reading a next turn ahead holds pages for a while. A leak would hold them for good.
        metrics = server.wait_for(lambda m: m["kv_bytes"] == m["cached_kv_bytes"])
        assert "Traceback" not in server.log.read_text()
    third = len(memory) // 3
    middle, last = (statistics.median(memory[n * third : (n + 1) * third]) for n in (1, 2))
    print(
        f"/health: at most {max(waits):.3f} s. Memory: {middle / 1e6:.0f}, then {last / 1e6:.0f} MB"
    )
    statuses = {name.split()[1] for name in metrics if name.startswith("requests_total")}
    assert {"200", "400"} <= statuses <= {"200", "400", "429", "499"}
    assert last < 1.1 * middle
