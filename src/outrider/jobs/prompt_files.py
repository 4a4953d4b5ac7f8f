"""Prompts from a file."""

import json
from dataclasses import dataclass
from pathlib import Path

from outrider.engine.engine import Engine
from outrider.engine.prompts import Prompt
from outrider.errors import OutriderError
from outrider.jobs.records import Record, key_of, read_records
from outrider.models.chat import Message

OWN_PROMPTS = Path(__file__).with_name("prompts.jsonl")


@dataclass(frozen=True)
class PromptLine:
    place: str  # the file and line, for messages
    task: str
    prompt: str | list[Message]

    def tokens(self, engine: Engine, raw: bool = False) -> list[int]:
        try:
            return engine.encode(as_asked(engine, self.prompt, raw), check=True)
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
    path = path or OWN_PROMPTS
    records = read_records(path, {key_of(column)} if column else {"prompt", "messages"})
    if prompts := [_parse(record, column) for record in records]:
        return prompts
    raise OutriderError(f'{path} has no prompts. Write one {{"prompt": "..."}} per line.')


def _parse(record: Record, column: str | None) -> PromptLine:
    place, fields = record
    prompt = fields.get(key_of(column) if column else "prompt")
    if not prompt and not column:
        prompt = fields.get("messages")
        if isinstance(prompt, str):  # a table holds them as JSON
            try:
                prompt = list(json.loads(prompt))
            except (ValueError, TypeError, RecursionError):
                prompt = None
    if not isinstance(prompt, str | list) or not prompt or not str(prompt).strip():
        raise OutriderError(
            f'{place} needs a "{column or "prompt"}" with text in it, or a list of "messages".'
        )
    task = str(fields.get("task") or "all").encode(errors="replace").decode()
    return PromptLine(place, task, prompt)
