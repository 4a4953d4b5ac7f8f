"""EAGLE-3's config and arithmetic: a Llama layer whose attention reads a token and a state."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from outrider import _core
from outrider.architectures.llama import Llama
from outrider.errors import OutriderError
from outrider.models.config import Config
from outrider.models.head_files import HeadFiles
from outrider.runners.cpu.state import PagedState, Slot
from outrider.runners.runtime import Runtime
from outrider.sampling.logits import FloatArray

_LAYER_IDS = "eagle_aux_hidden_state_layer_ids"
_NOT_RUN = ("norm_before_fc", "fc_norm", "norm_output", "attention_bias", "mlp_bias")


class EagleConfig:
    def __init__(self, config: Config) -> None:
        nested = config.section("transformer_layer_config")
        layer = nested if nested.values else config
        if (kind := config.get("speculators_model_type", "eagle3")) != "eagle3":
            raise OutriderError(f"{config.path} is for {kind!r}, but eagle reads only EAGLE-3.")
        for switch in _NOT_RUN:
            if config.get(switch) or layer.get(switch):
                raise OutriderError(f"{config.path} sets {switch}, which is not supported.")
        shape = Llama(layer)
        if shape.attention.layers != 1:
            raise OutriderError(f"{config.path} has num_hidden_layers above EAGLE-3's 1.")
        self.attention, self.vocab_size = shape.attention, shape.vocab_size
        self.hidden_size, self.inner = shape.hidden_size, shape.inner
        self.epsilon, self.rule = shape.epsilon, shape.rules[0]
        self.draft_vocab_size = config.count("draft_vocab_size", self.vocab_size)
        self.target_hidden_size = config.count("target_hidden_size", self.hidden_size)
        self.norm_before_residual = bool(config.get("norm_before_residual"))
        self.layers = config.token_ids(_LAYER_IDS) or config.section("eagle_config").token_ids(
            _LAYER_IDS
        )


class Rows(NamedTuple):
    state: PagedState
    slots: Sequence[Slot]
    hidden: FloatArray  # (slots, hidden): the state before each slot's token
    outputs: int


class EagleLayer:
    def __init__(
        self,
        config: EagleConfig,
        files: HeadFiles,
        fused_layers: int,
        matrix: Callable[..., _core.Matrix],
        runtime: Runtime,
    ) -> None:
        files.drop_prefixes("midlayer.", "layers.0.")
        self._config, self._runtime = config, runtime
        hidden, inner, shape = config.hidden_size, config.inner, config.attention
        queries, keys = shape.heads * shape.head_size, shape.kv_heads * shape.head_size

        def weight(name: str, *size: int) -> FloatArray:
            return files.floats(f"{name}.weight", *size)

        def norm(name: str) -> None:
            values = weight(name, hidden).tolist()
            program.rms_norm(self._residual, values, config.epsilon, normed)

        def linear(x: int, inputs: int, parts: dict[str, int], out: int) -> None:
            stacked = matrix(*(weight(name, rows, inputs) for name, rows in parts.items()))
            program.multiply(x, [stacked], out, accumulate=out == self._residual)

        self._fc = matrix(weight("fc", hidden, fused_layers * config.target_hidden_size))
        self._token_norm = weight("input_layernorm", hidden)
        self._state_norm = weight("hidden_norm", hidden)
        program = self._program = runtime.program([shape.page], shape.heads)
        self._joined, self._residual, self._logits = (
            program.buffer(width) for width in (2 * hidden, hidden, config.draft_vocab_size)
        )
        qkv, attended, normed, gate_up, gated = (
            program.buffer(n) for n in (queries + 2 * keys, queries, hidden, 2 * inner, inner)
        )
        projections = {f"self_attn.{p}_proj": queries if p == "q" else keys for p in "qkv"}
        linear(self._joined, 2 * hidden, projections, qkv)
        program.attend(qkv, 0, _core.AttentionRule(*config.rule), attended)
        program.keep_output_rows([self._residual, attended])
        linear(attended, queries, {"self_attn.o_proj": hidden}, self._residual)
        norm("post_attention_layernorm")
        linear(normed, hidden, {"mlp.gate_proj": inner, "mlp.up_proj": inner}, gate_up)
        program.swiglu(gate_up, gated)
        linear(gated, inner, {"mlp.down_proj": hidden}, self._residual)
        norm("norm")
        linear(normed, hidden, {"lm_head": config.draft_vocab_size}, self._logits)

    def fuse(self, states: FloatArray) -> FloatArray:
        return self._runtime.multiply(states, self._fc)

    def run(
        self, work: Sequence[Rows], embedding: Callable[[int], FloatArray]
    ) -> list[tuple[FloatArray, FloatArray]]:
        """Return the new state and the logits of each output row."""
        if not work:
            return []
        hidden = np.concatenate([rows.hidden for rows in work])
        tokens = np.stack([embedding(slot.token) for rows in work for slot in rows.slots])
        normed = self._normalised(hidden) * self._state_norm
        joined = np.concatenate([self._normalised(tokens) * self._token_norm, normed], axis=1)
        residual = normed if self._config.norm_before_residual else hidden
        states, logits = self._program.run(
            [rows.state.segment(rows.slots, rows.outputs) for rows in work],
            [0],
            [(self._joined, joined), (self._residual, residual)],
            [(0, self._residual), (0, self._logits)],
        )
        return list(zip(states, logits, strict=True))

    def _normalised(self, x: FloatArray) -> FloatArray:
        scaled: FloatArray = x / np.sqrt((x * x).mean(axis=1, keepdims=True) + self._config.epsilon)
        return scaled
