"""Finding out what a model's cache is made of, by reading a few tokens into it."""

import numpy as np

from outrider.runners.llama_cpp.memory import BatchRow, Layout, Memory, Window
from outrider.speculation.undo import Compatibility, Undo

_FEW, _MORE = 2, 3  # tokens in the first pass, and in the second


def probe(memory: Memory, window: Window, state_size: int = 0) -> Layout:
    """`window` is what the file says. An MTP layer reads hidden states of `state_size`."""
    state = np.zeros(state_size, np.float32) if state_size else None
    sizes = []
    for positions in (range(_FEW), range(_FEW, _FEW + _MORE)):
        memory.decode([BatchRow(0, position, [0], False, state) for position in positions])
        sizes.append((memory.stored_bytes(0), len(memory.snapshot(0))))
    (whole, overwritten), (longer_whole, longer_overwritten) = sizes
    cell = (longer_whole - whole) // _MORE
    window_cell = (longer_overwritten - overwritten) // _MORE if window.tokens else 0
    # No rollback reaches into an earlier pass, so only a cache of cells can be cut back so far.
    is_recurrent = not memory.remove(0, 1)
    memory.remove(0)
    recurrent_state = max(1, overwritten - _FEW * window_cell) * (1 + memory.rollback)
    return Layout(
        cell - window_cell,
        window_cell,
        window if window_cell else Window(),
        recurrent_state if is_recurrent else 0,
    )


def compatibility(layout: Layout, rollback: int) -> Compatibility:
    if not layout.recurrent_state:
        return Compatibility(Undo.FULL, True, "llama.cpp gives each branch a sequence id")
    reason = "llama.cpp restores a snapshot of its recurrent layers"
    if rollback:
        reason = f"llama.cpp rolls back up to {rollback} guesses, and restores a snapshot for more"
    return Compatibility(Undo.CHECKPOINT, False, reason)
