"""Lookup's memory on the disk: a safetensors file, as docs/drafters.md describes."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import safetensors.numpy
import xxhash
from safetensors import SafetensorError, safe_open

from outrider.drafters.lookup.ngrams import BOUNDARY
from outrider.drafters.protocol import Target
from outrider.errors import OutriderError, first_line
from outrider.files.writing import write_whole

FORMAT = "outrider-lookup-memory"
VERSION = "1"


def save_memory(path: Path, tokens: Sequence[int], target: Target) -> None:
    array = np.array(tokens, "<i4")
    metadata = {
        "format": FORMAT,
        "version": VERSION,
        "tokenizer": target.known_tokenizer.fingerprint,
        "checksum": xxhash.xxh3_64_hexdigest(array.tobytes()),
    }
    with write_whole(path) as file:
        file.write(safetensors.numpy.save({"tokens": array}, metadata))


def load_memory(path: Path, target: Target) -> list[int]:
    try:
        with safe_open(path, "np") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != FORMAT:
                raise _damaged(path, "it has another format")
            if metadata.get("version") != VERSION:
                raise OutriderError(
                    f"{path} has format version {metadata.get('version')!r}, and this Outrider "
                    f"reads version {VERSION}. Upgrade Outrider."
                )
            array = file.get_tensor("tokens")
    except OSError as error:
        raise OutriderError(f"Cannot read {path}: {first_line(error)}.") from error
    except (SafetensorError, TypeError) as error:
        raise _damaged(path, first_line(error)) from error
    checksum = xxhash.xxh3_64_hexdigest(array.tobytes())
    if array.dtype != np.int32 or array.ndim != 1 or checksum != metadata.get("checksum"):
        raise _damaged(path, "its checksum is wrong")
    if metadata.get("tokenizer") != target.known_tokenizer.fingerprint:
        raise OutriderError(
            f"{path} was made with another tokenizer than {target.name}'s. Use another file."
        )
    # Two models may share a tokenizer and pad it differently.
    known = (array >= 0) & (array < target.vocab_size)
    tokens: list[int] = np.where(known, array, BOUNDARY).tolist()
    return tokens


def _damaged(path: Path, reason: str) -> OutriderError:
    return OutriderError(
        f"{path} is damaged or is not a lookup memory ({reason}). Use another file."
    )
