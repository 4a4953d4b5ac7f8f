"""The settings of one model, target or draft."""

import datetime
import os
import re
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any, Protocol

from outrider.errors import OutriderError
from outrider.models.hub.short_names import expanded
from outrider.models.loaded import is_loaded, name_of

PathName = str | os.PathLike[str]


class Loaded(Protocol):
    """A model or a tokenizer of `transformers`."""

    def save_pretrained(self, *args: Any, **kwargs: Any) -> Any: ...


Source = PathName | Loaded

# The formats of weights, each with its size against that of a 16-bit checkpoint.
SHARE_OF_16_BITS = {"q8": 0.54, "q5": 0.35, "q4": 0.32, "bf16": 1.0, "f16": 1.0, "f32": 2.0}
_WEIGHTS = tuple(SHARE_OF_16_BITS)
_DEVICE = re.compile(r"cpu|(cuda|mps|xpu)(:\d{1,2})?")


@dataclass(frozen=True)
class Model:
    """Where a model comes from, and how to run it.

    Attributes:
        source: A short name such as "smollm3", a hub name, a folder, a GGUF file or `repo:Q4_K_M`.
            What exists on the disk comes first. Or `ollama:NAME`, for a model in Ollama's store.
            Or a model that `transformers` has loaded.
        revision: A branch, tag or commit on the hub.
        weights: "q8" (the default), "q5", "q4" or "bf16" natively, and "bf16", "f16" or
            "f32" on torch. llama.cpp has all six. Unset, torch and a GGUF file keep their own.
        kv_bits: 16 (the default), or 8 to halve the keys and values. Torch has only 16.
        backend: "native", "llama.cpp" or "torch". By default llama.cpp if that is installed and
            sees a GPU, and otherwise native, wherever it can run the model.
        device: "cpu", "cuda", "cuda:1" or "mps".
        adapter: A LoRA adapter to merge in: PEFT's folder or hub name, or a GGUF file.
        tokenizer: A tokenizer.json, a folder, a hub name or a loaded tokenizer.
        chat_template: A Jinja template, or a file that holds one.
        think: Whether the model thinks before it answers. By default, its template decides.
        date: The day that the template takes for today, such as "2026-01-31".
        cache_dir: Where converted weights are kept, in place of OUTRIDER_CACHE.
        trust_remote_code: Let torch run code that comes with the model.
    """

    source: Source
    _: KW_ONLY
    revision: str | None = None
    weights: str | None = None
    backend: str | None = None
    device: str | None = None
    tokenizer: Source | None = None
    chat_template: PathName | None = None
    think: bool | None = None
    date: str | datetime.date | None = None
    cache_dir: PathName | None = None
    trust_remote_code: bool = False
    kv_bits: int | None = None
    adapter: PathName | None = None

    def __post_init__(self) -> None:
        for name in ("source", "revision", "tokenizer", "chat_template", "cache_dir", "adapter"):
            value = getattr(self, name)
            if (value is None and name != "source") or (
                is_loaded(value) and name in ("source", "tokenizer")
            ):
                continue
            text = os.fspath(value) if isinstance(value, os.PathLike) else value
            if not isinstance(text, str) or not text.strip() or "\0" in text:
                raise OutriderError(f"A model's {name} must be a name or a path, not {value!r}.")
            if name in ("source", "tokenizer") and value is text and not os.path.exists(text):
                object.__setattr__(self, name, expanded(text))
        if self.weights not in (None, *_WEIGHTS):
            raise OutriderError(f"weights must be {' or '.join(_WEIGHTS)}, not {self.weights!r}.")
        if self.kv_bits is not None and (
            type(self.kv_bits) is not int or self.kv_bits not in (8, 16)
        ):
            raise OutriderError(f"kv_bits must be 8 or 16, not {self.kv_bits!r}.")
        if self.device is not None and not _DEVICE.fullmatch(str(self.device)):
            raise OutriderError(f"device must be cpu, cuda, cuda:N or mps, not {self.device!r}.")
        if not isinstance(self.trust_remote_code, bool):
            raise OutriderError("trust_remote_code must be True or False.")
        if not isinstance(self.think, bool | None):
            raise OutriderError(f"think must be True, False or None, not {self.think!r}.")
        object.__setattr__(self, "date", self.day)

    @property
    def day(self) -> datetime.date | None:
        if self.date is None or isinstance(self.date, datetime.date):
            return self.date
        try:
            return datetime.date.fromisoformat(self.date)
        except (TypeError, ValueError) as error:
            raise OutriderError(
                f"date must be written as 2026-01-31, not {self.date!r}."
            ) from error

    @property
    def loaded(self) -> Any:
        return self.source if is_loaded(self.source) else None

    @property
    def name(self) -> str:
        source = self.source
        return os.fspath(source) if isinstance(source, str | os.PathLike) else name_of(source)

    @property
    def cache(self) -> Path:
        return cache_folder(self.cache_dir)


def cache_folder(chosen: PathName | None) -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "outrider")
    return Path(os.path.expanduser(chosen or os.environ.get("OUTRIDER_CACHE") or default))
