"""Fields that clients really send, scoring, and several models on one port."""

import json
import logging
import shutil

import httpx2
import numpy as np
import pytest
import torch

from outrider import Engine, Model, OutriderError, Sampling
from outrider.server import bodies
from outrider.server.app import Settings
from outrider.server.models import Entry, Models
from tests import scripted, tiny
from tests.serving import serving_here

CHAT, PATH = [{"role": "user", "content": "Hi"}], "/v1/chat/completions"


def said(response):
    return response.json()["choices"][0]["message"]["content"]


def test_harmless_fields_are_ignored_and_the_model_may_be_missing_or_in_another_case(post, writes):
    writes("Yes.", "Yes.")
    parts = [{"type": "text", "text": text, "cache_control": {}} for text in ("One", "two")]
    harmless = {"keep_alive": "5m", "best_of": 1, "max_tokens": -1, "cache_control": {"a": 1}}
    assert said(post(PATH, messages=[{"role": "user", "content": parts}], **harmless)) == "Yes."
    assert "One\ntwo" in writes.prompts[0]
    assert said(post(PATH, messages=CHAT, model="M")) == "Yes."


def test_a_seed_of_minus_one_is_drawn_anew(post):
    seeds = {post(PATH, messages=CHAT, seed=-1, max_tokens=1).json()["seed"] for _ in range(3)}
    assert len(seeds) == 3


def test_llama_cpps_and_vllms_options_are_honoured(engine, post):
    def tokens(**fields):
        body = {"prompt": "a", "temperature": 0, "max_tokens": 30} | fields
        return post("/v1/completions", **body).json()["usage"]["completion_tokens"]

    assert tokens(stop_token_ids=[engine.generate("a", Sampling(max_tokens=1)).tokens[0]]) == 1
    assert tokens(logit_bias={"1": 50}) == 1 and tokens(ignore_eos=True) == 30
    expected = engine.generate(CHAT, Sampling(repetition_penalty=9, max_tokens=30)).content
    assert (
        said(post(PATH, messages=CHAT, repeat_penalty=9, temperature=0, max_tokens=30)) == expected
    )
    usages = [post(PATH, messages=CHAT, max_tokens=1, cache_prompt=c).json() for c in (True, False)]
    assert [bool(u["usage"]["prompt_tokens_details"]["cached_tokens"]) for u in usages] == [1, 0]


def test_reasoning_effort_reaches_the_template_in_words_that_it_takes(marked):
    picky = "{{ raise_exception('no') if reasoning_effort == 'high' }}"
    engine = Engine(Model(marked, chat_template=picky + scripted.template()))
    asked = list(map(engine.tokenizer.dialect.effort_variables, ("none", "medium", "max")))
    found = [(each["enable_thinking"], each["reasoning_effort"]) for each in asked]
    assert found == [(False, "low"), (True, "medium"), (True, "xhigh")]


def test_a_suffix_is_filled_in_with_the_models_own_tokens(post, writes, plain):
    writes("b")
    assert post("/v1/completions", prompt="a", suffix="c").json()["choices"][0]["text"] == "b"
    assert writes.prompts == ["<|fim_prefix|>a<|fim_suffix|>c<|fim_middle|>"]
    with scripted.served_here(plain, Settings(1)) as url:  # which has no such tokens
        body = {"prompt": "a", "suffix": "c"}
        refusal = httpx2.post(f"{url}/v1/completions", json=body, trust_env=False)
    assert refusal.json()["error"]["param"] == "suffix"


@pytest.mark.parametrize(
    ("family", "backend"), [("llama", "native"), ("qwen3_5_text", "native"), ("llama", "torch")]
)
def test_a_prompt_is_scored_as_transformers_scores_it_even_if_it_is_cached(
    tmp_path, family, backend
):
    model, tokens = tiny.rounded(tiny.RANDOM_MODELS[family]()), list(range(5, 135))
    weights = "bf16" if backend == "native" else "f32"
    engine = Engine(tiny.save(model, tmp_path), weights=weights, backend=backend)
    plain = engine.generate(tokens, Sampling(max_tokens=5))
    scored = engine.generate_many([tokens] * 2, Sampling(max_tokens=5, prompt_logprobs=1))
    with torch.no_grad():
        expected = model(torch.tensor([tokens])).logits[0].log_softmax(-1)[range(129), tokens[1:]]
    for result in scored:
        assert result.tokens == plain.tokens
        np.testing.assert_allclose([p.logprob for p in result.prompt_logprobs], expected, atol=0.1)


@pytest.mark.parametrize("most", [0, 2])
def test_echo_gives_an_entry_for_every_token_of_the_prompt(engine, post, most):
    body = {"prompt": "ab<|other|>c", "echo": True, "logprobs": 1, "max_tokens": most, "seed": 0}
    answer = post("/v1/completions", **body).json()
    (choice,) = answer["choices"]
    found = choice["logprobs"]
    scored = engine.generate("ab<|other|>c", Sampling(max_tokens=1, prompt_logprobs=0))
    assert found["token_logprobs"][:4] == [None, *(p.logprob for p in scored.prompt_logprobs)]
    assert found["text_offset"][:4] == [0, 1, 2, 11] and choice["text"].startswith("ab<|other|>c")
    assert len(found["tokens"]) - 4 == answer["usage"]["completion_tokens"] == most


def test_text_goes_to_tokens_and_back(engine, post):
    for key in ("prompt", "content"):
        tokens = post("/tokenize", **{key: "é<|other|>"}).json()["tokens"]
        assert tokens == engine.encode("é<|other|>")
        assert post("/detokenize", tokens=tokens).json()[key] == "é<|other|>"
    assert post("/tokenize", messages=CHAT).json()["count"] == len(engine.encode(CHAT))
    assert post("/detokenize", tokens=[10**6]).json()["error"]["param"] == "tokens"


def test_rejected_guesses_from_another_requests_text_are_not_shown(engine, post, writes):
    writes("The key is QZJXKVW.", "The key is unknown.", "The key is unknown.")
    post(PATH, messages=CHAT)
    rejected = engine.metrics.drafted - engine.metrics.accepted
    post(PATH, messages=CHAT)  # it is drafted from the first answer, but does not see the guesses
    assert engine.metrics.drafted - engine.metrics.accepted > rejected
    body = {"messages": CHAT, "stream": True, "stream_options": {"include_steps": True}}
    lines = post(PATH, **body).text.splitlines()
    trees = [json.loads(line[6:])["step"]["tree"] for line in lines if '"step"' in line]
    assert not set("QZJXKVW") & {node["text"] for tree in trees for node in tree}
    assert any(node["accepted"] for tree in trees for node in tree)


def test_a_server_with_no_key_answers_only_to_its_own_names(engine):
    with scripted.served_here(engine, Settings(1, hosts={"mine.test"})) as url:

        def status(host):
            return httpx2.head(f"{url}/health", headers={"Host": host}, trust_env=False).status_code

        assert set(map(status, ("localhost:1", "127.0.0.1", "[::1]:80", "Mine.test:8"))) == {200}
        assert set(map(status, ("other.example", "localhost.example", "127.0.0.1.example"))) == {
            403
        }


@pytest.mark.parametrize(
    "body",
    [
        {"messages": [3] * 1_000_000},
        {"messages": [{}] * 900_000},
        {"messages": CHAT, "logit_bias": {f"x{n}": "" for n in range(200_000)}},
        {"messages": CHAT} | dict.fromkeys(map(str, range(200_000)), 1),
    ],
    ids=range(4),
)
def test_a_body_full_of_bad_items_is_refused_at_the_first(post, body, monkeypatch):
    counts, explained = [0], bodies._explained
    monkeypatch.setattr(
        bodies, "_explained", lambda e, *v: counts.append(e.error_count()) or explained(e, *v)
    )
    assert post(PATH, **body).status_code == 400 and max(counts) < 5


def test_models_load_when_asked_for_and_the_least_recently_used_makes_way(target):
    loads = []

    def entry(name):
        def load():
            loads.append(name)
            if name == "broken":
                raise OutriderError("It is damaged.")
            return Engine(target, drafters="none", threads=1)

        return Entry([name], load, lambda: size * (name != "broken"))

    size = Engine(target, drafters="none").weight_bytes
    models = Models(list(map(entry, ["a", "b", "c", "broken"])), 2 * size)
    with scripted.served_here(models, Settings(8)) as url, httpx2.Client(trust_env=False) as client:

        def ask(name):
            return client.post(f"{url}/v1/completions", json={"model": name, "prompt": "a"})

        assert [ask(name).status_code for name in "abac"] == [200] * 4
        assert "It is damaged." in ask("broken").text
        assert [ask(name).status_code for name in (str(target), None, "a")] == [404, 400, 200]
        cards = client.get(f"{url}/v1/models").json()["data"]
        assert [card["id"] for card in cards if card["loaded"]] == ["a", "c"]
        assert "outrider_prompt_tokens_total 5.0" in client.get(f"{url}/metrics").text
    assert loads == ["a", "b", "c", "broken"]


def test_the_command_serves_several_models(target, draft, plain, tmp_path, caplog):
    caplog.set_level(logging.INFO, "outrider.progress")
    other, body = shutil.copytree(draft, tmp_path / "other"), {"prompt": "a", "temperature": 0}
    with serving_here(target, other, "--weights-memory", 1, "--threads", 1) as client:
        texts = [
            client.post("/v1/completions", json=body | {"model": name}).json()["choices"][0]["text"]
            for name in (target.name, "other", str(target))
        ]
        assert texts[0] == texts[2] == plain.generate("a", Sampling(max_tokens=16)).text != texts[1]
        assert caplog.text.count("Unloaded") == 2


def test_a_limit_beyond_the_memory_is_cut_down(marked):
    body = {"messages": CHAT, "max_tokens": 32_000, "ignore_eos": True}
    with scripted.served_here(Engine(marked, kv_memory=40_000, threads=1), Settings(1)) as url:
        answer = httpx2.post(f"{url}/v1/messages", json=body, trust_env=False).json()
    assert answer["stop_reason"] == "max_tokens"


def test_a_call_that_a_stop_string_cut_off_is_not_offered_to_be_run(post, writes):
    writes('<tool_call>\n{"name": "f", "arguments": {"port": "Cork"}}\n</tool_call>')
    tools = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}]
    (choice,) = post(PATH, messages=CHAT, tools=tools, stop="ork").json()["choices"]
    assert choice["finish_reason"] == "stop" and choice["message"]["tool_calls"]


def test_too_many_fields_are_refused_but_json_inside_a_text_is_no_field(post):
    fields = {f"f{number}": 1 for number in range(100_001)}
    assert "limit of 100,000 fields" in post(PATH, **fields).text
    assert "context length" in post("/v1/completions", prompt=json.dumps(fields)).text


@pytest.mark.parametrize(
    ("path", "advice"),
    [("/v1/v1/messages", "leave that out"), ("/v1/audio/speech", "POST")],
)
def test_a_wrong_path_gets_advice_that_fits_it(post, path, advice):
    assert (answer := post(path)).status_code == 404 and advice in answer.text
