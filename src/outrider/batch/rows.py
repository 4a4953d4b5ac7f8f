"""The rows of a job's input. All that is wrong with one row becomes its error."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from outrider.bench.prompt_files import lacks_prompt, prompt_columns, prompt_in
from outrider.errors import OutriderError
from outrider.files.records import Record, no_such_column, read_records
from outrider.sampling.options import Sampling

TOOL_FIELDS = ("tools", "tool_choice", "parallel_tool_calls")
_OPTIONS = {field.name for field in dataclasses.fields(Sampling)}.union(TOOL_FIELDS) - {"logprobs"}
_HARMLESS = {"model", "user", "metadata", "store", "prompt", "messages"}
_USUAL = {"n": 1, "stream": False, "logprobs": False}
_IS_RAW = {"/v1/chat/completions": False, "/v1/completions": True}


class InputRow(NamedTuple):
    """Only what JSON can hold, so that it can be stored and sent."""

    id: str | int
    prompt: str | list[Any] = ""
    raw: bool = False
    options: dict[str, Any] | None = None  # TOOL_FIELDS; and of `Sampling`, in place of the job's
    error: str | None = None


def read_rows(path: Path, column: str | None) -> Iterator[tuple[str, InputRow]]:
    """Yield each row with its place. One without an id has its number, from 1."""
    wanted, names, usable = prompt_columns(column), dict[str, None](), False
    for number, record in enumerate(read_records(path, wanted), 1):
        fields = record.fields
        given = next(
            (fields[k] for k in ("custom_id", "id") if fields.get(k) not in (None, "")), number
        )
        id = given if type(given) is int else str(given).encode(errors="replace").decode()
        if isinstance(fields.get("body"), dict) and not column:
            row = _from_request(id, record, wanted)
        else:
            prompt = None if record.problem else prompt_in(record, wanted)
            tools = {name: fields[name] for name in TOOL_FIELDS if name in fields}
            row = (
                InputRow(
                    id, prompt, options=tools if isinstance(tools.get("tools"), list) else None
                )
                if prompt
                else _failed(id, record.problem or lacks_prompt(wanted))
            )
        usable |= bool(fields.keys() & {*wanted, "body"})
        names |= dict.fromkeys(() if usable or len(names) > 100 else fields)
        yield record.place, row
    if not usable:
        raise (
            no_such_column(path, wanted, names)
            if names
            else OutriderError(f'{path} has no prompts. Write one {{"prompt": "..."}} per line.')
        )


def _failed(id: str | int, problem: str) -> InputRow:
    return InputRow(id, error=f"The row {problem}")


def _from_request(id: str | int, record: Record, wanted: set[str]) -> InputRow:
    """Read a line of OpenAI's batch format."""
    body = {name: value for name, value in record.fields["body"].items() if value is not None}
    if "max_completion_tokens" in body:
        body["max_tokens"] = body.pop("max_completion_tokens")
    if (url := str(record.fields.get("url", "/v1/chat/completions"))) not in _IS_RAW:
        return _failed(id, f"is for {url[:80]}, which is not served.")
    for name in sorted(body.keys() - _OPTIONS - _HARMLESS):
        if body[name] != _USUAL.get(name):
            return _failed(id, f"sets {name[:80]}, which a batch does not support.")
    if (prompt := prompt_in(record._replace(fields=body), wanted)) is None:
        return _failed(id, lacks_prompt(wanted))
    return InputRow(id, prompt, _IS_RAW[url], {name: body[name] for name in body.keys() & _OPTIONS})
