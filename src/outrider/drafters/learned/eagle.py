"""`eagle:PATH`: one small layer that reads the target's hidden states (Li et al., 2503.01840).

Its state for a committed token is fused from three of the target's layers.
"""

from outrider.architectures.drafters.eagle3 import FUSE, STEP, Eagle3
from outrider.drafters.learned.autoregressive import Autoregressive
from outrider.drafters.learned.draft_cache import Chunk, DraftCache, states_of
from outrider.drafters.learned.subset import SubsetHead
from outrider.runners.abilities import DraftNetwork
from outrider.sampling.logits import FloatArray


class Eagle(Autoregressive):
    """Reads EAGLE-3 checkpoints in the formats of EAGLE, SpecForge and `speculators`."""

    name = "eagle"
    _stage = STEP

    def _fetch(self) -> None:
        checkpoint = self._checkpoint()
        self._network = Eagle3(checkpoint.config, self._runner.layers)
        self._fetch_weights_of(self._network, checkpoint)

    def _build(self) -> None:
        host, network = self._host, self._network
        self._runner.keep_states(network.target_layers)
        layers, read = range(network.attention.layers), network.target_layers
        if self._moves_to_device(
            DraftNetwork(
                network, layers, read, self._wanted, self._weights, network.list_operations
            )
        ):
            return
        self._embedding, head = self._own_or_targets()
        self._head = SubsetHead([head], self._ids, network.vocab_size, host.runtime)
        self._cache = DraftCache(host, network.caches, states_of(network.target_layers), shift=1)
        self._program = self._cache.program(network.attention.heads)
        self._ports, fusing = network.list_operations(self._program, self._weights)
        assert fusing is not None
        self._unfused, self._fused = fusing

    def _states_for_step(self, chunks: list[Chunk]) -> FloatArray:
        given = [(self._unfused, super()._states_for_step(chunks))]
        segments = [chunk.segment() for chunk in chunks]
        return self._program.run(segments, [FUSE], given, [(FUSE, self._fused)])[0]
