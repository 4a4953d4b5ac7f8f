"""Prompts from a file, as `bench`, `pair`, `train` and `batch` read them."""

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from outrider.chat.template import Message, Variables
from outrider.engine.engine import Engine
from outrider.engine.request import Prompt
from outrider.errors import OutriderError
from outrider.files.cells import encodable
from outrider.files.records import read_records
from outrider.files.wanted import Wanted, key_of

OWN_PROMPTS = Path(__file__).with_name("sample_prompts.jsonl")
_JSON_FORMS = 'Write one {"prompt": "..."} per line, or an array of them'


class BadRow(OutriderError):
    """What is wrong with one row, as a sentence that goes on from its place."""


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
    path, keys, prompts = path or OWN_PROMPTS, prompt_columns(column), []
    for record in read_records(path, Wanted(keys)):
        try:
            if record.problem:
                raise BadRow(record.problem)
            prompt = prompt_in(record.fields, keys)
        except BadRow as problem:
            raise OutriderError(f"{record.place} {problem}") from problem
        task = encodable(str(record.fields.get("task") or "all"))
        prompts.append(PromptLine(record.place, task, prompt))
    if not prompts:
        raise no_prompts(path)
    return prompts


def no_prompts(path: Path) -> OutriderError:
    is_table = path.suffix.lower() in (".csv", ".tsv", ".xlsx", ".xlsm", ".parquet")
    advice = "It needs a header with rows below it" if is_table else _JSON_FORMS
    return OutriderError(f"{path} has no prompts. {advice}.")


def prompt_columns(column: str | None) -> set[str]:
    return {key_of(column)} if column else {"prompt", "messages"}


def prompt_in(fields: Mapping[str, Any], keys: Collection[str]) -> str | list[Any]:
    filled = [key for key in keys if fields.get(key) and str(fields[key]).strip()]
    if filled[1:]:
        raise BadRow("has both prompt and messages. Empty one, or pick one with --column.")
    prompt = fields[filled[0]] if filled else None
    if filled == ["messages"] and isinstance(prompt, str):  # a table holds them as JSON
        try:
            prompt = json.loads(prompt)
        except (ValueError, RecursionError):
            prompt = None
    if isinstance(prompt, list) and prompt:
        return list(map(_tidied, prompt))
    if isinstance(prompt, str) and prompt.strip():
        return prompt
    raise BadRow(f'needs a "{max(keys)}" with text in it, or a list of "messages".')


def _tidied(message: Any) -> Any:
    """Read {"Role": "User "} as {"role": "user"}, which is all that chat templates know."""
    if not isinstance(message, dict):
        return message
    fields = {key_of(k) if key_of(k) in ("role", "content") else k: v for k, v in message.items()}
    role = fields.get("role")
    return fields | {"role": key_of(role)} if isinstance(role, str) else fields
