"""A model that writes its markers as special tokens, and characters as single bytes."""

import pytest

from outrider import Engine, Model, Sampling
from outrider.server.models import Models

CHAT = [{"role": "user", "content": "Hi"}]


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


def test_each_byte_of_a_character_has_its_own_entry_and_alternatives(post, writes):
    writes("a你b")
    found = post("/v1/completions", prompt="a", logprobs=20).json()["choices"][0]["logprobs"]
    assert found["tokens"] == ["a", r"bytes:\xe4", r"bytes:\xbd", r"bytes:\xa0", "b"]
    assert found["text_offset"] == [0, 1, 1, 1, 2]
    for token, logprob, top in zip(
        *map(found.get, ("tokens", "token_logprobs", "top_logprobs")), strict=True
    ):
        assert len(top) in (20, 21) and top[token] == logprob


def test_a_chats_alternatives_are_all_different(post, writes):
    writes("你")
    answer = post("/v1/chat/completions", messages=CHAT, logprobs=True, top_logprobs=10).json()
    entries = answer["choices"][0]["logprobs"]["content"]
    assert b"".join(bytes(entry["bytes"]) for entry in entries).decode() == "你"
    for entry in entries:
        assert len({top["token"] for top in entry["top_logprobs"]}) == 10


def test_a_server_whose_template_cannot_render_says_so_when_it_starts(target, caplog):
    Models.of(Engine(Model(target, chat_template="{% unheard_of %}")), ["m"])
    assert "no chat. The chat template failed" in caplog.text
