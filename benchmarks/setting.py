"""What all the benchmarks share: their models, their common flags, and direct use of a backend."""

import argparse
import datetime
import itertools
from pathlib import Path
from pydoc_data.topics import topics

from outrider import Engine, Model
from outrider.chat.template import pinned
from outrider.models.checkpoint import Checkpoint
from outrider.prompt_files import read_prompts
from outrider.runners.cpu.runner import CpuRunner
from outrider.runners.runtime import Runtime
from outrider.tokens import shared_length

TARGET = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
SECOND_TARGET = "HuggingFaceTB/SmolLM3-3B"
DATE = datetime.date(2026, 1, 1)  # for templates that write the date
DRAFT = "HuggingFaceTB/SmolLM2-135M-Instruct"


def parser(description: str | None, prompts: bool = False) -> argparse.ArgumentParser:
    flags = argparse.ArgumentParser(description=description)
    flags.add_argument("--model", default=TARGET, help=f"such as {SECOND_TARGET}")
    flags.add_argument("--threads", type=int, default=2)
    if prompts:
        flags.add_argument("--prompts", type=Path, help="JSONL; by default, Outrider's own set")
        flags.add_argument("--count", type=int, default=16, help="how many prompts to take")
        flags.add_argument("--max-tokens", type=int, default=128)
        flags.add_argument(
            "--prompt-tokens", type=int, help="put documents in front of each prompt, up to so many"
        )
        flags.add_argument("--think", action=argparse.BooleanOptionalAction, default=False)
    return flags


def encoded_prompts(engine: Engine, args: argparse.Namespace) -> list[tuple[str, list[int]]]:
    variables = {"enable_thinking": args.think, **pinned(DATE)}
    lines = read_prompts(args.prompts)[: args.count]
    prompts = [(line.task, line.tokens(engine, variables=variables)) for line in lines]
    return [
        (task, _lengthened(engine, p, args.prompt_tokens or 0, variables)) for task, p in prompts
    ]


def _lengthened(engine: Engine, prompt: list[int], length: int, variables: dict) -> list[int]:
    """Begin the user's message with documentation that has nothing to do with it."""
    if length <= len(prompt):
        return prompt
    start = shared_length(
        prompt,
        engine.encode([{"role": "user", "content": "~"}], chat_template_kwargs=variables),
    )
    tokens_of = engine.tokenizer.encode
    gap, text = tokens_of("\n\n---\n\n"), tokens_of(real_text())
    filler = list(itertools.islice(itertools.cycle(text), max(0, length - len(prompt) - len(gap))))
    return [*prompt[:start], *filler, *gap, *prompt[start:]]


def real_text() -> str:
    """English prose with some code, by other hands, on every machine: Python's reference manual."""
    return "\n".join(topics[name] for name in ("execmodel", "objects", "exceptions", "types"))


def load_backend(model: Model, threads: int) -> CpuRunner:
    return CpuRunner(Checkpoint.find(model, offline=False), model, Runtime(threads))
