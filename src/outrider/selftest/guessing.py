"""Guessing against plain decoding, on small models that use every kind of layer."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from outrider.convert.random_model import random_model
from outrider.drafters.protocol import Drafter
from outrider.engine.answer.results import Result
from outrider.engine.engine import Engine
from outrider.models.model import Model
from outrider.sampling.options import Sampling
from outrider.selftest.report import Report
from outrider.speculation.drafter import Guess, Text

PROMPTS = [[(7 * n * n + 3) % 256 for n in range(length)] for length in (300, 5)]
SAMPLINGS = [
    Sampling(max_tokens=32, logprobs=2, repetition_penalty=1.5),
    Sampling(max_tokens=32, logprobs=2, temperature=0.8, top_p=0.9, seed=1),
]

_SMALL = {"vocab_size": 320, "hidden_size": 256, "intermediate_size": 256, "head_dim": 32}
_SMALL |= {"num_hidden_layers": 2, "num_attention_heads": 8, "num_key_value_heads": 2}
_FAMILIES: dict[str, dict[str, object]] = {
    "Attention": {"model_type": "llama"},
    "Sliding windows": {
        "model_type": "gemma3_text",
        "sliding_window": 40,
        "query_pre_attn_scalar": 32,
    },
    "Recurrent layers and experts": {
        "model_type": "qwen3_5_moe_text",
        "layer_types": ["linear_attention", "full_attention"],
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "num_experts": 6,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 64,
        "shared_expert_intermediate_size": 64,
    },
}


class KnownAnswers(Drafter):
    """One of its two guesses is wrong. The other is right, but is missing at every fifth token."""

    name = "known"

    def __init__(self, answers: Iterable[Sequence[int]]) -> None:
        """There is one answer to each of `PROMPTS`."""
        self._texts = {len(p): [*p, *answer] for p, answer in zip(PROMPTS, answers, strict=True)}

    def guess(self, text: Text, path: Sequence[int]) -> list[Guess]:
        position = len(text.tokens) + len(path)
        right = self._texts[text.prompt_length][position : position + 1]
        return [Guess(t ^ 1, 0.2) for t in right] + [Guess(t, 0.7) for t in right if position % 5]


def small_models(folder: Path) -> dict[str, Model]:
    return {
        name: random_model(folder / str(config["model_type"]), _SMALL | config)
        for name, config in _FAMILIES.items()
    }


def plain_answers(model: Model) -> list[Result]:
    with Engine(model, backend="native", drafters="none", threads=1, offline=True) as engine:
        return list(map(engine.generate, PROMPTS, SAMPLINGS))


def check_guessing(report: Report, models: dict[str, Model], threads: int) -> None:
    for name, model in models.items():
        plain = plain_answers(model)
        drafter = KnownAnswers(result.tokens for result in plain)
        with Engine(
            model, backend="native", drafters=drafter, draft_tokens=9, threads=threads
        ) as engine:
            guessed = engine.generate_many(PROMPTS, SAMPLINGS)
        same = [r.logprobs for r in guessed] == [r.logprobs for r in plain]
        check_same(report, f"{name}: the same tokens and logprobs", same, engine)


def check_same(report: Report, what: str, same: bool, engine: Engine) -> None:
    """The comparison shows nothing unless some guesses were right and some wrong."""
    accepted, drafted = engine.metrics.accepted, engine.metrics.drafted
    report.check(
        same and 0 < accepted < drafted, f"{what}, {accepted} of {drafted} guesses accepted"
    )
