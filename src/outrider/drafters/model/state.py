"""What a draft model has read of one request, and the tree of guesses that it has run on top."""

from collections.abc import Iterable

from outrider.cache.ends import ANYWHERE, Ends
from outrider.drafters.model.retokenising import DraftTokens
from outrider.runners.protocol import ModelRunner, ModelState, Passes
from outrider.sampling.logits import FloatArray, Row
from outrider.speculation.drafter import Text
from outrider.speculation.runner import Feed

# Reading a long prompt costs the draft more time than its middle ever repays, and `lookup` covers
# what is copied from there. So past _MOST_UNREAD tokens it reads only the opening and the ending.
_MOST_UNREAD, _OPENING, _ENDING = 160, 48, 48
_HEADROOM = 64  # positions kept free for a tree

Tail = tuple[int, ...]  # draft tokens that stand in place of the last one that it has


class DraftState:
    def __init__(self, runner: ModelRunner, text: Text, draft_tokens: DraftTokens) -> None:
        self.draft_tokens = draft_tokens
        self.logits: dict[Tail, FloatArray | Row] = {}  # of the nodes run in this step
        self.promised: dict[tuple[int, ...], tuple[int, ...]] = {}  # see ThroughText
        self._runner, self._text = runner, text
        self._window = runner.max_context - min(_HEADROOM, runner.max_context // 4)
        self._followed = text.prompt_length
        self._state: ModelState | None = None  # opened when it is first needed
        self._skipped = range(0)  # places in its tokens that the draft does not read
        self._chain = 0  # nodes that lead up to the tree
        self._nodes: dict[Tail, int] = {}

    def backlog(self) -> int:
        self.follow()
        unread = len(self._unread())
        return unread if unread <= _MOST_UNREAD else _OPENING + _ENDING

    def follow(self) -> None:
        """If the text has moved on, keep the nodes that came true, and undo what was misread."""
        if not (new := self._text.tokens[self._followed :]):
            return
        self._followed += len(new)
        base = max(0, len(self.draft_tokens.tokens) - 1)
        kept = self.draft_tokens.extend(new)
        if self._state:
            path, later = list(range(self._chain)), tuple(self.draft_tokens.tokens[base:-1])
            for length in range(1, len(later) + 1):
                if kept < base or later[:length] not in self._nodes:
                    break
                path.append(self._nodes[later[:length]])
            self._state.commit(path)
            last = len(self.draft_tokens.tokens) - 1
            valid = min(kept, last) if kept < base else last
            self._state.truncate(max(0, valid - len(self._skipped)))
        self._chain, self._nodes, self.logits, self.promised = 0, {}, {}, {}

    def catch_up(self) -> None:
        self.follow()
        state = self._ready()
        if (unread := self._unread()) and state.reserve(len(unread), prompt_rows=len(unread)):
            self._runner.forward([Feed.chain(state, unread)])
            state.commit(range(len(unread)))
            state.share()

    def feed(self, tails: Iterable[Tail]) -> tuple[Feed, list[Tail]] | None:
        """Return the rows that these tails still need, and the tail that each output ends."""
        lines = (tail[:length] for tail in tails for length in range(1, len(tail) + 1))
        missing = [line for line in dict.fromkeys(lines) if line not in self._nodes]
        if not missing:
            return None
        state = self._ready()
        tokens = self._unread()
        if not state.reserve(len(tokens) + len(missing), prompt_rows=len(tokens)):
            return None
        parents = list(range(-1, len(tokens) - 1))
        self._chain += len(tokens)
        for line in missing:
            tokens.append(line[-1])
            parents.append(self._nodes.get(line[:-1], self._chain - 1))
            self._nodes[line] = self._chain + len(self._nodes)
        return Feed(state, tokens, parents, len(missing)), missing

    def close(self) -> None:
        followed = False
        try:
            if self._state:
                self.follow()  # which raises if the last pass has failed
                followed = True
        finally:
            state, self._state, self._chain, self._nodes = self._state, None, 0, {}
            if state:
                state.close(share=followed)

    def _ready(self) -> ModelState:
        """Return a state that fits the draft's context and is not too far behind."""
        if self._state is None:
            self._state = self._opened()
        length = len(self.draft_tokens.tokens)
        longest = min(self._window, self._state.longest)
        if length - len(self._skipped) > longest or len(self._unread()) > _MOST_UNREAD:
            self.close()
            opening, ending = (min(part, self._window // 3) for part in (_OPENING, _ENDING))
            self._skipped = range(opening, length - 1 - ending)
            self._state = self._opened()
        return self._state

    def _opened(self) -> ModelState:
        tokens = self._unread()
        ends = Ends(len(tokens)) if self._text.shared_salt else ANYWHERE
        return self._runner.open(tokens, self._text.shared_salt or self._text.salt, ends=ends)

    def _unread(self) -> list[int]:
        start = len(self._state.tokens) + self._chain if self._state else 0
        tokens, gap = self.draft_tokens.tokens, self._skipped
        return tokens[start : gap.start] + tokens[max(gap.stop, start + len(gap)) : -1]


def run_draft(runner: Passes, wanted: Iterable[tuple[DraftState, Tail]]) -> None:
    """Fill in the logits of these tails with one pass, as far as memory allows."""
    tails: dict[DraftState, list[Tail]] = {}
    for draft, tail in wanted:
        tails.setdefault(draft, []).append(tail)
    rows = [(draft, *found) for draft in tails if (found := draft.feed(tails[draft]))]
    if rows:
        outputs = runner.forward([feed for _, feed, _ in rows])
        for (draft, _, lines), logits in zip(rows, outputs, strict=True):
            draft.logits.update(zip(lines, logits, strict=True))
