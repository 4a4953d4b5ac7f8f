"""A prompt that is built from a row's columns, such as "Classify: {review}"."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from outrider.errors import OutriderError
from outrider.files.cells import as_text
from outrider.files.text import read_text
from outrider.files.wanted import key_of
from outrider.prompt_files import BadRow

# The braces of `str.format`. That would give ".", ":" and "[" in a column's name a meaning.
_BRACES = re.compile(r"\{\{|\}\}|\{(?P<name>[^{}]*)\}|[{}]")
_JSON_KEY = re.compile(r"""\s*("[^"]*"|'[^']*')\s*:""")


@dataclass(frozen=True)
class PromptTemplate:
    text: str

    def __post_init__(self) -> None:
        for found in _BRACES.finditer(self.text):
            name = found["name"] or ""
            if found[0] not in ("{{", "}}") and (not name.strip() or _JSON_KEY.match(name)):
                raise OutriderError(
                    f"--template has a brace that names no column, at character {found.start() + 1}"
                    f": {self.text[found.start() :][:30]}. For a brace itself, write {{{{ or }}}}."
                )
        if not self.names:
            raise OutriderError(
                "--template names no column, and is no file that does. "
                'Put a column in single braces, as in "Classify: {review}".'
            )

    @classmethod
    def read(cls, given: str) -> Self:
        """Take a template, or the name of a file that holds one."""
        return cls(read_text(Path(given)).removesuffix("\n") if os.path.exists(given) else given)

    @property
    def names(self) -> list[str]:
        found = (braces["name"] for braces in _BRACES.finditer(self.text))
        return list(dict.fromkeys(name.strip() for name in found if name))

    def fill(self, fields: Mapping[str, Any]) -> str:
        """An empty cell adds nothing. A row with only such cells has nothing to ask about."""
        cells = {name: as_text(fields.get(key_of(name))) for name in self.names}
        if not any(cell.strip() for cell in cells.values()):
            raise BadRow(f"has nothing in {' or '.join(cells)}.")
        return _BRACES.sub(
            lambda found: cells[found["name"].strip()] if found["name"] else found[0][0], self.text
        )
