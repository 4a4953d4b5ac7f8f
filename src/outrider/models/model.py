"""The settings of one model, target or draft."""

import os
from dataclasses import KW_ONLY, dataclass
from pathlib import Path

from outrider.errors import OutriderError

PathName = str | os.PathLike[str]

_CHOICES = {"weights": ("q8", "q4"), "backend": ("native",), "device": ("cpu",)}


@dataclass(frozen=True)
class Model:
    """Where a model comes from, and how to run it.

    Attributes:
        source: A folder or a hub name. An existing folder comes first.
        revision: A branch, tag or commit on the hub.
        weights: "q8" (the default) or "q4".
        backend: "native".
        device: "cpu".
        tokenizer: A tokenizer.json, a folder or a hub name to take the tokenizer from.
        chat_template: A Jinja template, or a file that holds one.
        cache_dir: Where converted weights are kept, in place of OUTRIDER_CACHE.
    """

    source: PathName
    _: KW_ONLY
    revision: str | None = None
    weights: str | None = None
    backend: str | None = None
    device: str | None = None
    tokenizer: PathName | None = None
    chat_template: PathName | None = None
    cache_dir: PathName | None = None

    def __post_init__(self) -> None:
        for name in ("source", "revision", "tokenizer", "chat_template", "cache_dir"):
            value = getattr(self, name)
            if value is None and name != "source":
                continue
            text = os.fspath(value) if isinstance(value, os.PathLike) else value
            if not isinstance(text, str) or not text.strip() or "\0" in text:
                raise OutriderError(f"A model's {name} must be a name or a path, not {value!r}.")
        for name, choices in _CHOICES.items():
            value = getattr(self, name)
            if value is not None and value not in choices:
                raise OutriderError(f"{name} must be {' or '.join(choices)}, not {value!r}.")

    @property
    def cache(self) -> Path:
        chosen = self.cache_dir or os.environ.get("OUTRIDER_CACHE")
        default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "outrider")
        return Path(os.path.expanduser(chosen or default))
