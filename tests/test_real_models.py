"""Checkpoints from the hub, against transformers."""

import re

import numpy as np
import pytest
import torch
import transformers

from outrider import Engine, Model, Sampling
from outrider.chat.tokenizer import ChatTokenizer
from outrider.models.checkpoint import Checkpoint

pytestmark = pytest.mark.download

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LARGER = "HuggingFaceTB/SmolLM2-360M-Instruct"
QUESTION = [{"role": "user", "content": "Name three colours, in English and in 中文. 😀"}]


def test_prompts_text_and_logprobs_agree_with_transformers():
    engine, tokenizer = Engine(SMALL), transformers.AutoTokenizer.from_pretrained(SMALL)
    prompt = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True)["input_ids"]
    assert engine.encode(QUESTION) == prompt
    result = engine.generate(QUESTION, Sampling(max_tokens=40, logprobs=0))
    assert result.text == tokenizer.decode(result.tokens, skip_special_tokens=True)
    assert logprob_error(SMALL, prompt, result) < 0.06


def logprob_error(name, prompt, result):
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    with torch.no_grad():
        logits = model(torch.tensor([prompt + result.tokens])).logits[0, len(prompt) - 1 : -1]
    expected = logits.log_softmax(-1)[range(len(logits)), result.tokens].numpy()
    return np.abs(expected - [entry.logprob for entry in result.logprobs]).mean()


@pytest.mark.parametrize(("weights", "draft_tokens"), [("q8", 5), ("q4", 12)])
@pytest.mark.parametrize("temperature", [0, 0.8])
def test_a_real_pair_gives_the_plain_text(weights, draft_tokens, temperature):
    drafters = f"lookup,model:{SMALL}(weights=q4)"
    engine = Engine(LARGER, weights=weights, drafters=drafters, draft_tokens=draft_tokens)
    sampling = Sampling(temperature=temperature, seed=1, max_tokens=32, logprobs=1)
    result = engine.generate(QUESTION, sampling)
    engine.forget()
    assert result.logprobs == engine.generate(QUESTION, sampling, drafters="none").logprobs
    assert 0 < result.metrics.accepted < result.metrics.drafted


def test_gpt2_agrees_with_transformers_and_distilgpt2_drafts_for_it():
    name, prompt = "openai-community/gpt2", "The lighthouse keeper opened the door and"
    engine = Engine(name, drafters="model:distilbert/distilgpt2", draft_tokens=3)
    sampling = Sampling(temperature=0.8, seed=1, max_tokens=40, logprobs=0)
    result = engine.generate(prompt, sampling)
    assert result.logprobs == engine.generate(prompt, sampling, drafters="none").logprobs
    assert 0 < result.metrics.accepted < result.metrics.drafted
    assert logprob_error(name, engine.encode(prompt), result) < 0.1


MIXED = "Café, naïve, 你好世界 😀😀.\ndef f(x):\n    if x:\n        return  [1,   2]\n" * 2


@pytest.mark.parametrize("via", ["text", "shared"])
@pytest.mark.parametrize(
    ("target", "draft"),
    [
        (SMALL, "openai-community/gpt2"),
        (SMALL, "distilbert/distilgpt2"),
        ("openai-community/gpt2", SMALL),
    ],
)
def test_models_with_different_tokenizers_draft_for_each_other(target, draft, via, caplog):
    engine = Engine(target, drafters=f"model:{draft}(via={via})", draft_tokens=4)
    for temperature in (0, 0.8):
        sampling = Sampling(temperature=temperature, seed=1, max_tokens=40, logprobs=0)
        result = engine.generate(MIXED, sampling)
        assert result.logprobs == engine.generate(MIXED, sampling, drafters="none").logprobs
        assert 0 < result.metrics.accepted < result.metrics.drafted
    assert "failed" not in caplog.text


def test_a_real_model_is_served_with_a_schema_and_a_tool():
    import openai
    import pydantic

    from tests.serving import serving

    class Place(pydantic.BaseModel):
        city: str

    question = [{"role": "user", "content": "What is the weather in Paris?"}]
    with serving(LARGER) as server:
        parse = server.client.chat.completions.parse
        options = {"model": "m", "messages": question, "temperature": 0, "max_tokens": 60}
        assert "Paris" in parse(**options, response_format=Place).choices[0].message.parsed.city
        tools = [openai.pydantic_function_tool(Place, name="weather")]
        said = parse(**options, tools=tools, tool_choice="required").choices[0].message
        assert "Paris" in said.tool_calls[0].function.parsed_arguments.city


def test_smollm3s_template_and_tokens_are_those_of_transformers():
    """Only its small files are fetched."""
    model = Model("HuggingFaceTB/SmolLM3-3B", think=False, date="2026-01-01")
    checkpoint = Checkpoint.find(model, offline=False)
    ours, chat = (
        ChatTokenizer.load(model, checkpoint, False),
        [*QUESTION, {"role": "assistant", "content": "Red."}, *QUESTION],
    )
    reference = transformers.AutoTokenizer.from_pretrained(checkpoint.folder)
    text = reference.apply_chat_template(
        chat, add_generation_prompt=True, enable_thinking=False, tokenize=False
    )
    expected = re.sub(r"Today Date: .*", "Today Date: 01 January 2026", text)
    assert ours.encode_guarded(ours.render_guarded(chat)) == reference.encode(expected)
