"""A GGUF file on llama.cpp, which takes the pooling from the file."""

import ctypes
import sys
import threading
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from outrider.embedding.encoder import BATCH_ITEMS, BATCH_TOKENS, Item, normalised
from outrider.errors import OutriderError
from outrider.models.gguf.file import GgufFile
from outrider.models.gguf.llama_library import Gpu, library, take_error, tokenize
from outrider.runners.llama_cpp.context import LoadedModel
from outrider.sampling.logits import FloatArray

_LONGEST_TEXT = 8192  # tokens; a text takes one pass, whose memory grows with its square


class LlamaEncoder:
    def __init__(self, file: GgufFile, gpus: list[Gpu], threads: int) -> None:
        llama = self._llama = library()
        self._model, self._lock = LoadedModel(file.paths, gpus), threading.Lock()
        self._vocab = llama.llama_model_get_vocab(self._model.handle)
        self._ranks = file.purpose == "rerank"
        self._template = file.metadata.get("tokenizer.chat_template.rerank")
        self.max_context = min(self._model.max_context, _LONGEST_TEXT)
        self.weight_bytes = sum(file.tensor_sizes.values())
        self._params = params = llama.llama_context_default_params()
        params.embeddings, params.kv_unified, params.n_seq_max = True, True, BATCH_ITEMS
        params.n_threads = params.n_threads_batch = threads
        if self._ranks:
            params.pooling_type = llama.LLAMA_POOLING_TYPE_RANK
        elif not file.setting("pooling_type"):
            params.pooling_type = llama.LLAMA_POOLING_TYPE_MEAN
        self._size = 0  # the tokens that the context takes at once

    def lengths(self, items: Sequence[Item], role: str | None) -> list[int]:
        return [sum(map(len, self._tokens(item))) for item in items]

    def run(self, items: Sequence[Item], role: str | None) -> FloatArray:
        llama, texts = self._llama, []
        for item in items:
            text, ending = self._tokens(item)
            if (excess := len(text) + len(ending) - self.max_context) > 0:
                text, ending = self._tokens(item, excess)
            texts.append(text[: self.max_context - len(ending)] + ending or [0])
        with self._lock:
            self._make_room(sum(map(len, texts)))
            llama.llama_memory_clear(llama.llama_get_memory(self._context), False)
            llama.llama_batch_ext_clear(batch := self._batch)
            for id, tokens in enumerate(texts):
                for position, token in enumerate(tokens):
                    row = llama.llama_batch_ext_add_token(batch, id, token)
                    llama.llama_batch_ext_set_pos(
                        batch, row, ctypes.byref(ctypes.c_int32(position))
                    )
                    llama.llama_batch_ext_set_output_embd(batch, row, True)
            if llama.llama_process(self._context, llama.LLAMA_PROCESS_TYPE_DECODE, batch):
                raise OutriderError(f"A pass failed in llama.cpp: {take_error()}.")
            width = 1 if self._ranks else self._model.state_size
            pointers = (llama.llama_get_embeddings_seq(self._context, n) for n in range(len(texts)))
            rows = np.array([pointer[:width] for pointer in pointers], np.float32)
        return rows if self._ranks else normalised(rows)

    def _tokens(self, item: Item, excess: int = 0) -> tuple[list[int], list[int]]:
        """Return the tokens in two parts: those that may be cut off, and the ending.

        A query that fills over half of the context gives up `excess` tokens for the document.
        """
        llama, vocab = self._llama, self._vocab
        around = tokenize(vocab, b"", adds_special=True)
        opening = around[: llama.llama_vocab_get_add_bos(vocab)]
        if isinstance(item, str):
            return opening + tokenize(vocab, item.encode()), around[len(opening) :]

        query, document = (tokenize(vocab, text.encode()) for text in item)
        query = query[: max(self.max_context // 2, len(query) - excess)]
        if isinstance(self._template, str):
            first, _, rest = self._template.partition("{query}")
            between, _, last = rest.partition("{document}")
            opening, middle, ending = (
                tokenize(vocab, text.encode(), reads_special=True)
                for text in (first, between, last)
            )
        else:
            separator = [llama.llama_vocab_sep(vocab)]
            eos = separator if llama.llama_vocab_eos(vocab) < 0 else [llama.llama_vocab_eos(vocab)]
            ending = eos * llama.llama_vocab_get_add_eos(vocab)
            middle = ending + separator * llama.llama_vocab_get_add_sep(vocab)
        return opening + query + middle + document, ending

    def _make_room(self, tokens: int) -> None:
        if tokens <= self._size:
            return
        if self._size:
            self._finalizer()
        params, self._size = self._params, 0
        size = max(BATCH_TOKENS, 1 << (tokens - 1).bit_length())
        params.n_ctx = params.n_batch = params.n_ubatch = size
        if not (context := self._llama.llama_init_from_model(self._model.handle, params)):
            raise OutriderError(f"llama.cpp has no room for {tokens:,} tokens: {take_error()}.")
        self._context, self._batch = context, self._llama.llama_batch_ext_init(context)
        self._finalizer: Any = weakref.finalize(self, _free, context, self._batch, self._model)
        self._size = size


def _free(context: Any, batch: Any, _: LoadedModel) -> None:
    library().llama_batch_ext_free(batch)
    library().llama_free(context)


if __name__ == "__main__":  # the trial of a file; see runners/llama_cpp/trial.py
    LlamaEncoder(GgufFile(list(map(Path, sys.argv[2:]))), [], threads=1).run(["a"], None)
