"""From a draft model's logits to guesses in the target's tokens.

The two ways for different vocabularies follow Timor et al., arXiv 2502.05202.
"""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from outrider.drafters.model.state import DraftState, Tail, run_draft
from outrider.drafters.top_k import ranked, top_guesses
from outrider.models.text.vocabulary import VocabularyMap
from outrider.runners.protocol import ModelRunner, Passes
from outrider.speculation.drafter import Ask, Guess

_LOOK_AHEAD = 4  # further draft tokens that may be needed to complete one of the target's
_PROMISED = 0.95  # the confidence in the rest of a draft token, once its start is right


class Translation(Protocol):
    def guesses(self, asks: Sequence[tuple[DraftState, Ask]]) -> list[list[Guess]]: ...


class ThroughSharedTokens:
    """The draft may only write tokens that the target has too, so its head shrinks to those."""

    def __init__(self, runner: ModelRunner, vocab_size: int, mapping: VocabularyMap | None) -> None:
        self._runner: Passes = runner
        self._target_ids = np.arange(vocab_size, dtype=np.int32)  # by logit; padding has none
        if mapping:
            ids = np.flatnonzero(mapping.to_draft >= 0)
            self._target_ids = ids[mapping.to_target[mapping.to_draft[ids]] == ids].astype(np.int32)
            self._runner = runner.with_head(mapping.to_draft[self._target_ids].tolist())

    def guesses(self, asks: Sequence[tuple[DraftState, Ask]]) -> list[list[Guess]]:
        tails = [(draft, draft.draft_tokens.tail(ask.path)) for draft, ask in asks]
        run_draft(self._runner, tails)
        return [
            top_guesses(draft.logits.get(tail), ask, self._target_ids)
            for (draft, tail), (_, ask) in zip(tails, asks, strict=True)
        ]


class ThroughText:
    """The draft writes in its own tokens, and its text is encoded for the target.

    A draft token may be shorter than the target's, so the draft writes on until the first target
    token is complete. It may also be longer: then the rest is promised to the path, and is the next
    guess there without another pass.
    """

    def __init__(self, runner: ModelRunner, mapping: VocabularyMap) -> None:
        self._runner, self._map = runner, mapping
        own = -1 - np.arange(len(mapping.to_target), dtype=np.int32)
        self._noise_ids = np.where(mapping.to_target >= 0, mapping.to_target, own)
        pieces = mapping.target.token_of
        self._extensible = {piece[:end] for piece in pieces for end in range(1, len(piece))}

    def guesses(self, asks: Sequence[tuple[DraftState, Ask]]) -> list[list[Guess]]:
        fresh = [(draft, ask) for draft, ask in asks if ask.path not in draft.promised]
        tails = [(draft, draft.draft_tokens.tail(ask.path)) for draft, ask in fresh]
        run_draft(self._runner, tails)
        firsts = [
            ranked(draft.logits.get(tail), ask, self._noise_ids)
            for (draft, tail), (_, ask) in zip(tails, fresh, strict=True)
        ]
        written = self._write_on(fresh, tails, [[guess.token for guess in f[:1]] for f in firsts])
        found = {
            ask: self._in_target_tokens(draft, ask, options, line)
            for (draft, ask), options, line in zip(fresh, firsts, written, strict=True)
        }
        return [
            found[ask] if ask in found else [self._promise(r, ask, r.promised[ask.path], _PROMISED)]
            for r, ask in asks
        ]

    def _write_on(
        self,
        asks: list[tuple[DraftState, Ask]],
        tails: list[tuple[DraftState, Tail]],
        lines: list[list[int]],
    ) -> list[list[int]]:
        """Lengthen each line of draft tokens for as long as a target token could go on from it."""
        for ahead in range(1, _LOOK_AHEAD + 1):
            going = [
                i
                for i, line in enumerate(lines)
                if len(line) == ahead and self._bytes(line) in self._extensible
            ]
            longer = {i: (*tails[i][1], *lines[i]) for i in going}
            run_draft(self._runner, [(tails[i][0], longer[i]) for i in going])
            for i in going:
                draft, ask = asks[i]
                best = ranked(draft.logits.get(longer[i]), ask, self._noise_ids, ahead)[:1]
                lines[i] += [guess.token for guess in best if self._map.draft.piece(guess.token)]
        return lines

    def _in_target_tokens(
        self, draft: DraftState, ask: Ask, options: list[Guess], line: list[int]
    ) -> list[Guess]:
        guesses: dict[int, float] = {}
        for rank, (token, confidence, _) in enumerate(options):
            if piece := self._map.draft.piece(token):
                tokens = self._encode(ask, piece if rank else self._bytes(line), len(piece))
            else:  # a special token counts only if the target has one with its role
                tokens = tuple(t for t in [int(self._map.to_target[token])] if t >= 0)
            if tokens:
                if tokens[0] not in guesses:
                    self._promise(draft, ask, tokens, confidence)
                guesses[tokens[0]] = min(1.0, guesses.get(tokens[0], 0) + confidence)
        return [Guess(*guess) for guess in guesses.items()]

    def _encode(self, ask: Ask, data: bytes, chosen: int) -> tuple[int, ...]:
        """Return the first target token of `data`, and any more within its `chosen` first bytes."""
        target, last = self._map.target, (ask.path or ask.text.tokens)[-1]
        tokens = target.encode(target.piece(last) + data)
        tokens = tokens[1:] if tokens[:1] == [last] else target.encode(data)
        count = 1
        while (
            count < len(tokens) and sum(len(target.piece(t)) for t in tokens[: count + 1]) <= chosen
        ):
            count += 1
        return tuple(tokens[:count])

    def _promise(self, draft: DraftState, ask: Ask, tokens: Tail, confidence: float) -> Guess:
        if len(tokens) > 1:
            draft.promised[(*ask.path, tokens[0])] = tokens[1:]
        return Guess(tokens[0], confidence)

    def _bytes(self, draft_tokens: list[int]) -> bytes:
        return b"".join(map(self._map.draft.piece, draft_tokens))
