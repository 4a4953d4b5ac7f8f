"""The kinds of cache that a layer can need.

A text is cut into pages of PAGE_SLOTS tokens, and a kind keeps at most one block for each. The
prefix tree and the scheduler know only `CacheKind`, so no model is a special case to them.
"""

import abc
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from outrider import _core
from outrider.architectures.caches import Caches

PAGE_SLOTS = _core.PAGE_SLOTS


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SLOTS)


def _near_the_end(length: int) -> set[int]:
    """Return the ends of the pages about 64, 128, 256… tokens before the end of a prompt.

    A later prompt that differs only in its last n tokens then reads at most about 2n again.
    """
    distances = (2 * PAGE_SLOTS << n for n in range((length // (2 * PAGE_SLOTS)).bit_length()))
    return {pages_for(length - distance) * PAGE_SLOTS for distance in distances} - {0}


@dataclass(frozen=True)
class CacheKind:
    """By default every page is needed, and a block serves any beginning of its tokens."""

    resumes_mid_page: ClassVar[bool] = True  # if not, a text must end where a block does

    def first_page(self, length: int) -> int:
        """Return the first page that is needed to go on after `length` tokens."""
        return 0

    def resume_points(self, length: int, likely: Iterable[int]) -> set[int]:
        """Return where reading `length` tokens must pause and share, so others can resume there.

        `likely` are the places at which later prompts are expected to differ from this one.
        """
        return set()


@dataclass(frozen=True)
class StoredKind(CacheKind, abc.ABC):
    """A kind whose blocks are plain bytes, so that they can go to the disk."""

    @property
    def label(self) -> str:
        """Tell it from the model's other kinds, in any process."""
        sizes = [value for value in vars(self).values() if isinstance(value, int | tuple)]
        return f"{type(self).__name__} {sizes};"

    @property
    @abc.abstractmethod
    def block_bytes(self) -> int: ...

    @abc.abstractmethod
    def new_block(self, copy_of: Any = None) -> Any: ...

    def bytes_of(self, block: Any) -> NDArray[np.uint8]:
        """Return the block's own memory."""
        data: NDArray[np.uint8] = block.bytes()
        return data


@dataclass(frozen=True)
class Snapshot(CacheKind):
    """A copy of a state that sums up all earlier tokens, as a recurrent layer's does."""

    resumes_mid_page = False

    def first_page(self, length: int) -> int:
        return pages_for(length) - 1

    def resume_points(self, length: int, likely: Iterable[int]) -> set[int]:
        # With one at each doubling, at least half of any shared prefix can be reused.
        doublings = (PAGE_SLOTS << n for n in range((length // PAGE_SLOTS).bit_length()))
        return {length, *likely, *doublings, *_near_the_end(length)}


@dataclass(frozen=True)
class RecurrentLayers(Snapshot, StoredKind):
    """The state of all of a model's recurrent layers, in our core."""

    shape: _core.RecurrentShape
    kernels: str
    pool: _core.Pool = field(compare=False)  # whose threads replay accepted nodes

    @property
    def block_bytes(self) -> int:
        return self.shape.bytes

    @property
    def record_bytes(self) -> int:
        return self.shape.record_bytes

    def new_block(self, copy_of: Any = None) -> _core.RecurrentState:
        state = _core.RecurrentState(self.shape)
        if copy_of is not None:
            state.copy_from(copy_of)
        return state


@dataclass(frozen=True)
class PagedKind(StoredKind):
    """A slot for each token, in pages that a pass writes to."""

    @abc.abstractmethod
    def gather(self, pages: Sequence[Any], slots: Sequence[int], first: int) -> None:
        """Copy these slots, which ascend, to `first`, `first + 1` and so on."""

    def slots_to_reserve(self, unread: int, at_once: int) -> int:
        """Return the room that reading some tokens takes, with `at_once` of them in a pass."""
        return unread

    def most_pages(self, length: int, at_once: int) -> int:
        """Return the most pages that a sequence holds on its way to this length."""
        return pages_for(length)


@dataclass(frozen=True)
class FullAttention(PagedKind):
    """The keys and values of some layers, for every token."""

    layers: int
    kv_heads: int
    head_size: int
    bits: int = field(default=16, kw_only=True)
    pool: _core.Pool = field(kw_only=True, compare=False)  # whose threads copy its slots

    @property
    def block_bytes(self) -> int:
        return self.shape.bytes

    def new_block(self, copy_of: Any = None) -> _core.Page:
        page = _core.Page(self.shape)
        if copy_of is not None:
            page.copy_from(copy_of)
        return page

    def gather(self, pages: Sequence[Any], slots: Sequence[int], first: int) -> None:
        _core.gather_slots(pages, slots, first, self.pool)

    @property
    def shape(self) -> _core.PageShape:
        return _core.PageShape(self.layers, self.kv_heads, self.head_size, self.bits)


@dataclass(frozen=True)
class SlidingAttention(FullAttention):
    """The keys and values of layers that see only the last `window` tokens."""

    window: int

    def first_page(self, length: int) -> int:
        return max(0, length + 1 - self.window) // PAGE_SLOTS

    def resume_points(self, length: int, likely: Iterable[int]) -> set[int]:
        """A prompt's last page needs no point, as `PageTable.commit` keeps a page to spare."""
        slides = self.first_page(length) > 1
        points = {*likely, *(_near_the_end(length) if slides else ())}
        return {point for point in points if point < length - PAGE_SLOTS}

    def slots_to_reserve(self, unread: int, at_once: int) -> int:
        return min(unread, at_once)

    def most_pages(self, length: int, at_once: int) -> int:
        return min(pages_for(length), pages_for(self.window + at_once) + 2)


@dataclass(frozen=True)
class HiddenStates(PagedKind):
    """The inputs of some layers, for drafters that read them. They are kept as bfloat16."""

    layers: tuple[int, ...]
    hidden_size: int

    @staticmethod
    def stored(values: NDArray[np.float32]) -> NDArray[np.uint16]:
        """Round to the upper half of the bits. Importing `ml_dtypes` would delay the start."""
        return ((values.view(np.uint32) + 0x8000) >> 16).astype(np.uint16)

    @staticmethod
    def floats(stored: NDArray[np.uint16]) -> NDArray[np.float32]:
        return (stored.astype(np.uint32) << 16).view(np.float32)

    @property
    def block_bytes(self) -> int:
        return 2 * PAGE_SLOTS * len(self.layers) * self.hidden_size

    def new_block(self, copy_of: Any = None) -> Any:
        shape = (PAGE_SLOTS, len(self.layers), self.hidden_size)
        return np.empty(shape, np.uint16) if copy_of is None else copy_of.copy()

    def bytes_of(self, block: Any) -> NDArray[np.uint8]:
        return np.asarray(block).reshape(-1).view(np.uint8)

    def gather(self, pages: Sequence[Any], slots: Sequence[int], first: int) -> None:
        for place, slot in enumerate(slots, first):
            pages[place // PAGE_SLOTS][place % PAGE_SLOTS] = pages[slot // PAGE_SLOTS][
                slot % PAGE_SLOTS
            ]


def attention_kinds(caches: Caches, pool: _core.Pool, bits: int = 16) -> list[FullAttention]:
    """Return a kind for each of a model's page tables."""
    return [
        SlidingAttention(layers, kv_heads, size, window, bits=bits, pool=pool)
        if window
        else FullAttention(layers, kv_heads, size, bits=bits, pool=pool)
        for (kv_heads, size, window), layers in caches.tables.items()
    ]
