"""GGUF's blocks, moved into the tiles of csrc/formats/blocks.h. No value changes."""

import numpy as np
from gguf.quants import Q4_K
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]

_SIZES = {"q8": 34, "q4": 18, "q4k": 144, "q5k": 176, "q6k": 210}  # of a block in GGUF
REPACKED = tuple(_SIZES)


def repack(format: str, rows: Bytes) -> Bytes | None:
    """Return None if some value has no place in the tiles, or is not a number."""
    rows = np.pad(rows, ((0, -len(rows) % 8), (0, 0)))
    blocks = rows.reshape(-1, 8, rows.shape[1] // _SIZES[format], _SIZES[format])
    blocks = blocks.transpose(0, 2, 1, 3)  # (tiles, blocks, outputs, bytes)
    units = blocks[..., -2:] if format == "q6k" else blocks[..., : 4 if "k" in format else 2]
    if (units[..., 1::2] & 0x7C == 0x7C).any() or (
        format == "q8" and (blocks[..., 2:] == 128).any()
    ):
        return None
    body = _k_parts(format, blocks) if "k" in format else _lanes(blocks[..., 2:], 4)
    return np.concatenate([_lanes(units, 2), body], axis=-1)


def _lanes(field: Bytes, width: int) -> Bytes:
    """From (..., outputs, bytes) to (..., bytes): `width` bytes of each output in turn."""
    words = np.ascontiguousarray(field).view(f"u{width}").swapaxes(-1, -2)
    return np.ascontiguousarray(words).view(np.uint8).reshape(*field.shape[:-2], -1)


def _k_parts(format: str, blocks: Bytes) -> Bytes:
    outer = blocks.shape[:3]

    def bits(field: Bytes, run: int, width: int) -> Bytes:
        """GGUF packs whole runs of inputs side by side. Return (..., part, input)."""
        shifts = np.arange(0, 8, width, dtype=np.uint8)[:, None]
        values = field.reshape(*outer, -1, 1, run) >> shifts & np.uint8(2**width - 1)
        return values.reshape(*outer, 8, 32)

    def packed(values: Bytes, run: int, width: int) -> tuple[Bytes, int]:
        shifts = np.arange(0, 8, width, dtype=np.uint8)[:, None]
        runs = values.reshape(*outer, 8, -1, 8 // width, run) << shifts
        return np.bitwise_or.reduce(runs, axis=-2).reshape(*outer, 8, -1), 4

    if format == "q6k":
        fields = [(blocks[..., 192:208].reshape(*outer, 8, 2), 1)]
        fields += [packed(bits(blocks[..., :128], 64, 4), 16, 4)]
        fields += [packed(bits(blocks[..., 128:192], 32, 2), 4, 2)]
    else:
        scales_and_mins = Q4_K.get_scale_min(blocks[..., 4:16].reshape(-1, 12))
        fields = [(each.reshape(*outer, 8, 1), 1) for each in scales_and_mins]
        fields += [packed(bits(blocks[..., -128:], 32, 4), 16, 4)]
        fields += [packed(bits(blocks[..., 16:48], 32, 1), 4, 1)] if format == "q5k" else []
    parts = [_lanes(field.swapaxes(2, 3), width) for field, width in fields]
    return np.concatenate(parts, axis=-1).reshape(*outer[:2], -1)
