"""A checkpoint's JSON files, read with errors that name the file and the key."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from outrider.errors import OutriderError, first_line, real_number, whole_number
from outrider.files.text import read_bytes


@dataclass(frozen=True)
class Config:
    path: Path
    values: dict[str, Any]

    @classmethod
    def read(cls, path: Path, *, optional: bool = False) -> "Config":
        if optional and not path.exists():
            return cls(path, {})
        try:
            values = json.loads(read_bytes(path))
        except (ValueError, RecursionError) as error:
            raise damaged(path, first_line(error)) from error
        if not isinstance(values, dict):
            raise damaged(path, "it is not a JSON object")
        return cls(path, values)

    def get(self, key: str, default: Any = None) -> Any:
        value = self.values.get(key)
        return default if value is None else value

    def count(self, key: str, default: int | None = None, most: int = 1 << 24) -> int:
        return whole_number(f"{key} in {self.path}", self.get(key, default), 1, most)

    def number(self, key: str, default: float, low: float, high: float) -> float:
        return real_number(f"{key} in {self.path}", self.get(key, default), low, high)

    def section(self, key: str) -> "Config":
        values = self.get(key, {})
        if not isinstance(values, dict):
            raise damaged(self.path, f"{key} is not a JSON object")
        return Config(self.path, values)

    def text_model(self) -> "Config":
        """Return the language model's settings, which a multimodal model keeps in a section."""
        own = {k: v for k, v in self.section("text_config").values.items() if v is not None}
        return Config(self.path, self.values | own)

    def per_layer(self, key: str, layers: int, default: int | None = None) -> list[int]:
        """Read a whole number or a flag for each layer. One value stands for all."""
        value = self.get(key, default)
        values = value if isinstance(value, list) else [value] * layers
        if len(values) < layers or not all(isinstance(each, int) for each in values):
            raise OutriderError(f"{key} in {self.path} needs a whole number for each layer.")
        return [int(each) for each in values[:layers]]

    def token_ids(self, key: str) -> list[int]:
        value = self.get(key, [])
        ids = value if isinstance(value, list) else [] if value == -1 else [value]  # -1 is "none"
        return [whole_number(f"{key} in {self.path}", token, 0) for token in ids]


def damaged(path: Path, reason: str) -> OutriderError:
    return OutriderError(f"{path} is damaged or cut short ({reason}). Fetch it again.")
