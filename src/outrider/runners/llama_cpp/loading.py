"""Loading a GGUF file into llama.cpp, with as many layers on the GPU as fit there."""

import functools
import logging
import sys
import weakref
from pathlib import Path

from outrider.cache.budget import Budget
from outrider.errors import OutriderError, Unsupported, size_text
from outrider.models.checkpoint import Checkpoint
from outrider.models.gguf.file import GgufFile
from outrider.models.gguf.llama_library import Gpu, free_memory, library, take_error
from outrider.models.last_use import note_use
from outrider.models.model import SHARE_OF_16_BITS, Model
from outrider.runners.llama_cpp.allocation import Allocation
from outrider.runners.llama_cpp.context import Context, LoadedModel, NotLoaded
from outrider.runners.llama_cpp.converted import converted
from outrider.runners.llama_cpp.memory import CELL_STEP, Size, Window
from outrider.runners.llama_cpp.mtp import MtpLayer
from outrider.runners.llama_cpp.placement import Split, split_for, usable
from outrider.runners.llama_cpp.probe import probe
from outrider.runners.llama_cpp.runner import Description, LlamaRunner, Passes
from outrider.runners.llama_cpp.trial import check_opens
from outrider.runners.protocol import UNBOUNDED_CONTEXT
from outrider.runners.runtime import Runtime

log = logging.getLogger("outrider.progress")

_USUAL_CONTEXT = 8192  # tokens, for which layers leave room on the GPU unless max_context is given

_gpu_budgets = weakref.WeakKeyDictionary[Runtime, Budget]()  # a target and its drafts share one


class LoadedRunner(LlamaRunner):
    def __init__(
        self,
        model: Model,
        checkpoint: Checkpoint,
        gpus: list[Gpu],
        runtime: Runtime,
        max_context: int | None,
        offline: bool,
    ) -> None:
        self._name, self._cache = checkpoint.short_name, model.cache
        self._gpus, self._runtime = gpus, runtime
        self._adapter = checkpoint.adapter if checkpoint.gguf else None  # or it is merged in
        if self._adapter:
            self._adapter.changes()  # which refuses a damaged file
        format = "gguf" if checkpoint.gguf else model.weights or "q8"
        if not checkpoint.gguf:  # its true size is known only after the download
            size = int(checkpoint.weights_size() * SHARE_OF_16_BITS[format])
            runtime.check_room(checkpoint, max(0, size - self._gpu_room()), format, _smaller_file)
        file = self._file = checkpoint.gguf or converted(
            model, checkpoint, runtime.threads, offline
        )
        self._kv_bits = model.kv_bits or (32 if file.is_float32 else 16)
        stated = file.config.count("max_position_embeddings", UNBOUNDED_CONTEXT, sys.maxsize)
        context = min(stated, max_context or stated)
        tokens, room = min(context, max_context or _USUAL_CONTEXT), self._gpu_room()
        split = split_for(file, room, tokens, self._kv_bits, runtime.kv_memory)
        size = sum(file.tensor_sizes.values())
        runtime.check_room(checkpoint, size - split.gpu_bytes, format, _smaller_file)
        checkpoint.shards()
        note_use(model.cache, checkpoint)
        check_opens(file.paths, model.cache)

        self._model, memory, split = self._load(split)
        runtime.add_weights(self._model, size - split.gpu_bytes)
        self._share, rollback = split.share, memory.rollback
        allocation = self._allocation(
            memory, _window(file, self._model), _cells_with_one_rope(file, context)
        )
        place = " and ".join(gpu.name for gpu in gpus)
        layers = f"{split.on_gpu} layers on {place}" if split.on_gpu else "all layers on the CPU"
        setting = f"{format} on llama.cpp {library().__version__}, {layers}"
        setting += f", {self._kv_bits}-bit keys"
        described = Description(self._model.vocab_size, context, format, setting, split.on_gpu > 0)
        super().__init__(described, allocation, runtime.budget, rollback)
        self._mtp: Passes | None = None
        if gpus:
            self._say_what_fits(split, place)

    def mtp_layer(self, files: Checkpoint | None) -> MtpLayer:
        if files and not files.gguf:
            raise OutriderError(f"On llama.cpp, mtp needs a GGUF file, and {files.name} is none.")
        paths = files.shards() if files else self._file.paths
        check_opens(paths, self._cache, is_mtp=True)
        model = self._beside(paths) if files else self._model
        if (model.state_size, model.vocab_size) != (self._model.state_size, self.vocab_size):
            raise OutriderError(f"The MTP layer in {paths[0]} was not made for {self._name}.")
        memory = Context(model, self._runtime.threads, self._kv_bits, is_mtp=True)
        if not memory.resize(Size(CELL_STEP, 1)):
            raise OutriderError(f"llama.cpp cannot run the MTP layer: {take_error()}.")
        allocation = self._allocation(memory, Window(), range(1, sys.maxsize), model.state_size)
        self._mtp = Passes(allocation, self._runtime.budget)
        self.allocation.memory.keeps_states = True
        return MtpLayer(self._mtp, model.state_size)

    def forget(self) -> None:
        super().forget()
        if self._mtp:
            self._mtp.forget()

    def _load(self, split: Split) -> tuple[LoadedModel, Context, Split]:
        """The file is known to open, so a failure means that memory is short."""
        while True:
            try:
                return *self._load_with(split.on_gpu), split
            except NotLoaded as error:
                if not split.on_gpu:
                    raise Unsupported(f"llama.cpp cannot load {self._name}: {error}.") from error
            split = split._replace(on_gpu=split.on_gpu * 2 // 3)

    def _load_with(self, layers: int) -> tuple[LoadedModel, Context]:
        paths, has_mtp = self._file.paths, self._file.has_mtp_layer
        model = LoadedModel(paths, self._gpus, n_gpu_layers=layers, load_mtp=has_mtp)
        if self._adapter:
            model.add_adapter(self._adapter.path)
        memory = Context(model, self._runtime.threads, self._kv_bits)
        if not memory.resize(Size(CELL_STEP, 1)):
            raise NotLoaded(take_error())
        return model, memory

    def _beside(self, paths: list[Path]) -> LoadedModel:
        try:
            return LoadedModel(paths, self._gpus, load_mtp=True)
        except NotLoaded as error:
            raise OutriderError(f"llama.cpp cannot load {paths[0]}: {error}.") from error

    def _allocation(
        self, memory: Context, window: Window, cells: range, state_size: int = 0
    ) -> Allocation:
        runtime = self._runtime
        make = functools.partial(Allocation, memory, probe(memory, window, state_size), cells=cells)
        if runtime.kv_memory or not self._share:
            return make(runtime.budget)
        budget = runtime.own_budget(_gpu_budgets.setdefault(runtime, Budget(0)))
        budget.limit = budget.used + self._gpu_room()
        return make(budget, self._share)

    def _gpu_room(self) -> int:
        return usable(sum(map(free_memory, self._gpus)))

    def _say_what_fits(self, split: Split, place: str) -> None:
        layers, tokens = len(split.sizes) - 1, self.capacity(1)
        if split.on_gpu <= layers:
            free = size_text(sum(map(free_memory, self._gpus)))
            fitting = f"{max(0, split.on_gpu - 1)} of the {layers} layers of {self._name}"
            log.info("%s fit on the GPU, which has %s left. The CPU runs the rest.", fitting, free)
        if tokens < self.max_context and split.share and not self._runtime.kv_memory:
            log.info(
                "%s has room for %s tokens. A larger max_context moves layers to the CPU.",
                *(place, f"{tokens:,}"),
            )


def _smaller_file(room: int) -> str:
    return "Try a GGUF file with fewer bits, or a smaller model."


def _cells_with_one_rope(file: GgufFile, context: int) -> range:
    """llama.cpp picks Phi-3's RoPE factors by the cache's size, so growing must not change them."""
    original = file.setting("rope.scaling.original_context_length")
    if "rope_factors_long.weight" not in file.tensor_sizes or not isinstance(original, int):
        return range(1, sys.maxsize)
    if context > original or original < CELL_STEP:
        return range(original + 1, sys.maxsize)
    return range(1, original + 1)


def _window(file: GgufFile, model: LoadedModel) -> Window:
    return Window(model.window, is_chunked=file.architecture == "llama4")
