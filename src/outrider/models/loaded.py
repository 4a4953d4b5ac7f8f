"""Objects of `transformers` that the user has loaded, written out as the files that we read."""

import atexit
import hashlib
import re
import shutil
import tempfile
from pathlib import Path
from typing import Any

from outrider.errors import OutriderError, explained, first_line, needs_extra

_folders: dict[tuple[object, ...], Path] = {}  # by what was saved in them


def is_loaded(value: object) -> bool:
    return hasattr(value, "save_pretrained")


def name_of(loaded: Any) -> str:
    return str(getattr(loaded, "name_or_path", "") or type(loaded).__name__)


def saved(name: str, *parts: Any) -> Path:
    """Save configs or a tokenizer, never weights, in a folder that lasts as long as the process.

    The same files get the same folder, so engines that come and go add nothing.
    """
    root = Path(tempfile.mkdtemp(prefix="outrider-"))
    try:
        folder = _save(name, root, parts)
    except BaseException:
        shutil.rmtree(root)
        raise
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    key = (name, *((path.name, hashlib.sha256(path.read_bytes()).digest()) for path in files))
    if (earlier := _folders.get(key)) and earlier.exists():
        shutil.rmtree(root)
        return earlier
    atexit.register(shutil.rmtree, root, ignore_errors=True)
    _folders[key] = folder
    return folder


def _save(name: str, root: Path, parts: tuple[Any, ...]) -> Path:
    folder = Path(root, re.sub(r"[^\w-]+", ".", Path(name).name).strip(".") or "model")
    with explained(f"Cannot read the settings of {name}"):
        folder.mkdir()
        for part in filter(lambda part: part is not None, parts):
            if hasattr(part, "to_json_file"):
                generation = hasattr(part, "do_sample") and not hasattr(part, "model_type")
                part.to_json_file(folder / f"{'generation_' if generation else ''}config.json")
            else:
                part.save_pretrained(folder)
    return folder


def converted_tokenizer(name: str, revision: str | None, trust: bool, offline: bool) -> Path:
    """Let `transformers` build the tokenizer.json that an older checkpoint lacks."""
    with needs_extra("torch", "Converting a tokenizer"):
        from transformers import AutoTokenizer
    try:
        tokenizer = AutoTokenizer.from_pretrained(
            name, revision=revision, trust_remote_code=trust, local_files_only=offline
        )
        if len(tokenizer) <= len(tokenizer.all_special_tokens):
            raise ValueError("it has no vocabulary")
    except Exception as error:
        raise OutriderError(
            f"{name} has no tokenizer that loads ({first_line(error)}). Name one with tokenizer."
        ) from error
    return saved(name, tokenizer)
