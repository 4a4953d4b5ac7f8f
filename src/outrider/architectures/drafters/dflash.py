"""DFlash, DFlash 2 and DSpark: Qwen 3 layers that read a whole block of masks in one pass.

For the text before the block, each layer's keys and values are projected straight from the
target's states.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from outrider import _core
from outrider.architectures.drafters.protocol import (
    HasTensor,
    MadeFor,
    flattened,
    own_embedding_and_head,
)
from outrider.architectures.listing import Listing
from outrider.architectures.protocol import Rule, Weights
from outrider.architectures.qwen3 import Qwen3
from outrider.architectures.weight import Slice, Weight
from outrider.errors import OutriderError
from outrider.files.config import Config

CONTEXT, BLOCK = 0, 1  # the stages of its program
_CONVOLUTIONS = ("attention_conv", "mlp_conv")
_NOT_RUN = ("attention_sink_bias", "add_swa_attention_sink_bias", "attention_value_scale")


class BlockPorts(NamedTuple):
    target_states: int
    embedded: int
    normed: int


class DFlashNetwork(Qwen3):
    PARTIAL_ROPE = True

    def __init__(self, config: Config, target_vocab_size: int) -> None:
        config = flattened(config)
        # Muse Glimmer's config leaves the vocabulary to its target.
        config = Config(config.path, {"vocab_size": target_vocab_size} | config.values)
        kind = config.get("speculators_model_type", "dflash")
        if kind not in ("dflash", "dflash2", "dspark") or config.get("mask_token_id") is None:
            raise OutriderError(f"{config.path} is not for DFlash, DFlash 2 or DSpark.")
        super().__init__(config)
        self.only("markov_head_type", "vanilla")
        self.only("projector_type", "dspark")
        self.only("attention_mode", "gqa")
        for switch in _NOT_RUN:
            self.only(switch, False)
        self.made_for = MadeFor.of(config, "target_hidden_size", "vocab_size", "num_target_layers")
        self.target_hidden_size = config.count("target_hidden_size")
        self.draft_vocab_size = config.count("draft_vocab_size", self.vocab_size)
        # We want the layers whose inputs are read, which is what `speculators` lists. Other
        # configs list the layers whose outputs are read, so their numbers are one lower.
        self.target_layers = config.token_ids("aux_hidden_state_layer_ids") or [
            layer + 1 for layer in config.token_ids("target_layer_ids") or self._usual_layer_ids()
        ]
        self.block_size = int(config.number("block_size", 0, 2, 256))
        self.mask_token = int(config.number("mask_token_id", 0, 0, self.vocab_size - 1))
        self.markov_rank = int(config.number("markov_rank", 0, 0, 1 << 14))
        self.selector_rank = int(config.number("selector_rank", 0, 0, 1 << 14))
        self.selector_top_k = config.count("selector_top_k", 16)
        self.embedding_scale = config.number("input_embedding_scale", 1, 0, 1e6)
        self.logit_scale = config.number("output_multiplier", 1, 0, 1e6)
        self.logit_cap = config.number("final_logit_softcapping", 0, 0, 1e9)
        self._taps = int(config.number("conv_kernel_size", 0, 0, 16))
        self._group = config.count("conv_group_size", 16)
        if self._taps and self.hidden_size % self._group:
            raise OutriderError(f"In {config.path}, conv_group_size must divide hidden_size.")
        # In DSpark a row guesses the token after its own. In DFlash it guesses its own.
        is_dspark = kind == "dspark" or "dspark" in str(config.get("architectures")).lower()
        self.first_row = int(not config.get("sample_from_anchor", is_dspark or self.markov_rank))

    def _usual_layer_ids(self) -> list[int]:
        count, own = self.config.count("num_target_layers"), self.attention.layers
        spread = [round(1 + n * (count - 4) / max(1, own - 1)) for n in range(own)]
        return spread if own > 1 else [count // 2]

    def only(self, key: str, *known: object) -> None:
        if key != "is_causal":  # which `rule` reads
            super().only(key, *known)

    def window(self, layer: int) -> int:
        if self.config.get("use_swa"):
            return self.config.count("swa_window_size", self.config.get("sliding_window"))
        window = self.window_if(layer, self._is_muse_glimmer)
        return window and window + self._is_muse_glimmer  # its config omits the row itself

    def rule(self, layer: int, context: int) -> Rule:
        rule, config = super().rule(layer, context), self.config
        switched_off = config.get("sliding_window_non_causal") or config.get("use_swa")
        never = self._is_muse_glimmer or switched_off
        causal = config.get("is_causal", config.get("causal", rule.window and not never))
        return rule._replace(causal=bool(causal))

    @property
    def _is_muse_glimmer(self) -> bool:
        return bool(self.config.get("model_type") == "muse_glimmer_assistant")

    def biased(self) -> list[str]:
        return [*names, "kv"] if (names := super().biased()) else []

    def layer_weights(self, layer: int) -> dict[str, Weight]:
        weights, hidden = super().layer_weights(layer), self.hidden_size
        _, *keys_and_values = weights["qkv"].parts.items()
        weights["kv"] = Weight(dict(keys_and_values), hidden)
        for name in _CONVOLUTIONS if self._taps else ():
            kernel, shape = f"{name}.base_kernel", (2, self._taps, hidden)
            sides = {str(side): Slice(kernel, shape, range(self._taps), side) for side in range(2)}
            weights[f"{name}.base"] = Weight(
                dict.fromkeys(sides, self._taps), hidden, floats=True, slices=sides
            )
            deltas = 2 * self._taps * hidden // self._group
            weights[name] = Weight({f"{name}.kernel_projection": deltas}, hidden, sensitive=True)
        return weights

    def find_weights(self, has: HasTensor) -> dict[str, Weight]:
        hidden, states = self.hidden_size, len(self.target_layers) * self.target_hidden_size
        fc, norm = "fc", "hidden_norm"
        if self._is_muse_glimmer:
            fc, norm = "encoder.fc", "encoder.output_norm_enc"
        weights = {
            "fc": Weight({fc: hidden}, states),
            "hidden_norm": Weight({norm: hidden}),
            "norm": Weight({"norm": hidden}),
        }
        weights |= own_embedding_and_head(self, has)
        weights = {name: w.under("") for name, w in (weights | self._after_head(has)).items()}
        for layer in range(self.attention.layers):
            weights |= self.layer_weights_under(f"layers.{layer}.", layer)
        neox = self.config.get("rope_is_neox_style", self.config.get("is_neox_style", True))
        return weights if neox else {name: self._with_neox_pairs(w) for name, w in weights.items()}

    def _after_head(self, has: HasTensor) -> dict[str, Weight]:
        """Return the weights that score a token by the one before it."""
        weights = {}
        if rank := self.markov_rank:
            weights["markov_w1"] = Weight({"markov_head.markov_w1": self.vocab_size}, rank)
            weights["markov_w2"] = Weight({"markov_head.markov_w2": self.draft_vocab_size}, rank)
        if rank := self.selector_rank:
            for side in ("predecessor", "successor"):
                name = f"candidate_selector.{side}_codebook"
                suffix = "" if has(name) else ".weight"
                weights[side] = Weight({name: self.vocab_size}, rank, suffix=suffix)
            weights["selector"] = Weight(
                {"candidate_selector.hidden_projection": rank}, self.hidden_size
            )
        return {name: replace(weight, sensitive=True) for name, weight in weights.items()}

    def _with_neox_pairs(self, weight: Weight) -> Weight:
        """Reorder queries and keys for our RoPE, which pairs dimensions i and i + half."""
        size, turning = self.attention.head_size, 2 * len(self.rules[0].frequencies)
        order = [*range(0, turning, 2), *range(1, turning, 2), *range(turning, size)]
        parts, slices = {}, dict(weight.slices)
        for name, rows in weight.parts.items():
            if ".self_attn.q_" in name or ".self_attn.k_" in name:
                reordered = [head + n for head in range(0, rows, size) for n in order]
                slices[f"{name}, reordered"] = Slice(name, weight.shape(name), reordered)
                name += ", reordered"
            parts[name] = rows
        return replace(weight, parts=parts, slices=slices)

    def list_operations(self, program: _core.Program, weights: Weights) -> BlockPorts:
        p = self.listing(program, weights)
        states = p.buffer("target_states", len(self.target_layers) * self.target_hidden_size)
        self.norm(p, "hidden_norm", p.linear(states, "fc"), p.normed)
        for layer, (table, place) in enumerate(self.caches.places):
            kv, gains = p.linear(p.normed, f"{layer}.kv"), self.gains(p, f"{layer}.k_norm")
            program.rms_norm_heads(kv, len(gains), gains * self.attention.kv_heads, self.epsilon)
            program.store_keys(kv, place, _core.AttentionRule(*self.rules[layer]), table)

        program.stage()
        for layer in range(self.attention.layers):
            (self._convolving_layer if self._taps else self.layer)(p, layer)
        self.norm(p, "norm", p.residual, p.normed)
        return BlockPorts(states, p.residual, p.normed)

    def _convolving_layer(self, p: Listing, layer: int) -> None:
        """DFlash 2 convolves what goes into each half of a layer, and what comes out."""
        halves: list[tuple[str, Callable[[], int]]] = [
            ("attention_norm", lambda: p.linear(self.mix_tokens(p, layer), f"{layer}.out")),
            ("mlp_norm", lambda: p.linear(self.gated(p, f"{layer}.gate_up"), f"{layer}.down")),
        ]
        spare = p.buffer("unconvolved", self.hidden_size)
        for name, (norm, half) in zip(_CONVOLUTIONS, halves, strict=True):
            self.norm(p, f"{layer}.{norm}", p.residual, spare)
            deltas = p.linear(spare, f"{layer}.{name}")
            self._convolve(p, f"{layer}.{name}", 0, deltas, spare, p.normed)
            self._convolve(p, f"{layer}.{name}", 1, deltas, half(), spare)
            p.program.add(spare, p.residual)

    def _convolve(self, p: Listing, name: str, side: int, deltas: int, x: int, out: int) -> None:
        size = self._taps * self.hidden_size
        base, width = p.weights.vector(f"{name}.base"), size // self._group
        own = p.columns(deltas, range(side * width, (side + 1) * width), "deltas")
        p.program.convolve_rows(x, own, base[side * size : (side + 1) * size], out)
