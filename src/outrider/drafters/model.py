"""`model:ID`: a small model with the same vocabulary guesses for the large one."""

import math
import os
from collections import defaultdict
from collections.abc import Sequence

from outrider import _core
from outrider.backends.protocol import Backend, Feed, State
from outrider.decoding.drafter import Ask, Guess, Text
from outrider.decoding.sampler import FloatArray
from outrider.drafters.protocol import Drafter, Target
from outrider.errors import OutriderError
from outrider.models.model import Model, PathName

# Reading a long prompt costs the draft more time than its middle ever repays, and `lookup` covers
# what is copied from there. So past _MOST_UNREAD tokens it reads only the opening and the ending.
_MOST_UNREAD, _OPENING, _ENDING = 160, 48, 48
_HEADROOM = 64  # positions kept free for a tree
_WIDTH = 4  # guesses after one node
_SHARPNESS = 1.4  # the target's pick is the draft's favourite more often than the draft believes


class _Reading:
    """The draft model's state for one request, and the tree that it has scored on top."""

    def __init__(self, backend: Backend, text: Text, skipped: range) -> None:
        self.skipped = skipped  # places in the text that the draft does not read
        self.state: State = backend.open(self._view(text, 0))
        self.root = -1  # the place in the text of the tree's root
        self.chain = 0  # nodes that lead up to the root
        self.nodes: dict[tuple[int, ...], int] = {}  # by their path after the root

    def follow(self, text: Text) -> list[int]:
        """If the text has moved on, keep the nodes that came true. Return what is still unread."""
        if self.nodes and self.root == len(text.tokens) - 1:
            return []
        if self.nodes:
            path, later = list(range(self.chain)), tuple(text.tokens[self.root + 1 :])
            for length in range(len(later)):  # not the last token: it is the new root
                if later[:length] not in self.nodes:
                    break
                path.append(self.nodes[later[:length]])
            self.state.commit(path)
            self.nodes, self.chain = {}, 0
        return self._view(text, len(self.state.tokens))

    def _view(self, text: Text, start: int) -> list[int]:
        """Return the draft's tokens from its position `start` on, up to but without the root."""
        gap = self.skipped
        return text.tokens[start : gap.start] + text.tokens[max(gap.stop, start + len(gap)) : -1]

    def feed(self, text: Text, paths: list[tuple[int, ...]]) -> Feed | None:
        tokens = self.follow(text)
        if not self.state.reserve(len(tokens) + len(paths)):
            return None
        parents = list(range(-1, len(tokens) - 1))
        if not self.nodes:
            self.root, self.chain = len(text.tokens) - 1, len(tokens)
        for path in paths:
            tokens.append(path[-1] if path else text.tokens[-1])
            parents.append(self.nodes[path[:-1]] if path else self.chain - 1)
            self.nodes[path] = self.chain + len(self.nodes)
        return Feed(self.state, tokens, parents, len(paths))

    def can_score(self, paths: list[tuple[int, ...]]) -> bool:
        """Tell whether each path's parent is known, as it is unless memory ran short."""
        known = {*self.nodes, *paths}
        return all(path[:-1] in known for path in paths) and not self.nodes.keys() & paths


class DraftModel(Drafter):
    """Guesses with a smaller model, which adds the request's own noise when it is sampled."""

    def __init__(self, model: Model | PathName) -> None:
        self.model = model if isinstance(model, Model) else Model(model)
        weights = f"(weights={self.model.weights})" if self.model.weights else ""
        self.name = f"model:{os.fspath(self.model.source)}{weights}"
        self._readings: dict[Text, _Reading] = {}
        self._vocab_size = 0  # until it is loaded

    def load(self, target: Target) -> None:
        if self._vocab_size:
            raise OutriderError(f"This {self.name} serves another engine. Make a new one.")
        self._backend, tokenizer = target.load_model(self.model)
        if not tokenizer.has_vocabulary_of(target.tokenizer):
            raise OutriderError(
                f"{self.model.source} has another vocabulary than {target.name}, so it cannot "
                "draft for it. Choose a draft model of the same family."
            )
        self._vocab_size = min(tokenizer.size, target.vocab_size)  # padding is never proposed
        self._window = max(
            1, self._backend.max_context - min(_HEADROOM, self._backend.max_context // 4)
        )

    def backlog(self, text: Text) -> int:
        reading = self._readings.get(text)
        unread = len(reading.follow(text)) if reading else len(text.tokens) - 1
        return unread if unread <= _MOST_UNREAD else _OPENING + _ENDING

    def catch_up(self, text: Text) -> None:
        reading = self._reading(text)
        if (unread := reading.follow(text)) and reading.state.reserve(len(unread)):
            self._score([Feed.chain(reading.state, unread)])
            reading.state.commit(range(len(unread)))
            reading.state.share()

    def guess_many(self, asks: Sequence[Ask]) -> list[list[Guess]]:
        paths: defaultdict[Text, list[tuple[int, ...]]] = defaultdict(list)
        for text, path in asks:
            paths[text].append(path)
        feeds = {}
        for text in paths:
            reading = self._reading(text)
            if reading.can_score(paths[text]) and (feed := reading.feed(text, paths[text])):
                feeds[text] = feed
        answers = {
            Ask(text, path): self._guesses(row, text, len(text.tokens) + len(path))
            for text, logits in zip(feeds, self._score(list(feeds.values())), strict=True)
            for path, row in zip(paths[text], logits, strict=True)
        }
        return [answers.get(ask, []) for ask in asks]

    def release(self, text: Text) -> None:
        if reading := self._readings.pop(text, None):
            reading.follow(text)
            reading.state.close()

    def _reading(self, text: Text) -> _Reading:
        """Return a reading that fits the draft's context and is not too far behind."""
        if text not in self._readings:
            self._readings[text] = _Reading(self._backend, text, range(0))
        reading = self._readings[text]
        outgrown = len(text.tokens) - len(reading.skipped) > self._window
        if outgrown or len(reading.follow(text)) > _MOST_UNREAD:
            self.release(text)
            opening, ending = (min(part, self._window // 3) for part in (_OPENING, _ENDING))
            skipped = range(opening, len(text.tokens) - 1 - ending)
            reading = self._readings[text] = _Reading(self._backend, text, skipped)
        return reading

    def _score(self, feeds: list[Feed]) -> list[FloatArray]:
        # The target may pick one of its padding rows, which the draft has no row for.
        last = self._backend.vocab_size - 1
        feeds = [feed._replace(tokens=[min(t, last) for t in feed.tokens]) for feed in feeds]
        return self._backend.score(feeds) if feeds else []

    def _guesses(self, logits: FloatArray, text: Text, position: int) -> list[Guess]:
        best = _core.rank(logits[: self._vocab_size], 8, text.temperature, text.seed, position)
        weights = [math.exp((score - best[0][1]) * _SHARPNESS) for _, score in best]
        total = sum(weights)
        shares = [Guess(token, w / total) for (token, _), w in zip(best, weights, strict=True)]
        return [guess for guess in shares[:_WIDTH] if guess.confidence > 0.02]
