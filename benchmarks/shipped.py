"""What shipped drafters cost in their real shapes, and the simulator's estimate of their gain.

The weights are random, so the costs are measured and the acceptance is taken from others.
"""

import argparse
import statistics
import time
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import transformers

from benchmarks.families import SHAPES
from benchmarks.passes import measure
from benchmarks.simulator.replay import replay
from benchmarks.simulator.texts import with_acceptance
from outrider import Drafter, Engine, Model, Sampling
from outrider.convert.random_model import random_model
from outrider.drafters import Ask, parse_drafter
from outrider.tables import markdown

ROWS = [1, 2, 3, 4, 6, 8, 12, 16]
WIDE = 4  # nodes that a wide call expands


class Pair(NamedTuple):
    shape: str
    kind: str
    published: dict[str, tuple[float, int]]  # by text: tokens a step, with so many guesses


# docs/performance.md names the sources that are not given here.
PAIRS = [
    Pair("qwen3.5-9b", "mtp", {"mixed": (1.647, 1), "code": (1.908, 1)}),
    Pair("qwen3.5-9b", "dflash", {"chat": (4.24, 15), "code": (6.50, 15)}),
    Pair("gemma4-e4b", "assistant", {"chat": (2.28, 2), "code": (2.68, 2)}),
    # From eugr/spark-vllm-docker issue 343.
    Pair("gemma4-26b-cut", "assistant", {"one prompt": (2.31, 2)}),
]


def drafter_config(pair: Pair) -> transformers.PreTrainedConfig:
    target = SHAPES[pair.shape]
    if pair.kind == "dflash":  # Muse Glimmer's assistant is a DFlash
        sizes = {"hidden_size": 4096, "intermediate_size": 12_288, "num_hidden_layers": 5}
        return transformers.MuseGlimmerAssistantConfig(
            **sizes, layer_types=["full_attention"] * 5, target_layer_ids=[1, 8, 15, 22, 29]
        )
    is_small = pair.shape == "gemma4-e4b"
    own = {key: value for key, value in target.items() if "expert" not in key and "moe" not in key}
    own |= {"hidden_size": 256 if is_small else 1024, "hidden_size_per_layer_input": 0}
    own |= {"intermediate_size": 8 * own["hidden_size"], "vocab_size_per_layer_input": 0}
    own |= {"num_hidden_layers": 4, "num_kv_shared_layers": 4}
    own |= {"num_attention_heads": 4} if is_small else {}
    own["layer_types"] = [*["sliding_attention"] * 3, "full_attention"]
    return transformers.Gemma4AssistantConfig(
        text_config=own, backbone_hidden_size=target["hidden_size"], use_ordered_embeddings=is_small
    )


def random_drafter(folder: Path, pair: Pair) -> str:
    """Return its form. The MTP layer is in the target's file."""
    if pair.kind == "mtp":
        return "mtp"
    if not (folder / "model.safetensors").exists():
        maker = (
            transformers.AutoModel if pair.kind == "dflash" else transformers.AutoModelForCausalLM
        )
        model = maker.from_config(config := drafter_config(pair), dtype=torch.bfloat16)
        if getattr(config, "use_ordered_embeddings", False):
            ordering = model.masked_embedding.token_ordering
            ordering.copy_(torch.randperm(len(ordering)))
        model.save_pretrained(folder)
    return f"{pair.kind}:{folder}"


class Timed(Drafter):
    """Times a drafter's calls between plain steps, which push its weights out of the caches."""

    def __init__(self, drafter: Drafter):
        self.drafter, self.seconds, self.ended = drafter, defaultdict(list), None

    def load(self, target):
        self.drafter.load(target)

    def guess(self, text, path):
        if self.ended:
            self.seconds["plain"].append(time.perf_counter() - self.ended)
        self._call("root", [Ask(text, ())])
        if not self.drafter.drafts_blocks:
            self._call("deeper", [Ask(text, (9,))])
            self._call("wide", [Ask(text, (token,)) for token in range(WIDE)])
        self.ended = time.perf_counter()
        return []

    def review(self, text, review):
        self.drafter.review(text, review)

    def release(self, text):
        self.drafter.release(text)

    def _call(self, name: str, asks: list[Ask]) -> None:
        start = time.perf_counter()
        assert all(self.drafter.guess_many(asks))
        self.seconds[name].append(time.perf_counter() - start)


def call_costs(model: Model, form: str, args) -> dict[str, float]:
    """Return the median of each kind of call, as a share of the plain step after it."""
    timed, random = Timed(parse_drafter(form)), np.random.default_rng(0)
    with Engine(model, drafters=timed, draft_tokens=1, threads=args.threads) as engine:
        prompt = random.integers(0, 200_000, args.context).tolist()
        engine.generate(prompt, Sampling(max_tokens=args.steps, min_tokens=args.steps))
    plain = timed.seconds.pop("plain")[1:]
    return {
        name: statistics.median(np.divide(seconds[1:-1], plain))
        for name, seconds in timed.seconds.items()
    }


def acceptance(tokens: float, guesses: int) -> float:
    """Return the rate, the same at every depth, that gives so many tokens a step."""
    rates = np.linspace(0, 1, 1001)
    return float(np.interp(tokens, sum(rates**depth for depth in range(guesses + 1)), rates))


def estimate(rate: float, passes: list[float], calls: dict[str, float], block: int) -> float:
    def curve(rows: int) -> float:
        return float(np.interp(rows, ROWS, passes)) * max(1, rows / ROWS[-1])

    def call(asks: int) -> float:
        further = max(0, calls.get("wide", 0) - calls.get("deeper", 0)) / (WIDE - 1)
        return calls["root"] + further * (asks - 1)

    trace = with_acceptance(rate, 4000, seed=0)
    return replay(trace, curve, call_costs={"model": call}, block=block).speedup(curve)


def main() -> None:
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("folder", type=Path, help="where to keep the files: up to 17 GB a shape")
    flags.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    flags.add_argument("--threads", type=int, default=2)
    flags.add_argument("--context", type=int, default=128)
    flags.add_argument("--steps", type=int, default=24)
    args = flags.parse_args()
    rows = [["target", "drafter", "first call", "deeper", "4 nodes", "4 rows", "estimated gain"]]
    for shape in args.shapes:
        model = random_model(args.folder / shape, SHAPES[shape])
        times = measure(model, args.threads, args.context, ROWS, rounds=3)
        passes = [statistics.median(np.divide(times[size], times[1])) for size in ROWS]
        for pair in (pair for pair in PAIRS if pair.shape == shape):
            calls = call_costs(model, random_drafter(args.folder / shape / pair.kind, pair), args)
            gains = []
            for text, (tokens, guesses) in pair.published.items():
                rate, block = acceptance(tokens, guesses), guesses if pair.kind == "dflash" else 1
                gains.append(f"{text} {estimate(rate, passes, calls, block):.2f}x at {rate:.0%}")
            shares = [f"{calls[n]:.1%}" if n in calls else "" for n in ("root", "deeper", "wide")]
            rows.append([shape, pair.kind, *shares, f"{passes[3]:.2f}x", "; ".join(gains)])
    print(markdown(rows))


if __name__ == "__main__":
    main()
