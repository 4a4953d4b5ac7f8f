"""Learned drafters that guess one token a step, from the token and the state before it.

For the root that state is the target's. For a guess there is none yet, so they feed on their own.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from outrider import _core
from outrider.architectures.drafters.protocol import StepPorts
from outrider.drafters.learned.draft_cache import Chunk, DraftCache
from outrider.drafters.learned.draft_head import DraftHead, Scores
from outrider.drafters.learned.heads import Embedding, Heads
from outrider.drafters.learned.on_device import OnDevice
from outrider.drafters.protocol import Drafter
from outrider.drafters.top_k import top_guesses
from outrider.runners.abilities import DraftNetwork, RunsDraftLayers
from outrider.runners.cpu.state import PagedState, Slot
from outrider.sampling.logits import FloatArray
from outrider.speculation.drafter import Ask, Guess, Review, Text


class Output(NamedTuple):
    fed_back: FloatArray  # the state for the next step
    normed: FloatArray  # what the head reads
    slot: Slot | None = None  # where a guess's keys are


@dataclass
class Draft:
    """What a drafter holds for one text."""

    state: PagedState | None  # its own keys and values, if it has any
    length: int = 0  # of the text that `outputs` follow
    outputs: dict[tuple[int, ...], Output] = field(default_factory=dict)  # by path

    def close(self) -> None:
        if self.state:
            self.state.close()


class Autoregressive(Heads):
    """A subclass's `_build` sets these attributes."""

    _program: _core.Program
    _ports: StepPorts
    _stage = 0  # of the program, that takes a step
    _embedding: Embedding
    _head = DraftHead()
    _cache: DraftCache | None = None
    # Guesses in its place on the target's GPU. If there is one, the attributes above go unused.
    _stand_in: Drafter | None = None

    def variants(self) -> list[Drafter]:
        return [self._stand_in or self]

    def guess_many(self, asks: Sequence[Ask]) -> list[list[Guess]]:
        outputs = self._outputs(asks)
        self._head.follow(list(dict.fromkeys(text for text, _ in asks)))
        scores = self._scores({ask: out.normed for ask, out in outputs.items()})
        return [
            top_guesses(scores[ask].logits, ask, scores[ask].ids) if ask in scores else []
            for ask in asks
        ]

    def open_sequence(self, text: Text) -> Draft:
        return Draft(self._cache.open(text) if self._cache else None)

    def backlog(self, text: Text) -> int:
        return self._cache.backlog(text, self.sequence_state(text).state) if self._cache else 0

    def catch_up(self, text: Text) -> None:
        self._follow([text], leave=1)

    def review(self, text: Text, review: Review) -> None:
        self._head.review(text, review)

    def forget(self) -> None:
        self._head.forget()
        if self._cache:
            self._cache.forget()

    def _moves_to_device(self, network: DraftNetwork) -> bool:
        """Let the target's runner run the network, if it offers to."""
        runner = self._runner
        if not isinstance(runner, RunsDraftLayers) or not (layers := runner.draft_layers(network)):
            return False
        self._stand_in = OnDevice(self.name, self._host, layers, self._ids)
        return True

    def _outputs(self, asks: Sequence[Ask]) -> dict[Ask, Output]:
        drafts: dict[Text, Draft] = {text: self.sequence_state(text) for text, _ in asks}
        if grown := [text for text, draft in drafts.items() if draft.length != len(text.tokens)]:
            for text in grown:
                drafts[text].length, drafts[text].outputs = len(text.tokens), {}
            self._start(grown)
        for depth in sorted({len(path) for _, path in asks} - {0}):
            due = {
                Ask(text, path): parent
                for text, path in asks
                if len(path) == depth
                and path not in drafts[text].outputs
                and (parent := drafts[text].outputs.get(path[:-1]))
            }
            for (text, path), output in self._deepen(due).items():
                drafts[text].outputs[path] = output
        return {ask: out for ask in asks if (out := drafts[ask.text].outputs.get(ask.path))}

    def _start(self, texts: Sequence[Text]) -> None:
        """Take the step from each text's root. Here that is the last row of its cache."""
        self._follow(texts, leave=0)

    def _follow(self, texts: Sequence[Text], leave: int) -> None:
        if self._cache:
            states = {text: self.sequence_state(text).state for text in texts}
            self._cache.follow(states, self._read, leave)

    def _read(self, chunks: list[Chunk]) -> None:
        outputs = self._step(
            [chunk.segment(int(chunk.is_last)) for chunk in chunks],
            [slot.token for chunk in chunks for slot in chunk.slots],
            self._states_for_step(chunks),
        )
        for chunk, output in zip((c for c in chunks if c.is_last), outputs, strict=True):
            self.sequence_state(chunk.text).outputs[()] = output

    def _states_for_step(self, chunks: list[Chunk]) -> FloatArray:
        return np.concatenate([chunk.inputs for chunk in chunks])

    def _deepen(self, parents: dict[Ask, Output]) -> dict[Ask, Output]:
        """Take a step from the last token of each path."""
        slots: dict[Ask, Slot] = {}
        by_text: dict[Text, list[Ask]] = {}
        for ask, parent in parents.items():
            state: PagedState = self.sequence_state(ask.text).state
            if state.reserve(1):
                slots[ask] = state.add(ask.path[-1], parent.slot.index if parent.slot else -1)
                by_text.setdefault(ask.text, []).append(ask)
        asks = [ask for own in by_text.values() for ask in own]
        segments = [
            self.sequence_state(text).state.segment([slots[ask] for ask in own], len(own))
            for text, own in by_text.items()
        ]
        outputs = self._step(
            segments, [ask.path[-1] for ask in asks], [parents[ask].fed_back for ask in asks]
        )
        return {ask: out._replace(slot=slots[ask]) for ask, out in zip(asks, outputs, strict=True)}

    def _step(
        self,
        segments: Sequence[_core.Segment],
        tokens: Sequence[int],
        states: FloatArray | Sequence[FloatArray],
    ) -> list[Output]:
        """Run the network, and return what it makes of the segments' output rows."""
        if not segments:
            return []
        joined = np.concatenate([list(map(self._embedding, tokens)), states], axis=1)
        stage, ports = self._stage, self._ports
        wanted = [(stage, ports.fed_back), (stage, ports.normed)]
        fed_back, normed = self._program.run(segments, [stage], [(ports.joined, joined)], wanted)
        return list(map(Output, fed_back, normed))

    def _scores(self, normed: dict[Ask, FloatArray]) -> dict[Ask, Scores]:
        scores: dict[Ask, Scores] = {}
        for salt in dict.fromkeys(text.salt for text, _ in normed):
            asks = [ask for ask in normed if ask.text.salt == salt]
            rows = self._head.scores(salt, np.stack([normed[ask] for ask in asks]))
            scores |= dict(zip(asks, rows, strict=True))
        return scores
