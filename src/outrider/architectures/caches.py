"""What each layer keeps of earlier tokens, and where in a sequence's caches that lies."""

from collections.abc import Sequence
from typing import NamedTuple


class KeyValues(NamedTuple):
    kv_heads: int
    head_size: int
    window: int = 0  # 0 keeps all


class SharedKeyValues(NamedTuple):
    layer: int  # an earlier one, whose keys and values are read


class Recurrence(NamedTuple):
    """A short convolution, and Gated DeltaNet if it has heads. See recurrent_state.h."""

    channels: int
    taps: int
    key_heads: int = 0
    value_heads: int = 0
    key_size: int = 0
    value_size: int = 0
    tiled: bool = False


LayerCache = KeyValues | SharedKeyValues | Recurrence


class Caches:
    """Layers with alike keys and values share a page table. All recurrent ones share a state."""

    def __init__(self, layers: Sequence[LayerCache | None], max_context: int) -> None:
        """None stands for a layer that is not run."""
        self.layers = layers
        self.tables: dict[KeyValues, int] = {}  # and how many layers each holds
        self.recurrence: Recurrence | None = None
        self.recurrent_layers = 0
        self.places: list[tuple[int, int]] = []  # by layer: its table or -1, and its place in that
        for cache in layers:
            if cache is None:
                self.places.append((-1, 0))
            elif isinstance(cache, SharedKeyValues):
                self.places.append(self.places[cache.layer])
            elif isinstance(cache, Recurrence):
                self.places.append((-1, self.recurrent_layers))
                self.recurrence, self.recurrent_layers = cache, self.recurrent_layers + 1
            else:
                table = cache if cache.window < max_context else cache._replace(window=0)
                place = self.tables.get(table, 0)
                self.tables[table] = place + 1
                self.places.append((list(self.tables).index(table), place))

    @property
    def last_storing(self) -> int:
        """The last layer that stores anything. Rows that need no logits can stop there."""
        return max(n for n, c in enumerate(self.layers) if isinstance(c, KeyValues | Recurrence))

    @property
    def sources(self) -> set[int]:
        """The layers whose keys and values others read."""
        return {cache.layer for cache in self.layers if isinstance(cache, SharedKeyValues)}
