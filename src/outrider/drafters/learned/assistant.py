"""`assistant:PATH`: Gemma 4's drafter, which attends to the target's own keys and values.

It stores none of its own. So it reads no prompt, and a guess needs only its parent's state.
"""

import math
from collections.abc import Sequence

import numpy as np

from outrider import _core
from outrider.architectures import architecture_of
from outrider.architectures.caches import Caches
from outrider.architectures.drafters.assistant import ORDERING, Gemma4Assistant
from outrider.architectures.gemma4 import Gemma4
from outrider.architectures.protocol import Rule
from outrider.drafters.learned.autoregressive import Autoregressive, Output
from outrider.drafters.learned.clusters import ClusteredHead
from outrider.drafters.learned.draft_cache import Chunk, DraftCache
from outrider.drafters.learned.subset import SubsetHead
from outrider.errors import OutriderError
from outrider.runners.abilities import CopiesKeys, SharesPages
from outrider.runners.cpu.state import PagedState
from outrider.runners.protocol import ModelState
from outrider.sampling.logits import FloatArray
from outrider.speculation.drafter import Ask, Text

_COPY = 1  # the stage that stores keys which torch has computed


class Assistant(Autoregressive):
    name = "assistant"

    def _fetch(self) -> None:
        checkpoint, host = self._checkpoint(), self._host
        network = self._network = Gemma4Assistant(checkpoint.config)
        self._check_fits(network.made_for)
        target = architecture_of(host.checkpoint, self._runner.max_context)
        if not isinstance(target, Gemma4):
            raise OutriderError(f"{self.source} was made for Gemma 4, not {self._target.name}.")
        self._target_caches, self._sources = target.caches, network.sources(target)
        self._ordering = np.zeros(0, np.int32)
        if network.clusters:
            listed = self._shards(checkpoint).integers(ORDERING, network.vocab_size)
            self._ordering = self._token_ids(ORDERING, listed)
        wanted = network.ordered_weights(self._ordering.tolist())
        self._weights = self._converted(checkpoint, wanted)

    def _build(self) -> None:
        runtime, runner, network = self._host.runtime, self._runner, self._network
        scale = np.float32(math.sqrt(runner.hidden_size))
        self._embedding = lambda token: runner.embedding(token) * scale
        head = self._weights.matrix("head")
        if network.clusters:
            centroids, top = self._weights.matrix("centroids"), network.top_clusters
            self._head = ClusteredHead(head, centroids, self._ordering, top, runtime)
        else:
            self._head = SubsetHead([head], None, network.vocab_size, runtime)
        if isinstance(runner, SharesPages):
            network.read_from(self._target_caches, self._sources)
            tables = [kind.shape for kind in runner.attention_kinds]
            self._program = runtime.program(tables, network.attention.heads)
            self._ports = network.list_operations(self._program, self._weights)
        else:
            self._build_with_copies()

    def _build_with_copies(self) -> None:
        """Torch has the keys in tensors of its own, so those that are read get copied to pages."""
        network, layers = self._network, sorted(set(self._sources))
        caches = Caches([self._target_caches.layers[n] for n in layers], network.context)

        def read(state: ModelState, start: int, stop: int) -> FloatArray | None:
            if stop <= len(state.tokens) and isinstance(state, CopiesKeys):
                return state.keys_and_values(layers, start, stop)
            return None

        self._cache = DraftCache(self._host, caches, read, shift=0)
        program = self._program = self._cache.program(network.attention.heads)
        network.read_from(caches, [layers.index(source) for source in self._sources])
        self._ports = network.list_operations(program, self._weights)
        program.stage()
        self._copied: list[tuple[int, int]] = []  # each layer's buffer, and its width
        tables = list(caches.tables)
        for table, place in caches.places:
            kv_heads, size, window = tables[table]
            self._copied.append((program.buffer(2 * kv_heads * size), 2 * kv_heads * size))
            unturned = _core.AttentionRule(*Rule((), 1.0, 1.0, window))
            program.store_keys(self._copied[-1][0], place, unturned, table)

    def _read(self, chunks: list[Chunk]) -> None:
        rows, given = self._states_for_step(chunks), []
        for buffer, width in self._copied:
            given.append((buffer, np.ascontiguousarray(rows[:, :width])))
            rows = rows[:, width:]
        self._program.run([chunk.segment() for chunk in chunks], [_COPY], given, [])

    def _start(self, texts: Sequence[Text]) -> None:
        self._follow(texts, leave=0)
        finals = {Ask(text, ()): self._host.state_of(text).final_state for text in texts}
        roots = {ask: Output(final, final) for ask, final in finals.items() if final is not None}
        for (text, path), output in self._deepen(roots).items():
            self.sequence_state(text).outputs[path] = output

    def _deepen(self, parents: dict[Ask, Output]) -> dict[Ask, Output]:
        segments, asks = [], []
        for text in dict.fromkeys(text for text, _ in parents):
            own = [ask for ask in parents if ask.text is text]
            state = self.sequence_state(text).state or self._host.state_of(text)
            assert isinstance(state, PagedState)
            is_current = len(state.tokens) == len(text.tokens) - 1
            if is_current and (segment := state.reading_segment(len(own))):
                segments.append(segment)
                asks += own
        tokens = [path[-1] if path else text.tokens[-1] for text, path in asks]
        outputs = self._step(segments, tokens, [parents[ask].fed_back for ask in asks])
        return dict(zip(asks, outputs, strict=True))
