"""EAGLE-3: a Llama or Qwen 3 layer whose attention reads a token and a state side by side."""

from dataclasses import replace

from outrider import _core
from outrider.architectures.drafters.protocol import (
    DraftPorts,
    HasTensor,
    MadeFor,
    StepPorts,
    flattened,
    own_embedding_and_head,
)
from outrider.architectures.listing import Listing
from outrider.architectures.llama import Llama
from outrider.architectures.protocol import Weights
from outrider.architectures.qwen3 import head_norms
from outrider.architectures.weight import Weight
from outrider.errors import OutriderError
from outrider.files.config import Config

FUSE, STEP = 0, 1  # the stages of its program
_LAYER_IDS = "eagle_aux_hidden_state_layer_ids"


def default_layers(count: int) -> list[int]:
    """Return the low, middle and high layers whose inputs EAGLE-3 reads."""
    return [min(2, count - 1), count // 2, max(0, count - 3)]


class Eagle3(Llama):
    PARTIAL_ROPE = True

    def __init__(self, config: Config, target_layers: int) -> None:
        config = flattened(config)
        kind = config.get("speculators_model_type", "eagle3")
        if kind != "eagle3" or config.get("mask_token_id") or config.get("backbone_hidden_size"):
            raise OutriderError(f"{config.path} is not for EAGLE-3, which is all that eagle reads.")
        super().__init__(config)
        self.made_for = MadeFor.of(config, "target_hidden_size", "vocab_size")
        self.target_hidden_size = config.count("target_hidden_size")
        self.draft_vocab_size = config.count("draft_vocab_size", self.vocab_size)
        self.target_layers = _target_layers(config, target_layers)

    def window(self, layer: int) -> int:
        return self.window_if(layer, bool(self.config.get("use_sliding_window")))

    def layer_weights(self, layer: int) -> dict[str, Weight]:
        weights, hidden = super().layer_weights(layer), self.hidden_size
        if layer == 0:
            weights["attention_norm"] = Weight({"input_layernorm": hidden, "hidden_norm": hidden})
            weights["qkv"] = replace(weights["qkv"], inputs=2 * hidden)
        return weights | (head_norms(self.attention) if self.normalises_heads else {})

    def find_weights(self, has: HasTensor) -> dict[str, Weight]:
        first = "layers.0." if has("layers.0.self_attn.q_proj.weight") else "midlayer."
        # model_type often names the target's family and not the layer's, so the tensors decide.
        self.normalises_heads = has(f"{first}self_attn.q_norm.weight")
        hidden, each, count = self.hidden_size, self.target_hidden_size, len(self.target_layers)
        weights = {"fc": Weight({"fc": hidden}, count * each), "norm": Weight({"norm": hidden})}
        if self.config.get("norm_before_fc"):
            weights["input_norm"] = Weight({"input_norm": count * each})
        if self.config.get("fc_norm"):
            weights["fc_norm"] = Weight({f"fc_norm.{n}": each for n in range(count)})
        weights |= own_embedding_and_head(self, has)
        weights = {name: weight.under("") for name, weight in weights.items()}
        for layer in range(self.attention.layers):
            prefix = f"layers.{layer}." if layer else first
            weights |= self.layer_weights_under(prefix, layer)
        return weights

    def list_operations(self, program: _core.Program, weights: Weights) -> DraftPorts:
        hidden, each = self.hidden_size, self.target_hidden_size
        p = self.listing(program, weights)
        states = p.buffer("target_states", len(self.target_layers) * each)
        if self.config.get("norm_before_fc"):
            self.norm(p, "input_norm", states, states)
        if self.config.get("fc_norm"):
            program.rms_norm_heads(states, each, self.gains(p, "fc_norm"), self.epsilon)
        fused = p.linear(states, "fc")

        program.stage()
        self._first(p, joined := p.buffer("joined", 2 * hidden))
        for layer in range(1, self.attention.layers):
            self.layer(p, layer)
        self.norm(p, "norm", p.residual, p.normed)
        fed_back = p.normed if self.config.get("norm_output") else p.residual
        return DraftPorts(StepPorts(joined, fed_back, p.normed), fusing=(states, fused))

    def _first(self, p: Listing, joined: int) -> None:
        """The residual begins as the state. The token comes in only through attention."""
        state = range(self.hidden_size, 2 * self.hidden_size)
        if not self.config.get("norm_before_residual"):
            p.program.gather_columns(joined, state, p.residual)
        gains = self.gains(p, "0.attention_norm")
        p.program.rms_norm_heads(joined, self.hidden_size, gains, self.epsilon)
        if self.config.get("norm_before_residual"):
            p.program.gather_columns(joined, state, p.residual)
        self.after_mixing(p, 0, self.attend(p, 0, self.project(p, 0, joined)))


def _target_layers(config: Config, count: int) -> list[int]:
    """Return the layers whose inputs are read.

    At the top of a config, `speculators` lists just those. Under `eagle_config`, SpecForge lists
    the layers whose outputs are read, which are one lower. But a list there means inputs if our
    own trainer wrote it, or if it is exactly the usual three.
    """
    usual, nested = default_layers(count), config.section("eagle_config").token_ids(_LAYER_IDS)
    if not (config.get("outrider") or nested == usual):
        nested = [layer + 1 for layer in nested]
    return config.token_ids(_LAYER_IDS) or nested or usual
