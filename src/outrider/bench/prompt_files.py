"""Prompts from a file."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from outrider.chat.template import Message, Variables
from outrider.engine.engine import Engine
from outrider.engine.prompts import Prompt
from outrider.errors import OutriderError
from outrider.files.records import Record, key_of, read_records

OWN_PROMPTS = Path(__file__).with_name("prompts.jsonl")


@dataclass(frozen=True)
class PromptLine:
    place: str  # the file and line, for messages
    task: str
    prompt: str | list[Message]

    def tokens(
        self, engine: Engine, raw: bool = False, variables: Variables | None = None
    ) -> list[int]:
        try:
            return engine.encode(
                as_asked(engine, self.prompt, raw), check=True, chat_template_kwargs=variables
            )
        except OutriderError as error:
            raise OutriderError(f"{self.place}: {error}") from error


def as_asked(
    engine: Engine, prompt: str | list[Message], raw: bool, system: str | None = None
) -> Prompt:
    """Make text a user's message, unless it is raw or the model cannot chat."""
    if isinstance(prompt, str):
        if raw or not (engine.chat_template or system is not None):
            return prompt
        prompt = [{"role": "user", "content": prompt}]
    return prompt if system is None else [{"role": "system", "content": system}, *prompt]


def read_prompts(path: Path | None = None, column: str | None = None) -> list[PromptLine]:
    """Read records with a "prompt" or "messages", each with an optional "task"."""
    path, wanted, prompts = path or OWN_PROMPTS, prompt_columns(column), []
    for record in read_records(path, wanted):
        prompt = prompt_in(record, wanted)
        if record.problem or prompt is None:
            raise OutriderError(f"{record.place} {record.problem or lacks_prompt(wanted)}")
        task = str(record.fields.get("task") or "all").encode(errors="replace").decode()
        prompts.append(PromptLine(record.place, task, prompt))
    if not prompts:
        raise OutriderError(f'{path} has no prompts. Write one {{"prompt": "..."}} per line.')
    return prompts


def prompt_columns(column: str | None) -> set[str]:
    return {key_of(column)} if column else {"prompt", "messages"}


def lacks_prompt(wanted: set[str]) -> str:
    return f'needs a "{max(wanted)}" with text in it, or a list of "messages".'


def prompt_in(record: Record, wanted: set[str]) -> str | list[Any] | None:
    filled = [name for name in wanted if record.fields.get(name)]
    if filled[1:]:
        raise OutriderError(
            f"{record.place} has both prompt and messages. Its columns are: "
            f"{', '.join(record.fields)[:300]}. Pick one with --column."
        )
    prompt = record.fields[filled[0]] if filled else None
    if filled == ["messages"] and isinstance(prompt, str):  # a table holds them as JSON
        try:
            prompt = json.loads(prompt)
        except (ValueError, RecursionError):
            return None
    return prompt if isinstance(prompt, str | list) and prompt and str(prompt).strip() else None
