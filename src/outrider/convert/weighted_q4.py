"""Choosing 4-bit scales by how much each input matters."""

import numpy as np
from numpy.typing import NDArray

from outrider.sampling.logits import FloatArray

# The scales that are tried, as the number of steps from 0 to a block's largest weight.
_STRETCHES = np.linspace(6.5, 9.25, 12, dtype=np.float32)


def weighted_q4(values: FloatArray, importance: FloatArray) -> NDArray[np.uint8]:
    """Return rows of Q4_0. Each block takes the scale with the least weighted squared error."""
    x = values.reshape(len(values), -1, 32)
    # The root tempers what a short text says, and the floor keeps any input from being ignored.
    weights = np.sqrt(importance + 1e-3 * np.median(importance) + 1e-20).reshape(-1, 32)
    weighted = x * weights
    extreme = np.take_along_axis(x, np.abs(x).argmax(axis=-1)[..., None], axis=-1)
    unit = x / np.where(extreme == 0, 1, -extreme)
    scales, best = np.zeros(x.shape[:2], np.float32), np.zeros(x.shape[:2], np.float32)
    for stretch in _STRETCHES:
        steps = np.clip(np.rint(unit * stretch), -8, 7)
        along = np.einsum("rbi,rbi->rb", weighted, steps)
        fitted = along / (np.einsum("rbi,bi->rb", steps * steps, weights) + 1e-30)
        scales = np.where(fitted * along > best, fitted, scales)
        best = np.maximum(fitted * along, best)
    stored = scales.astype(np.float16)[..., None]
    nibbles = (np.clip(np.rint(x / np.where(stored == 0, 1, stored)), -8, 7) + 8).astype(np.uint8)
    blocks = [stored.view(np.uint8), nibbles[..., :16] | nibbles[..., 16:] << 4]
    return np.concatenate(blocks, axis=-1).reshape(len(values), -1)
