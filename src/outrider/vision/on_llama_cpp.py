"""A GGUF file's image encoder, as llama.cpp's `mtmd` runs it."""

import contextlib
import ctypes
import sys
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from outrider.errors import OutriderError
from outrider.models.gguf import llama_library
from outrider.models.gguf.llama_library import library, take_error
from outrider.runners.hardware import machine
from outrider.runners.llama_cpp.context import LoadedModel
from outrider.sampling.logits import FloatArray
from outrider.vision.encoder import Layout, Rows

if TYPE_CHECKING:
    from PIL.Image import Image

_PLACEHOLDER = 0  # as llama.cpp has no token for such a row
_ROWS_SEEN_WHOLE = 280  # Gemma 4's usual number. mtmd would make up to 1,120, too many for a pass.


class LlamaEncoder:
    def __init__(self, projector: Path, paths: list[Path], threads: int, on_gpu: bool) -> None:
        """It needs the text model's tokens and settings, but none of its weights."""
        self._mtmd = mtmd = llama_library.mtmd()
        text = LoadedModel(paths, [], no_alloc=True, load_mode=0, use_extra_bufts=False)
        params = mtmd.mtmd_context_params_default()
        params.use_gpu, params.n_threads, params.warmup = on_gpu, threads, False
        params.print_timings = False

        def opened() -> Any:
            if not (context := mtmd.mtmd_init_from_file(bytes(projector), text.handle, params)):
                raise OutriderError(f"llama.cpp cannot use {projector.name}: {take_error()}.")
            return context

        self._context = opened()
        self.sees_images_whole = bool(mtmd.mtmd_decode_use_non_causal(self._context, None))
        if self.sees_images_whole:
            mtmd.mtmd_free(self._context)
            params.image_max_tokens = _ROWS_SEEN_WHOLE
            self._context = opened()
        weakref.finalize(self, _free, self._context, text)
        if not mtmd.mtmd_support_vision(self._context):
            raise OutriderError(f"{projector.name} encodes no images.")
        self._width = library().llama_model_n_embd_inp(text.handle)
        file = projector.stat()
        self.identity = ascii((library().__version__, projector, file.st_size, file.st_mtime_ns))

    def layout(self, image: "Image") -> Layout:
        mtmd, layout = self._mtmd, Layout()
        with self._chunks(image) as chunks:
            for chunk in chunks:
                length = mtmd.mtmd_input_chunk_get_n_tokens(chunk)
                if rows := mtmd.mtmd_input_chunk_get_tokens_image(chunk):
                    last = mtmd.mtmd_image_tokens_get_decoder_pos(rows, 0, length - 1)
                    has_grid = mtmd.mtmd_decode_use_mrope(self._context)
                    layout.append(Rows(_PLACEHOLDER, length, last.x + 1 if has_grid else 0))
                else:
                    count = ctypes.byref(ctypes.c_size_t())
                    layout += mtmd.mtmd_input_chunk_get_tokens_text(chunk, count)[:length]
        return layout

    def encode(self, image: "Image") -> FloatArray:
        mtmd, encoded = self._mtmd, []
        with self._chunks(image) as chunks:
            for chunk in filter(mtmd.mtmd_input_chunk_get_tokens_image, chunks):
                if mtmd.mtmd_encode_chunk(self._context, chunk):
                    raise OutriderError(f"llama.cpp cannot encode the image: {take_error()}.")
                shape = mtmd.mtmd_input_chunk_get_n_tokens(chunk), self._width
                rows = np.ctypeslib.as_array(mtmd.mtmd_get_output_embd(self._context), shape)
                encoded.append(rows.copy())
        return np.concatenate(encoded)

    @contextlib.contextmanager
    def _chunks(self, image: "Image") -> Iterator[list[Any]]:
        """Preprocess an image. Each chunk is either tokens or one tile."""
        mtmd = self._mtmd
        pixels = np.ascontiguousarray(image).ctypes.data_as(ctypes.POINTER(ctypes.c_uint8))
        bitmap = mtmd.mtmd_bitmap_init(image.width, image.height, pixels)
        chunks, marker = mtmd.mtmd_input_chunks_init(), mtmd.mtmd_default_marker()
        try:
            text = ctypes.byref(mtmd.mtmd_input_text(marker, len(marker), False, True))
            bitmaps = (mtmd.mtmd_bitmap_p_ctypes * 1)(bitmap)
            if mtmd.mtmd_tokenize(self._context, chunks, text, bitmaps, 1):
                raise OutriderError(f"llama.cpp cannot prepare the image: {take_error()}.")
            count = mtmd.mtmd_input_chunks_size(chunks)
            yield [mtmd.mtmd_input_chunks_get(chunks, number) for number in range(count)]
        finally:
            mtmd.mtmd_input_chunks_free(chunks)
            mtmd.mtmd_bitmap_free(bitmap)


def _free(context: Any, _: LoadedModel) -> None:
    """The model is an argument so that it outlives the context."""
    llama_library.mtmd().mtmd_free(context)


if __name__ == "__main__":  # the trial of `check_opens`
    _projector, *_paths = map(Path, sys.argv[2:])
    LlamaEncoder(_projector, _paths, machine.usable_cores(), on_gpu=False)
