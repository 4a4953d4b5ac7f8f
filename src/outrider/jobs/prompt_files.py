"""Reading prompts from JSONL."""

import json
from dataclasses import dataclass
from pathlib import Path

from outrider.engine.engine import Engine
from outrider.errors import OutriderError, first_line
from outrider.files import read_text
from outrider.models.chat import Message

OWN_PROMPTS = Path(__file__).with_name("prompts.jsonl")


@dataclass(frozen=True)
class PromptLine:
    place: str  # the file and line, for messages
    task: str
    prompt: str | list[Message]

    def tokens(self, engine: Engine, raw: bool = False) -> list[int]:
        """Encode the prompt, as a user's message unless it is raw or the model cannot chat."""
        prompt = self.prompt
        if isinstance(prompt, str) and engine.has_chat_template and not raw:
            prompt = [{"role": "user", "content": prompt}]
        try:
            tokens = engine.encode(prompt)
            engine.context(tokens)  # refuses a prompt that is too long
        except OutriderError as error:
            raise OutriderError(f"{self.place}: {error}") from error
        return tokens


def read_prompts(path: Path | None = None) -> list[PromptLine]:
    """Read lines of {"prompt": text} or {"messages": [...]}, each with an optional "task"."""
    path = path or OWN_PROMPTS
    # Not splitlines, which would also split at separators that JSON allows inside a string.
    lines = enumerate(read_text(path).split("\n"), 1)
    prompts = [_parse(line, f"{path}, line {n}") for n, line in lines if line.strip()]
    if not prompts:
        raise OutriderError(f'{path} has no prompts. Write one {{"prompt": "..."}} per line.')
    return prompts


def _parse(line: str, place: str) -> PromptLine:
    try:
        record = json.loads(line.strip().removeprefix("\ufeff"))
    except (ValueError, RecursionError) as error:
        reason = error.msg if isinstance(error, json.JSONDecodeError) else first_line(error)
        raise OutriderError(
            f"{place} is not JSON ({reason}). Write one whole object on each line."
        ) from error
    fields = {k.strip().lower(): v for k, v in record.items()} if isinstance(record, dict) else {}
    prompt = fields.get("prompt") or fields.get("messages")
    if not isinstance(prompt, str | list) or not prompt or not str(prompt).strip():
        raise OutriderError(f'{place} needs a "prompt" with text in it, or a list of "messages".')
    task = str(fields.get("task") or "all").encode(errors="replace").decode()
    return PromptLine(place, task, prompt)
