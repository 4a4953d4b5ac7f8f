"""The rows of a job's input. All that is wrong with one row becomes its error."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from os.path import expanduser
from pathlib import Path
from typing import Any, NamedTuple

from outrider.batch.prompt_template import PromptTemplate
from outrider.errors import OutriderError
from outrider.files.cells import as_text, encodable
from outrider.files.record import Record
from outrider.files.records import read_records
from outrider.files.wanted import Wanted, key_of
from outrider.prompt_files import BadRow, no_prompts, prompt_columns, prompt_in
from outrider.sampling.options import Sampling

EVERY_COLUMN = "*"
TOOL_FIELDS = ("tools", "tool_choice", "parallel_tool_calls")
_OPTIONS = {field.name for field in dataclasses.fields(Sampling)}.union(TOOL_FIELDS) - {"logprobs"}
_HARMLESS = {"model", "user", "metadata", "store", "prompt", "messages"}
_USUAL = {"n": 1, "stream": False, "logprobs": False}
_IS_RAW = {"/v1/chat/completions": False, "/v1/completions": True}
_MOST_NAMES_LISTED = 100


class InputRow(NamedTuple):
    """Only what JSON can hold, so that it can be stored and sent."""

    id: str | int | None  # if the input gives none, the journal chooses one that is free
    prompt: str | list[Any] = ""
    raw: bool = False
    options: dict[str, Any] | None = None  # its own tools and sampling options
    error: str | None = None


@dataclass(frozen=True)
class Input:
    """A file, and what its columns are for."""

    path: Path
    column: str | None = None
    template: PromptTemplate | None = None
    id_column: str | None = None
    keep: Sequence[str] = ()
    sheet: str | None = None
    image_column: str | None = None  # of paths, which count from this file's folder
    question: str | None = None  # about each row's images, in place of a column

    def __post_init__(self) -> None:
        if self.column and self.template:
            raise OutriderError("--column and --template both say what the prompt is. Drop one.")
        if self.question and (self.column or self.template or not self.image_column):
            raise OutriderError("--question needs --image-column, and no --column or --template.")
        if self.path.exists() and not self.path.is_file():
            raise OutriderError(
                f"{self.path} is not a file, and a job must be able to read it again."
            )

    @functools.cached_property
    def wanted(self) -> Wanted:
        named = dict.fromkeys(self.template.names if self.template else (), "--template")
        if self.id_column is not None:
            named.setdefault(self.id_column, "--id-column")
        if self.image_column is not None:
            named.setdefault(self.image_column, "--image-column")
        named |= {name: "--keep" for name in self.keep if name not in (EVERY_COLUMN, *named)}
        return Wanted(() if self.template or self.question else prompt_columns(self.column), named)

    def check_columns(self) -> None:
        """Read until all have been seen, as JSON has no header and its rows may differ."""
        names, keys, malformed = dict[str, str](), self.wanted.keys, None
        for record in self.records():
            malformed = malformed or (record if record.problem else None)
            for name in (*record.names, *(["prompt"] if self._is_request(record) else [])):
                if len(names) < _MOST_NAMES_LISTED or key_of(name) in keys:
                    names.setdefault(key_of(name), name)
            if not self.wanted.missing(names):
                return
        if not names and malformed:
            raise OutriderError(f"{malformed.place} {malformed.problem}")
        if not names:
            raise no_prompts(self.path)
        self.wanted.check(self.path, names.values())

    def records(self) -> Iterator[Record]:
        return read_records(self.path, self.wanted, self.sheet)

    def rows(self) -> Iterator[tuple[str, InputRow]]:
        """Yield each row with its place."""
        for record in self.records():
            id = _id_from(record.fields.get(self.id_key(record)))
            try:
                yield record.place, self._row(id, record)
            except BadRow as problem:
                yield record.place, InputRow(id, error=f"The row {problem}")

    def id_key(self, record: Record) -> str:
        if self.id_column is not None:
            return key_of(self.id_column)
        return "id" if record.fields.get("custom_id") in (None, "") else "custom_id"

    def _is_request(self, record: Record) -> bool:
        return isinstance(record.fields.get("body"), dict) and not (self.column or self.template)

    def _row(self, id: str | int | None, record: Record) -> InputRow:
        fields = record.fields
        if record.problem:
            raise BadRow(record.problem)
        if self._is_request(record):
            return _from_request(id, fields)
        tools = {name: fields[name] for name in TOOL_FIELDS if name in fields}
        options = tools if isinstance(tools.get("tools"), list) else None
        prompt = self.question or (
            self.template.fill(fields) if self.template else prompt_in(fields, self.wanted.any_of)
        )
        return InputRow(id, self._with_images(prompt, fields), options=options)

    def _with_images(self, prompt: str | list[Any], fields: Mapping[str, Any]) -> str | list[Any]:
        """A cell holds a path, or in JSON a list of them. They join the last message."""
        if not self.image_column:
            return prompt
        cell = fields.get(key_of(self.image_column))
        names = (as_text(each).strip() for each in (cell if isinstance(cell, list) else [cell]))
        folder = self.path.absolute().parent
        paths = [
            name if "://" in name or name.startswith("data:") else str(folder / expanduser(name))
            for name in names
            if name
        ]
        if not paths and self.question:
            raise BadRow(f"has nothing in {self.image_column}.")
        if not paths:
            return prompt
        *earlier, last = (
            [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        )
        return [*earlier, {**last, "images": paths} if isinstance(last, Mapping) else last]


def _id_from(cell: object) -> str | int | None:
    if cell in (None, ""):
        return None
    return cell if type(cell) is int else encodable(str(cell))


def _from_request(id: str | int | None, fields: Mapping[str, Any]) -> InputRow:
    """Read a line of OpenAI's batch format."""
    body = {name: value for name, value in fields["body"].items() if value is not None}
    if "max_completion_tokens" in body:
        body["max_tokens"] = body.pop("max_completion_tokens")
    if (url := str(fields.get("url", "/v1/chat/completions"))) not in _IS_RAW:
        raise BadRow(f"is for {url[:80]}, which is not served.")
    for name in sorted(body.keys() - _OPTIONS - _HARMLESS):
        if body[name] != _USUAL.get(name):
            raise BadRow(f"sets {name[:80]}, which a batch does not support.")
    options = {name: body[name] for name in body.keys() & _OPTIONS}
    return InputRow(id, prompt_in(body, prompt_columns(None)), _IS_RAW[url], options)
