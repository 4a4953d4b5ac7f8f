"""Llama, with SmolLM2 and Llama 3. Most other families are this with a few methods replaced."""

import math
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, ClassVar

from outrider import _core
from outrider.architectures.listing import Listing
from outrider.architectures.protocol import (
    AttentionShape,
    Ports,
    Rule,
    Weight,
    Weights,
)
from outrider.architectures.rope import rope_of, rope_settings
from outrider.errors import NotNative
from outrider.models.config import Config
from outrider.models.gguf.settings import GgufFamily

SLIDING, FULL = "sliding_attention", "full_attention"


def defaults(**values: Any) -> Mapping[str, Any]:
    """What `transformers` takes a family's config to say where a key is absent."""
    return MappingProxyType(values)


def _relative_in_gguf(config: Config) -> dict[str, Any]:
    """GGUF stores Mistral and Mixtral as Llama, with a key or two more."""
    if config.get("num_local_experts"):
        return {"model_type": "mixtral"}
    return {"model_type": "mistral"} if config.get("sliding_window") else {}


class Llama:
    GGUF: ClassVar = GgufFamily("llama", interleaves_rope=True, implied=_relative_in_gguf)
    DEFAULTS = defaults()
    ACTIVATION: tuple[str, ...] = ("hidden_act", "silu", "swish")  # its key, and its names

    def __init__(self, config: Config, max_context: int | None = None) -> None:
        config = self.config = Config(config.path, {**self.DEFAULTS, **config.values})
        self.vocab_size = config.count("vocab_size")
        self.max_context = config.count("max_position_embeddings", 2048)
        self.context = min(self.max_context, max_context or self.max_context)
        self.hidden_size = config.count("hidden_size")
        self.inner = config.count("intermediate_size", most=1 << 23)
        self.epsilon = config.number("rms_norm_eps", 1e-6, 0, 1)
        self.embedding = "embedding"
        self.head = "embedding" if config.get("tie_word_embeddings") else "head"
        layers = config.count("num_hidden_layers", most=1024)
        heads = config.count("num_attention_heads", most=1024)
        kv_heads = config.count("num_key_value_heads", heads)
        size = config.count("head_dim", self.hidden_size // heads, most=1024)
        self.attention = AttentionShape(layers, heads, kv_heads, size)
        key, *names = self.ACTIVATION
        if (activation := config.get(key, names[0])) not in names:
            raise NotNative(f"{config.path} has {key} {activation!r}; only {names[0]} is run.")
        if self.hidden_size % 8 or self.inner % 8 or size % 8 or heads % kv_heads:
            raise NotNative(
                f"In {config.path}, hidden_size, intermediate_size and head_dim must be multiples "
                "of 8, and num_attention_heads a multiple of num_key_value_heads."
            )
        self.rules = [self.rule(layer) for layer in range(layers)]

    def rule(self, layer: int) -> Rule:
        size = self.attention.head_size
        rope = rope_of(self.rope(layer), size, self.context)
        return Rule(*rope, 1 / math.sqrt(size), self.window(layer))

    def rope(self, layer: int) -> Config:
        return rope_settings(self.config)

    def window(self, layer: int) -> int:
        return 0

    def window_if(self, layer: int, slides: bool) -> int:
        """Return the config's window if the layer slides. A list of layer_types has the say."""
        if kinds := self.config.get("layer_types"):
            if not isinstance(kinds, list) or kinds[layer : layer + 1] not in ([SLIDING], [FULL]):
                raise NotNative(f"{self.config.path} has layer_types that are not run natively.")
            slides = kinds[layer] == SLIDING
        has_window = slides and self.config.get("sliding_window")
        return self.config.count("sliding_window") if has_window else 0

    def further_gguf_keys(self) -> dict[str, Any]:
        """Return what `convert` must write for this family alone."""
        return {}

    def biased(self) -> list[str]:
        names = ["qkv", "out"] if self.config.get("attention_bias") else []
        return names + (["gate_up", "down"] if self.config.get("mlp_bias") else [])

    def layer_weights(self, layer: int) -> dict[str, Weight]:
        hidden, inner, shape = self.hidden_size, self.inner, self.attention
        queries, keys = shape.heads * shape.head_size, shape.kv_heads * shape.head_size
        qkv = {"self_attn.q_proj": queries, "self_attn.k_proj": keys, "self_attn.v_proj": keys}
        return {
            "attention_norm": Weight({"input_layernorm": hidden}),
            "qkv": Weight(qkv, hidden),
            "out": Weight({"self_attn.o_proj": hidden}, queries),
            "mlp_norm": Weight({"post_attention_layernorm": hidden}),
            "gate_up": Weight({"mlp.gate_proj": inner, "mlp.up_proj": inner}, hidden),
            "down": Weight({"mlp.down_proj": hidden}, inner),
        }

    def weights(self) -> dict[str, Weight]:
        hidden, tied = self.hidden_size, self.head == self.embedding
        table = {"model.embed_tokens.weight": self.vocab_size}
        weights = {"embedding": Weight(table, hidden, sensitive=tied)}
        for i in range(self.attention.layers):
            for name, weight in self.layer_weights(i).items():
                weights[f"{i}.{name}"] = weight.named(f"model.layers.{i}.{{}}.weight")
                if name in self.biased():
                    bias = Weight(weight.parts).named(f"model.layers.{i}.{{}}.bias")
                    weights[f"{i}.{name}.bias"] = bias
        weights["norm"] = Weight({"model.norm.weight": hidden})
        if not tied:
            weights["head"] = Weight({"lm_head.weight": self.vocab_size}, hidden, sensitive=True)
        return weights

    def build(self, program: _core.Program, weights: Weights) -> Ports:
        p = Listing(program, weights, self.attention, self.hidden_size, self.biased())
        self.embed(p)
        for layer, rule in enumerate(self.rules):
            program.stage()
            self.norm(p, f"{layer}.attention_norm", p.residual, p.normed)
            self.project(p, layer)
            program.attend(p.qkv, layer, _core.AttentionRule(*rule), p.attended)
            if layer == len(self.rules) - 1:  # a prompt's rows are needed only for their keys
                program.keep_output_rows([p.residual, p.attended])
            self.add_to_residual(p, p.attended, f"{layer}.out")
            self.norm(p, f"{layer}.mlp_norm", p.residual, p.normed)
            self.feed_forward(p, layer)
        program.stage()
        program.keep_output_rows([p.residual])
        self.norm(p, "norm", p.residual, p.normed)
        return Ports(p.residual, p.normed, self.logits(p))

    def embed(self, p: Listing) -> None:
        p.program.embed(p.weights.matrix("embedding"), p.residual)

    def norm(self, p: Listing, name: str, x: int, out: int) -> None:
        p.program.rms_norm(x, p.weights.vector(name), self.epsilon, out)

    def project(self, p: Listing, layer: int) -> None:
        p.linear(p.normed, f"{layer}.qkv", p.qkv)

    def add_to_residual(self, p: Listing, x: int, name: str) -> None:
        p.linear(x, name, p.residual)

    def feed_forward(self, p: Listing, layer: int) -> None:
        gate_up, gated = p.buffer("gate_up", 2 * self.inner), p.buffer("gated", self.inner)
        p.linear(p.normed, f"{layer}.gate_up", gate_up)
        (p.program.swiglu if "silu" in self.ACTIVATION else p.program.geglu)(gate_up, gated)
        self.add_to_residual(p, gated, f"{layer}.down")

    def logits(self, p: Listing) -> int:
        head = p.weights.head(self.head)
        p.program.multiply(p.normed, [head], logits := p.buffer("logits", head.outputs))
        return logits
