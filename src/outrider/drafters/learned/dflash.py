"""`dflash:PATH`: a whole block of guesses from one pass (DFlash, arXiv 2602.06036).

The block is the root and then masks, and each row scores the tokens for one depth. Those scores
give a tree: any token at one depth may follow any at the depth before. DFlash 2 and DSpark add a
cheap term for the token before, so that each branch gets scores of its own.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from outrider import _core
from outrider.architectures.drafters.dflash import BLOCK, CONTEXT, DFlashNetwork
from outrider.drafters.learned.draft_cache import Chunk, DraftCache, states_of
from outrider.drafters.learned.draft_head import Scores
from outrider.drafters.learned.heads import Heads
from outrider.drafters.learned.subset import SubsetHead
from outrider.drafters.top_k import top_guesses
from outrider.runners.cpu.state import PagedState
from outrider.sampling.logits import FloatArray
from outrider.speculation.drafter import Ask, Guess, Review, Subtree, Text
from outrider.speculation.runner import Feed

_MARKOV = 1  # among the head's matrices


class _Depth(NamedTuple):
    """What a block says of one depth, whatever tokens come before it."""

    normed: FloatArray
    scores: Scores


class DFlash(Heads):
    """Reads DFlash, DFlash 2 and DSpark, in their own formats and in that of `speculators`."""

    name = "dflash"
    drafts_blocks = True

    def _fetch(self) -> None:
        checkpoint = self._checkpoint()
        self._network = DFlashNetwork(checkpoint.config, self._target.vocab_size)
        self._fetch_weights_of(self._network, checkpoint)

    def _build(self) -> None:
        host, network = self._host, self._network
        self._embedding, head = self._own_or_targets()
        self._embedding_scale = network.embedding_scale
        # Gemma's embedding module scales its rows. `speculators` copies only the rows.
        is_gemma = str(host.checkpoint.config.get("model_type")).startswith("gemma")
        if is_gemma and not network.config.get("speculators_model_type"):
            self._embedding_scale *= math.sqrt(network.hidden_size)
        markov = [self._weights.matrix("markov_w2")] if network.markov_rank else []
        self._head = SubsetHead([head, *markov], self._ids, network.vocab_size, host.runtime)
        self._cache = DraftCache(host, network.caches, states_of(network.target_layers), shift=0)
        self._program = self._cache.program(network.attention.heads)
        self._ports = network.list_operations(self._program, self._weights)
        self._runner.keep_states(network.target_layers)

    def guess_many(self, asks: Sequence[Ask]) -> list[list[Guess]]:
        blocks = self._blocks([text for text, _ in asks])
        return [list(self._subtrees(ask, blocks.get(ask.text, ()))) for ask in asks]

    def open_sequence(self, text: Text) -> PagedState:
        return self._cache.open(text)

    def backlog(self, text: Text) -> int:
        return self._cache.backlog(text, self.sequence_state(text))

    def catch_up(self, text: Text) -> None:
        self._cache.follow({text: self.sequence_state(text)}, self._read, leave=1)

    def review(self, text: Text, review: Review) -> None:
        self._head.review(text, review)

    def forget(self) -> None:
        self._head.forget()
        self._cache.forget()

    def _read(self, chunks: list[Chunk]) -> None:
        given = [(self._ports.target_states, np.concatenate([c.inputs for c in chunks]))]
        self._program.run([chunk.segment() for chunk in chunks], [CONTEXT], given, [])

    def _blocks(self, texts: Sequence[Text]) -> dict[Text, Sequence[_Depth]]:
        states: dict[Text, PagedState] = {text: self.sequence_state(text) for text in texts}
        self._cache.follow(states, self._read)
        size, blocks = self._network.block_size, {}
        ready = [
            text
            for text, state in states.items()
            if len(state.tokens) == len(text.tokens) - 1 and state.reserve(size)
        ]
        self._head.follow(ready)
        at_once = _core.MOST_ROWS // size
        for first in range(0, len(ready), at_once):
            batch = ready[first : first + at_once]
            for text, normed in zip(batch, self._run_blocks(batch), strict=True):
                scores = map(self._transformed, self._head.scores(text.salt, normed))
                blocks[text] = list(map(_Depth, normed, scores))
        return dict(blocks)

    def _run_blocks(self, texts: Sequence[Text]) -> FloatArray:
        """Return (texts, depths, hidden): what the head reads."""
        network, segments, embedded = self._network, [], []
        masks = [network.mask_token] * (network.block_size - 1)
        mask = self._embedding(network.mask_token)
        for text in texts:
            state: PagedState = self.sequence_state(text)
            slots = state.place(Feed.chain(state, [text.tokens[-1], *masks]))
            segments.append(state.segment(slots, len(slots)))
            embedded += [self._embedding(text.tokens[-1]), *[mask] * len(masks)]
        given = [(self._ports.embedded, np.stack(embedded) * np.float32(self._embedding_scale))]
        (normed,) = self._program.run(segments, [BLOCK], given, [(BLOCK, self._ports.normed)])
        for text in texts:
            self.sequence_state(text).commit([])  # a block's own keys are not kept
        return normed.reshape(len(texts), network.block_size, -1)[:, network.first_row :]

    def _transformed(self, scores: Scores) -> Scores:
        scale, cap = np.float32(self._network.logit_scale), np.float32(self._network.logit_cap)
        logits = scores.logits * scale
        return Scores(np.tanh(logits / cap) * cap if cap else logits, scores.ids)

    def _subtrees(self, ask: Ask, depths: Sequence[_Depth]) -> Iterator[Guess]:
        """This is a generator, so a node's children are ranked only if the planner reads them."""
        if len(ask.path) < len(depths):
            logits, ids = self._after(ask, depths[len(ask.path)])
            for token, confidence, source in top_guesses(logits, ask, ids):
                below = self._subtrees(Ask(ask.text, (*ask.path, token)), depths)
                yield Subtree(token, confidence, source, below)

    def _after(self, ask: Ask, depth: _Depth) -> Scores:
        """Add what depends on the token before."""
        network, matrix, (logits, ids) = self._network, self._weights.matrix, depth.scores
        before = ask.path[-1] if ask.path else ask.text.tokens[-1]
        if network.markov_rank:
            coded = matrix("markov_w1").row(before)[None]
            logits = logits + self._head.scores(ask.text.salt, coded, _MARKOV)[0].logits
        if network.selector_rank:
            best = np.array([place for place, _ in _core.rank(logits, network.selector_top_k)])
            ids = best.astype(np.int32) if ids is None else ids[best]
            projected = self._host.runtime.multiply(depth.normed[None], matrix("selector"))[0]
            successors = np.stack(list(map(matrix("successor").row, ids.tolist())))
            logits = logits[best] + successors @ (matrix("predecessor").row(before) * projected)
        return Scores(logits, ids)
