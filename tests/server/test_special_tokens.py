"""A model that writes its markers as special tokens, and characters as single bytes."""

import json

import numpy as np
import pytest

from outrider import Engine, Model, Sampling
from outrider.sampling import sampler
from outrider.server.fields import CompletionFields
from outrider.server.requests import RequestParser
from outrider.server.responses import ResponseWriter
from outrider.server.tools import CallForm
from tests import tiny
from tests.server.test_tools import TEMPLATES, TOOL, answer

MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<|other|>"]
CALL = '<tool_call>\n{"name": "f", "arguments": {"on": true}}\n</tool_call>'


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    tokenizer = tiny.sentencepiece_tokenizer()
    tokenizer.normalizer = tiny.normalizers.Replace(" ", "\u2581")
    tokenizer.add_special_tokens(["<|start|>", "<|end|>", *MARKERS])
    model = tiny.random_llama(max_position_embeddings=1024)
    folder = tiny.save(model, tmp_path_factory.mktemp("special"), tokenizer)
    return Engine(Model(folder, chat_template=TEMPLATES[CallForm.HERMES]), threads=1)


@pytest.fixture
def writes(engine, monkeypatch):
    """Make the model prefer a text, wherever its options and its grammar allow that."""

    def script(text):
        tokens, process = iter(engine.encode(text + "<|end|>")), sampler.Sampler.process

        def preferring(self, row):
            token = np.array([next(tokens, 0)])
            return process(self, row.edited(token, row.take(token) + 1000))

        monkeypatch.setattr(sampler.Sampler, "process", preferring)

    return script


@pytest.mark.parametrize("strict", [False, True])
def test_thinking_and_calls_are_found_by_their_special_tokens(engine, writes, strict):
    writes(f"<think>Hm.</think>So{'' if strict else '<|other|>'}:{CALL}")
    tool = {"type": "function", "function": TOOL["function"] | {"strict": strict}}
    (choice,) = answer(engine, tools=[tool], max_tokens=200)["choices"]
    said = choice["message"]
    assert (said["reasoning_content"], said["content"]) == ("Hm.", "So:")
    assert json.loads(said["tool_calls"][0]["function"]["arguments"]) == {"on": True}


def test_a_grammar_that_quotes_a_special_token_gets_that_token(engine):
    format = {"type": "lark", "grammar": 'start: "<tool_call>" /[ab]/'}
    result = engine.generate("a", Sampling(response_format=format))
    assert result.tokens[0] == engine.encode("<tool_call>")[0]
    assert result.text in ("<tool_call>a", "<tool_call>b")


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({}, "one two three"),
        ({"stop": "</think>"}, "one two"),
        ({"stop": "two</think> t"}, "one "),
        ({"stop": "two three"}, "one "),
        ({"stop": "</think>!"}, "one two three"),
        ({"keep_special": "<think>"}, "one<think> two three"),
    ],
)
def test_a_stop_string_sees_special_tokens_which_stay_out_of_the_text(
    engine, writes, options, text
):
    writes("one<think> two</think> three")
    assert engine.generate("a", Sampling(**options)).text == text


def test_each_byte_of_a_character_has_its_own_entry_and_alternatives(engine, writes):
    writes("a你b")
    fields = CompletionFields(model="m", prompt="a", logprobs=20)
    api_request = RequestParser(engine, ["m"]).parse(fields)
    choices = api_request.start(engine)
    found = ResponseWriter(engine, api_request, choices).whole([list(choices[0].stream)])[
        "choices"
    ][0]["logprobs"]
    assert found["tokens"] == ["a", r"bytes:\xe4", r"bytes:\xbd", r"bytes:\xa0", "b"]
    assert found["text_offset"] == [0, 1, 1, 1, 2]
    for token, logprob, top in zip(
        *map(found.get, ("tokens", "token_logprobs", "top_logprobs")), strict=True
    ):
        assert len(top) in (20, 21) and top[token] == logprob


def test_a_chats_alternatives_are_all_different(engine, writes):
    writes("你")
    entries = answer(engine, logprobs=True, top_logprobs=10)["choices"][0]["logprobs"]["content"]
    assert b"".join(bytes(entry["bytes"]) for entry in entries).decode() == "你"
    for entry in entries:
        assert len({top["token"] for top in entry["top_logprobs"]}) == 10


def test_a_server_whose_template_cannot_render_says_so_when_it_starts(target, caplog):
    RequestParser(Engine(Model(target, chat_template="{% unheard_of %}")), ["m"])
    assert "no chat. The chat template failed" in caplog.text
