"""Real clients, against the server with a real model."""

import dataclasses
import json

import pytest

from outrider import Engine, Sampling
from tests import clients
from tests.serving import serving
from tests.test_real_models import SMALL

pytestmark = [pytest.mark.full, pytest.mark.download]

FACTS = [
    ("The capital of France is", " Paris."),
    ("Water boils at one hundred degrees", " Celsius at sea level."),
    ("def add(a, b):\n    return", " a + b"),
    ("She opened the door and", " saw a naïve little fox 🦊 in the snow."),
    ("The quick brown fox", " jumps over the lazy dog."),
]


def test_every_client_runs_a_task_with_two_tools_on_smollm3():
    with serving("HuggingFaceTB/SmolLM3-3B", "--no-think") as server:
        for client in clients.CLIENTS:
            for stream in (False, True):
                answer = client(server.url, clients.tools_for(calls := []), stream)
                assert "14:35" in answer or "2:35" in answer, (client, stream, calls)
                assert calls[0] == ("find_harbour", "Aurora") and calls[-1] == ("high_tide", "Cork")


def test_lm_evals_likelihood_is_that_of_its_own_transformers_run(tmp_path, monkeypatch):
    import lm_eval

    rows = (json.dumps({"start": start, "end": end}) for start, end in FACTS)
    (tmp_path / "rows.jsonl").write_text("\n".join(rows))
    task = {"task": "ends", "dataset_path": "json", "test_split": "test", "target_delimiter": ""}
    task |= {"dataset_kwargs": {"data_files": {"test": str(tmp_path / "rows.jsonl")}}}
    task |= {"output_type": "loglikelihood", "doc_to_text": "start", "doc_to_target": "end"}
    task["metric_list"] = [{"metric": "perplexity"}]

    def likelihood(kind, **arguments):
        run = lm_eval.simple_evaluate(
            kind, arguments, [dict(task)], bootstrap_iters=0, device="cpu"
        )
        return sum(sample["filtered_resps"][0][0] for sample in run["samples"]["ends"])

    monkeypatch.setenv("OPENAI_API_KEY", "sesame")
    with serving(SMALL, "--weights", "bf16") as server:
        url = f"{server.url}/v1/completions"
        ours = likelihood(
            "local-completions",
            model="m",
            base_url=url,
            tokenizer=SMALL,
            tokenizer_backend="huggingface",
        )
    theirs = likelihood("hf", pretrained=SMALL, dtype="float32")
    print(f"Log-likelihood: {ours:.3f} through the server, and {theirs:.3f} by transformers")
    assert ours == pytest.approx(theirs, rel=0.01)


def test_smollm2_answers_after_a_tools_result_and_does_not_call_again():
    schema = {"type": "object", "properties": {"port": {"type": "string"}}, "required": ["port"]}
    tools = [{"type": "function", "function": {"name": "high_tide", "parameters": schema}}]
    chat, sampling = (
        [{"role": "user", "content": "When is high tide in Cork?"}],
        Sampling(max_tokens=60),
    )
    with Engine("HuggingFaceTB/SmolLM2-1.7B-Instruct", drafters="lookup") as engine:
        (call,) = engine.generate(chat, sampling, tools=tools).tool_calls
        chat.append({"role": "assistant", "tool_calls": [{"function": dataclasses.asdict(call)}]})
        chat.append({"role": "tool", "content": "14:35"})
        result = engine.generate(chat, sampling, tools=tools)
    assert "14:35" in result.content and not result.tool_calls
