"""`medusa:PATH`: extra heads on the target's last hidden state (Cai et al., arXiv 2401.10774).

The state that chose the root also holds hints of what comes later. Head 0 guesses the root's
children from it, head 1 their children, and so on, whatever path leads there.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from outrider import _core
from outrider.architectures.drafters.protocol import MadeFor
from outrider.drafters.learned.heads import Heads
from outrider.drafters.top_k import top_guesses
from outrider.models.weights.head_files import HeadFiles
from outrider.sampling.logits import FloatArray
from outrider.speculation.drafter import Ask, Guess, Text


@dataclass(frozen=True)
class _Head:
    blocks: list[tuple[_core.Matrix, FloatArray | float]]  # weights and bias
    output: _core.Matrix


@dataclass
class _HeadLogits:
    length: int = 0  # of the text that they were computed for
    by_head: dict[int, FloatArray] = field(default_factory=dict)


class Medusa(Heads):
    """Reads the original checkpoint format, its shared-head version, and vLLM's."""

    name = "medusa"

    def _fetch(self) -> None:
        checkpoint = self._checkpoint()
        self._check_fits(MadeFor.of(checkpoint.config, "hidden_size", "vocab_size"))
        self._files = HeadFiles.of(checkpoint)

    def _build(self) -> None:
        files = self._files
        del self._files  # so that their memory is freed once they are quantised
        files.drop_prefixes("medusa_heads.", "medusa_head.")
        vllm = any(name.startswith("blocks.") for name in files.names)
        block = "blocks.{}.layers.{}" if vllm else "{}.{}.linear"
        hidden = files.shape(f"{block.format(0, 0)}.weight")[0]
        self._check_fits(MadeFor(hidden, None))
        self._ids: NDArray[np.int32] | None = None
        if "token_map" in files.names:
            self._ids = self._token_ids("token_map", files.integers("token_map"))

        # Configs can be wrong about these counts.
        heads = files.count(lambda i: f"{block.format(i, 0)}.weight")
        depth = files.count(lambda j: f"{block.format(0, j)}.weight")
        outputs = [f"lm_heads.{i}.weight" if vllm else f"{i}.{depth}.weight" for i in range(heads)]
        if vllm and files.config.get("original_lm_head"):
            outputs = ["lm_head.weight" if "lm_head.weight" in files.names else outputs[0]] * heads
        if not vllm and not files.names & set(outputs):
            self._ids, matrices = None, dict.fromkeys(outputs, self._runner.output_head())
        else:
            matrices = {name: self._output(files, name, hidden) for name in set(outputs)}

        biased = not vllm or files.config.get("medusa_fc_bias")
        self._heads = [_Head([], matrices[name]) for name in outputs]
        for i, j in itertools.product(range(heads), range(depth)):
            stem = block.format(i, j)
            weights = self._matrix(files.floats(f"{stem}.weight", hidden, hidden))
            bias = files.floats(f"{stem}.bias", hidden) if biased else 0.0
            self._heads[i].blocks.append((weights, bias))

    def _output(self, files: HeadFiles, name: str, hidden: int) -> _core.Matrix:
        values = files.floats(name, files.shape(name)[0], hidden)
        if self._ids is None or len(values) != len(self._ids):
            self._check_fits(MadeFor(None, len(values)))
            values = values if self._ids is None else values[self._ids]
        return self._matrix(values)

    def _matrix(self, values: FloatArray) -> _core.Matrix:
        format, (outputs, inputs) = _core.Format[self.weights], values.shape
        return _core.Matrix(format, outputs, inputs, _core.pack(format, values))

    def guess_many(self, asks: Sequence[Ask]) -> list[list[Guess]]:
        return [
            top_guesses(logits, ask, self._ids, f"head {len(ask.path)}")
            for ask, logits in zip(asks, self._logits(asks), strict=True)
        ]

    def _logits(self, asks: Sequence[Ask]) -> list[FloatArray | None]:
        due: dict[_core.Matrix, dict[Text, FloatArray]] = {}
        for text, path in asks:
            state = self._host.state_of(text).final_state
            unknown = len(path) < len(self._heads) and len(path) not in self._known(text)
            if unknown and state is not None:
                due.setdefault(self._heads[len(path)].output, {})[text] = state
        for output, states in due.items():
            # Heads that share an output matrix are run together, so that it is read once.
            numbers = [i for i, head in enumerate(self._heads) if head.output is output]
            x = np.stack(list(states.values()))  # (texts, hidden)
            inner = np.concatenate([self._blocks(self._heads[i], x) for i in numbers])
            rows = self._host.runtime.multiply(inner, output)
            for (i, text), row in zip(itertools.product(numbers, states), rows, strict=True):
                self._known(text)[i] = row
        return [self._known(text).get(len(path)) for text, path in asks]

    def open_sequence(self, text: Text) -> _HeadLogits:
        return _HeadLogits()

    def _known(self, text: Text) -> dict[int, FloatArray]:
        known: _HeadLogits = self.sequence_state(text)
        if known.length != len(text.tokens):
            known.length, known.by_head = len(text.tokens), {}
        return known.by_head

    def _blocks(self, head: _Head, x: FloatArray) -> FloatArray:
        for weights, bias in head.blocks:
            y = self._host.runtime.multiply(x, weights) + bias
            x = x + y * (1 + np.tanh(y / 2)) / 2  # SiLU, in a form that cannot overflow
        return x
