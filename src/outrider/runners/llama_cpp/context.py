"""A model that llama.cpp has loaded, and a context that runs it."""

import ctypes
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from outrider.errors import OutriderError
from outrider.image_tokens import ImageToken
from outrider.models.gguf.llama_library import Gpu, library, load_model, take_error
from outrider.runners.llama_cpp.memory import (
    MOST_OUTPUTS,
    MOST_ROWS,
    BatchRow,
    Decoded,
    Size,
    Snapshot,
)
from outrider.runners.llama_cpp.positions import Positions
from outrider.sampling.logits import ArrayRow, FloatArray, Row

_ROLLBACK = 3  # tokens; each takes one more copy of every id's recurrent state
_NO_CELLS = 1  # what a pass returns then
_BYTES, _FLOATS = ctypes.POINTER(ctypes.c_uint8), ctypes.POINTER(ctypes.c_float)
_POSITIONS = ctypes.c_int32 * 4  # of which text uses the first
_KV_TYPES = {8: "GGML_TYPE_Q8_0", 16: "GGML_TYPE_F16", 32: "GGML_TYPE_F32"}


class NotLoaded(OutriderError):
    """llama.cpp has refused a file, or memory for it. The message is its own."""


class LoadedModel:
    def __init__(self, paths: list[Path], gpus: list[Gpu], **options: object) -> None:
        llama = library()
        self.handle = load_model(paths, gpus, **options)
        if not self.handle:
            raise NotLoaded(take_error())
        weakref.finalize(self, llama.llama_model_free, self.handle)
        self.vocab_size: int = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(self.handle))
        self.max_context: int = llama.llama_model_n_ctx_train(self.handle)
        self.window: int = llama.llama_model_n_swa(self.handle)
        self.state_size: int = llama.llama_model_n_embd_out(self.handle)
        self.adapter: Any = None

    def add_adapter(self, path: Path) -> None:
        """llama.cpp applies it in every pass, and frees it with the model."""
        self.adapter = library().llama_adapter_lora_init(self.handle, bytes(path))
        if not self.adapter:
            raise OutriderError(f"llama.cpp cannot use the adapter {path}: {take_error()}.")


class Context:
    """It is a `Memory`. llama.cpp's contexts have a fixed size, so resizing makes a new one."""

    def __init__(
        self, model: LoadedModel, threads: int, kv_bits: int, is_mtp: bool = False
    ) -> None:
        self.size, self.keeps_states = Size(0, 0), is_mtp
        self._llama, self._model = library(), model
        self._params = params = self._llama.llama_context_default_params()
        params.n_batch = params.n_ubatch = MOST_ROWS
        params.n_outputs_max = MOST_OUTPUTS
        # Beside recurrent layers, llama.cpp does not tell whether a window could be rolled back.
        params.n_rs_seq = 0 if is_mtp or model.window else _ROLLBACK
        params.n_threads = params.n_threads_batch = threads
        params.kv_unified, params.swa_full, params.no_perf = True, False, True
        params.type_k = params.type_v = getattr(self._llama, _KV_TYPES[kv_bits])
        if kv_bits == 32:  # flash attention would round them to 16 bits
            params.flash_attn_type = self._llama.LLAMA_FLASH_ATTN_TYPE_DISABLED
        if is_mtp:
            params.ctx_type = self._llama.LLAMA_CONTEXT_TYPE_MTP
        self._lent = weakref.WeakSet[ArrayRow]()  # rows that still lie in llama.cpp's buffer
        self._context: Any = None
        self._batch: Any = None
        self._shows_states = self._has_pins = False
        self._is_mtp, self._positions = is_mtp, Positions()

    @property
    def rollback(self) -> int:
        return int(self._llama.llama_n_rs_seq(self._context))

    @property
    def is_causal(self) -> bool:
        return bool(self._memory and self._llama.llama_get_causal_attn(self._context))

    def resize(self, size: Size) -> bool:
        llama, before = self._llama, self.size
        if not self._context:
            return self._create(size)
        self.unpin()
        content = np.empty(llama.llama_state_get_size(self._context), np.uint8)
        llama.llama_state_get_data(self._context, content.ctypes.data_as(_BYTES), len(content))
        self.free()  # first, as a GPU may have no room for both
        for wanted in (size, before):
            if self._create(wanted):
                data = content.ctypes.data_as(_BYTES)
                if llama.llama_state_set_data(self._context, data, len(content)):
                    return wanted == size
                self.free()
        raise OutriderError(f"llama.cpp lost its cache while that was enlarged: {take_error()}.")

    def free(self) -> None:
        if self._context:
            self._finalizer()
            self._context, self.size = None, Size(0, 0)

    def decode(self, rows: Sequence[BatchRow]) -> Decoded | None:
        llama, context = self._llama, self._context
        _copy_out(self._lent)
        if self.keeps_states and not self._shows_states:
            llama.llama_set_embeddings_nextn(context, True, False)
            self._shows_states = True
        self._fill_batch(rows)
        first = rows[0].token
        both_ways = isinstance(first, ImageToken) and first.span.is_seen_whole and not self._is_mtp
        if both_ways:
            if isinstance(last := rows[-1].token, ImageToken) and last.following:
                raise OutriderError(f"On llama.cpp, this image may have at most {MOST_ROWS} rows.")
            llama.llama_set_causal_attn(context, False)
        status = llama.llama_process(context, llama.LLAMA_PROCESS_TYPE_DECODE, self._batch)
        if both_ways:
            llama.llama_set_causal_attn(context, True)
        if status == _NO_CELLS:
            return None
        if status:
            raise OutriderError(f"A pass failed in llama.cpp: {take_error()}.")
        llama.llama_synchronize(context)  # or a GPU's time would be counted for the next pass
        logits, states = list[Row](), None
        if outputs := sum(row.has_output for row in rows):
            lent = _array(llama.llama_get_logits(context), outputs, self._model.vocab_size)
            logits += (found := list(map(ArrayRow, lent)))
            self._lent.update(found)
        if self._shows_states:
            pointer = llama.llama_get_embeddings_nextn(context)
            states = _array(pointer, len(rows), self._model.state_size).copy()
        return Decoded(logits, states)

    def remove(self, id: int, start: int = 0) -> bool:
        first = self._positions.of(id, start)
        if self._context and not self._llama.llama_memory_seq_rm(self._memory, id, first, -1):
            return False
        self._positions.remove(id, start)
        return True

    def copy(self, source: int, target: int, start: int, stop: int) -> None:
        first, end = (self._positions.of(source, place) for place in (start, stop))
        self._llama.llama_memory_seq_cp(self._memory, source, target, first, end)
        self._positions.copy(source, target, stop)

    def pin(self, id: int, start: int, stop: int) -> None:
        self._has_pins = True
        self.copy(id, self.size.ids, start, stop)

    def unpin(self) -> None:
        if self._has_pins:
            self._has_pins = not self.remove(self.size.ids)

    def first_position(self, id: int) -> int:
        return int(self._llama.llama_memory_seq_pos_min(self._memory, id))

    def snapshot(self, id: int) -> Snapshot:
        llama, flags = self._llama, self._llama.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY
        data = np.empty(llama.llama_state_seq_get_size_ext(self._context, id, flags), np.uint8)
        pointer = data.ctypes.data_as(_BYTES)
        llama.llama_state_seq_get_data_ext(self._context, pointer, len(data), id, flags)
        return data

    def restore(self, id: int, snapshot: Snapshot) -> bool:
        llama, flags = self._llama, self._llama.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY
        data, size = snapshot.ctypes.data_as(_BYTES), len(snapshot)
        return bool(llama.llama_state_seq_set_data_ext(self._context, data, size, id, flags))

    def stored_bytes(self, id: int) -> int:
        return int(self._llama.llama_state_seq_get_size(self._context, id))

    def _create(self, size: Size) -> bool:
        llama = self._llama
        self._params.n_ctx, self._params.n_seq_max = size.cells, size.ids + bool(self._model.window)
        if not (context := llama.llama_init_from_model(self._model.handle, self._params)):
            return False
        self._context, self.size, self._shows_states = context, size, False
        if adapter := self._model.adapter:
            adapters = (llama.llama_adapter_lora_p_ctypes * 1)(adapter)
            llama.llama_set_adapters_lora(context, adapters, 1, (ctypes.c_float * 1)(1))
        self._memory = llama.llama_get_memory(context)
        self._batch = llama.llama_batch_ext_init(context)
        self._finalizer = weakref.finalize(
            self, _free, context, self._batch, self._lent, self._model
        )
        return True

    def _fill_batch(self, rows: Sequence[BatchRow]) -> None:
        llama, batch = self._llama, self._batch
        llama.llama_batch_ext_clear(batch)
        for row in rows:
            token, position, ids, has_output, hidden_state = row
            if isinstance(token, ImageToken) and not self._is_mtp:
                place = llama.llama_batch_ext_add_embd(batch, ids[0], _embd(token.vector))
                positions = self._positions.add(row)
            else:
                place = llama.llama_batch_ext_add_token(batch, ids[0], token)
                positions = self._positions.of(ids[0], position), 0, 0
            if place < 0:
                raise OutriderError(f"llama.cpp refused the token {token} in a pass.")
            for id in ids[1:]:
                llama.llama_batch_ext_add_seq(batch, place, id)
            llama.llama_batch_ext_set_pos(batch, place, _POSITIONS(*positions))
            if has_output:
                llama.llama_batch_ext_set_output_logits(batch, place, True)
            if hidden_state is not None:
                llama.llama_batch_ext_set_embd_state(batch, place, _embd(hidden_state))


def _embd(vector: FloatArray) -> Any:
    return library().llama_embd(vector.ctypes.data_as(_FLOATS), 1, len(vector))


def _copy_out(lent: "weakref.WeakSet[ArrayRow]") -> None:
    """Logits are read in place. The few rows that someone still holds now get a copy."""
    for row in lent:
        row.values = row.values.copy()
    lent.clear()


def _free(context: Any, batch: Any, lent: "weakref.WeakSet[ArrayRow]", _: LoadedModel) -> None:
    """The model is an argument so that it outlives its context."""
    _copy_out(lent)
    library().llama_batch_ext_free(batch)
    library().llama_free(context)


def _array(pointer: Any, rows: int, width: int) -> FloatArray:
    floats = (ctypes.c_float * (rows * width)).from_address(ctypes.addressof(pointer.contents))
    return np.frombuffer(memoryview(floats), np.float32).reshape(rows, width)
