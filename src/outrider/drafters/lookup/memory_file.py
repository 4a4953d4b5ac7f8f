"""Lookup's memory on the disk: a safetensors file, as docs/drafters.md describes."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors.numpy
import xxhash
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from outrider import stored
from outrider.drafters.lookup.memory import UNSALTED, Remembered
from outrider.drafters.lookup.ngrams import BOUNDARY
from outrider.drafters.protocol import Target
from outrider.errors import OutriderError, first_line
from outrider.files.failures import trying_to
from outrider.files.writing import make_private

FORMAT = "outrider-lookup-memory"


class Saved(NamedTuple):
    texts: list[Remembered]
    capacity: int  # of the largest memory that has saved to the file


def write_memory(path: Path, saved: Saved, target: Target) -> None:
    texts = saved.texts
    boundary = BOUNDARY.to_bytes(4, "little", signed=True)
    tokens = np.frombuffer(boundary.join(text.data for text in texts), "<i4")
    owners = np.array([text.owner for text in texts], "<i8")
    metadata = {
        "format": FORMAT,
        "version": str(stored.LOOKUP_MEMORY.version),
        "tokenizer": target.known_tokenizer.fingerprint,
        "capacity": str(saved.capacity),
        "checksum": xxhash.xxh3_64_hexdigest(tokens.tobytes() + owners.tobytes()),
    }
    tensors = {"tokens": tokens, "owners": owners}
    stored.LOOKUP_MEMORY.write(path, safetensors.numpy.save(tensors, metadata))


def read_memory(path: Path, target: Target) -> Saved:
    try:
        with trying_to("read", path), safe_open(path, "np") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != FORMAT:
                raise _damaged(path, "it has another format")
            stored.LOOKUP_MEMORY.check_version(path, metadata.get("version"))
            has_owners = metadata["version"] != "1"
            tokens = file.get_tensor("tokens")
            owners = file.get_tensor("owners") if has_owners else np.zeros(0, np.int64)
    except (SafetensorError, TypeError) as error:
        raise _damaged(path, first_line(error)) from error
    make_private(path)
    is_typed = (tokens.dtype, tokens.ndim, owners.dtype, owners.ndim) == (np.int32, 1, np.int64, 1)
    checksum = xxhash.xxh3_64_hexdigest(tokens.tobytes() + owners.tobytes())
    if not is_typed or checksum != metadata.get("checksum"):
        raise _damaged(path, "its checksum is wrong")
    if metadata.get("tokenizer") != target.known_tokenizer.fingerprint:
        raise OutriderError(
            f"{path} was made with another tokenizer than {target.name}'s. Use another file."
        )
    texts = _split(tokens)
    if not has_owners:
        owners = np.full(len(texts), UNSALTED)
    if len(owners) != len(texts):
        raise _damaged(path, "its texts and their owners differ in number")
    if not (capacity := metadata.get("capacity", str(len(tokens)))).isdecimal():
        raise _damaged(path, "its capacity is no number")
    owned = zip(owners.tolist(), texts, strict=True)
    return Saved([Remembered(owner, data) for owner, data in owned if data], int(capacity))


def _split(tokens: NDArray[np.int32]) -> list[bytes]:
    stops = [*np.flatnonzero(tokens == BOUNDARY).tolist(), len(tokens)] if len(tokens) else []
    starts = [0, *(stop + 1 for stop in stops)]
    return [tokens[start:stop].tobytes() for start, stop in zip(starts, stops, strict=False)]


def _damaged(path: Path, reason: str) -> OutriderError:
    return OutriderError(
        f"{path} is damaged or is not a lookup memory ({reason}). Use another file."
    )
