"""Llama, with SmolLM2 and Llama 3. Most other families are this with a few methods replaced."""

import math
from collections.abc import Collection, Mapping, Sequence
from types import MappingProxyType
from typing import Any, ClassVar

from outrider import _core
from outrider.architectures.caches import Caches, KeyValues, LayerCache
from outrider.architectures.gguf_family import GgufFamily
from outrider.architectures.listing import Listing
from outrider.architectures.protocol import AttentionShape, Ports, Rule, Weights
from outrider.architectures.rope import FULL, SLIDING, original_context, rope_of, rope_settings
from outrider.architectures.weight import Slice, Weight
from outrider.errors import Unsupported
from outrider.files.config import Config


def defaults(
    inherited: Mapping[str, Any] = MappingProxyType({}), /, **values: Any
) -> Mapping[str, Any]:
    """Hold the values that `transformers` assumes for keys that a family's config leaves out."""
    return MappingProxyType({**inherited, **values})


def check_setting(config: Config, key: str, *known: object) -> None:
    """Refuse a setting that we do not implement. The first known value is the default."""
    if (value := config.get(key, known[0])) not in known:
        raise Unsupported(f"{config.path} has {key} {value!r}; only {known[0]} is run.")


def _relative_in_gguf(config: Config, tensors: Collection[str]) -> dict[str, Any]:
    """GGUF stores Mistral and Mixtral as Llama, with a key or two more."""
    if config.get("num_local_experts"):
        return {"model_type": "mixtral"}
    return {"model_type": "mistral"} if config.get("sliding_window") else {}


class Llama:
    GGUF: ClassVar = GgufFamily("llama", interleaves_rope=True, implied=_relative_in_gguf)
    DEFAULTS = defaults()
    ACTIVATION: tuple[str, ...] = ("hidden_act", "silu", "swish")  # config key, then its values
    FINAL_NORM = "model.norm"
    NORM_OFFSET = 0  # what norms add to their weights
    PARTIAL_ROPE = False  # whether RoPE may leave out the last dimensions of each head
    post_norms = False  # whether a block's result is normalised before it joins the residual
    normalises_heads = False  # whether each head's query and key are normalised before RoPE
    sees_images_whole = False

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
        self.only(*self.ACTIVATION)
        self.only("is_causal", True)
        if self.hidden_size % 8 or self.inner % 8 or size % 8 or heads % kv_heads:
            raise Unsupported(
                f"In {config.path}, hidden_size, intermediate_size and head_dim must be multiples "
                "of 8, and num_attention_heads a multiple of num_key_value_heads."
            )
        self.rules = [self.rule(layer, self.context) for layer in range(layers)]
        self.caches = Caches([self.cache(layer) for layer in range(layers)], self.context)

    def for_short_texts(self) -> tuple[int, list[Rule]] | None:
        original = original_context(self.rope(0))
        if original is None or original >= self.context:
            return None
        return original, [self.rule(layer, original) for layer in range(self.attention.layers)]

    def only(self, key: str, *known: object) -> None:
        check_setting(self.config, key, *known)

    def shape(self, layer: int) -> AttentionShape:
        return self.attention

    def cache(self, layer: int) -> LayerCache:
        shape = self.shape(layer)
        return KeyValues(shape.kv_heads, shape.head_size, self.rules[layer].window)

    def rule(self, layer: int, context: int) -> Rule:
        """Return how a layer attends in texts of up to `context` tokens."""
        size = self.shape(layer).head_size
        rope = rope_of(self.rope(layer), size, context, self.PARTIAL_ROPE)
        return Rule(*rope, 1 / math.sqrt(size), self.window(layer))

    def rope(self, layer: int) -> Config:
        return rope_settings(self.config)

    def window(self, layer: int) -> int:
        return 0

    def layer_type(self, layer: int, usual: str, known: Sequence[str] = (SLIDING, FULL)) -> str:
        """Return the layer's entry in layer_types, or `usual` if the config has no such list."""
        if not (kinds := self.config.get("layer_types")):
            return usual
        if not isinstance(kinds, list) or layer >= len(kinds) or kinds[layer] not in known:
            raise Unsupported(f"{self.config.path} has layer_types that are not run natively.")
        return str(kinds[layer])

    def window_if(self, layer: int, slides: bool) -> int:
        """Return the config's window if the layer slides. layer_types, if given, overrules that."""
        slides = self.layer_type(layer, SLIDING if slides else FULL) == SLIDING
        has_window = slides and self.config.get("sliding_window")
        return self.config.count("sliding_window") if has_window else 0

    def further_gguf_keys(self) -> dict[str, Any]:
        """Return what `convert` must write for this family alone."""
        return {}

    def gguf_order(self, name: str) -> tuple[int, list[int]] | None:
        """Return an axis of a tensor that `convert` must reorder, and the new order."""
        return None

    def biased(self) -> list[str]:
        names = ["qkv", "out"] if self.config.get("attention_bias") else []
        return names + (["gate_up", "down"] if self.config.get("mlp_bias") else [])

    def layer_weights(self, layer: int) -> dict[str, Weight]:
        hidden, inner, shape = self.hidden_size, self.inner, self.shape(layer)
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

    def layer_weights_under(self, prefix: str, layer: int) -> dict[str, Weight]:
        """Return a layer's weights and biases, which the checkpoint has under `prefix`."""
        weights, biased = {}, self.biased()
        for name, weight in self.layer_weights(layer).items():
            weights[f"{layer}.{name}"] = weight.under(prefix)
            if name in biased:
                weights[f"{layer}.{name}.bias"] = Weight(weight.parts, suffix=".bias").under(prefix)
        return weights

    def weights(self) -> dict[str, Weight]:
        hidden, tied = self.hidden_size, self.head == self.embedding
        table = {"model.embed_tokens.weight": self.vocab_size}
        weights = {"embedding": Weight(table, hidden, sensitive=tied)}
        for layer in range(self.attention.layers):
            weights |= self.layer_weights_under(f"model.layers.{layer}.", layer)
        weights["norm"] = Weight({f"{self.FINAL_NORM}.weight": hidden})
        if not tied:
            head, slices = "lm_head.weight", {}
            if self.config.get("tied_unless_head_is_stored"):
                slices[head] = Slice(
                    "model.embed_tokens.weight", (self.vocab_size, hidden), range(self.vocab_size)
                )
            weights["head"] = Weight({head: self.vocab_size}, hidden, sensitive=True, slices=slices)
        return weights

    def listing(self, program: _core.Program, weights: Weights) -> Listing:
        return Listing(program, weights, self.hidden_size, self.biased(), self.rules, self.caches)

    def build(self, program: _core.Program, weights: Weights, rules: Sequence[Rule]) -> Ports:
        p = Listing(program, weights, self.hidden_size, self.biased(), rules, self.caches)
        self.embed(p)
        program.place_images(1, p.residual)
        for layer in range(self.attention.layers):
            program.stage()
            self.layer(p, layer)
        self.norm(p, "norm", p.residual, p.normed)  # of every row, for drafters that read it
        program.stage()
        program.keep_output_rows([p.residual])
        self.norm(p, "norm", p.residual, p.normed)
        return Ports(p.residual, p.normed, self.logits(p))

    def embed(self, p: Listing) -> None:
        p.program.embed(p.weights.matrix("embedding"), p.residual)

    def layer(self, p: Listing, layer: int) -> None:
        self.norm(p, f"{layer}.attention_norm", p.residual, p.normed)
        self.after_mixing(p, layer, self.mix_tokens(p, layer))

    def after_mixing(self, p: Listing, layer: int, mixed: int) -> None:
        if layer == p.caches.last_storing:  # from here on, only rows that need logits go on
            p.program.keep_output_rows([*p.carried, mixed])
        self.add_to_residual(p, mixed, f"{layer}.out")
        self.norm(p, f"{layer}.mlp_norm", p.residual, p.normed)
        self.feed_forward(p, layer)

    def gains(self, p: Listing, name: str) -> list[float]:
        return [self.NORM_OFFSET + weight for weight in p.weights.vector(name)]

    def norm(self, p: Listing, name: str, x: int, out: int) -> None:
        p.program.rms_norm(x, self.gains(p, name), self.epsilon, out)

    def mix_tokens(self, p: Listing, layer: int) -> int:
        """List the part of a layer that looks at earlier tokens, and return its result's buffer."""
        return self.attend(p, layer, self.project(p, layer, p.normed))

    def project(self, p: Listing, layer: int, x: int) -> int:
        qkv = p.linear(x, f"{layer}.qkv")
        return self.normalise_heads(p, layer, qkv) if self.normalises_heads else qkv

    def normalise_heads(self, p: Listing, layer: int, qkv: int, values: bool = False) -> int:
        """Normalise each head's query and key. With `values`, also its value, with a gain of 1."""
        shape = self.shape(layer)
        gains = self.gains(p, f"{layer}.q_norm") * shape.heads
        gains += self.gains(p, f"{layer}.k_norm") * shape.kv_heads
        gains += [1.0] * (shape.kv_heads * shape.head_size if values else 0)
        p.program.rms_norm_heads(qkv, shape.head_size, gains, self.epsilon)
        return qkv

    def attend(self, p: Listing, layer: int, qkv: int, sinks: Sequence[float] = ()) -> int:
        shape, (table, place) = self.shape(layer), p.caches.places[layer]
        attended = p.buffer("attended", shape.heads * shape.head_size)
        p.program.attend(qkv, place, _core.AttentionRule(*p.rules[layer]), attended, table, sinks)
        return attended

    def add_to_residual(self, p: Listing, x: int, name: str) -> None:
        if self.post_norms:
            self.add_normed(p, p.linear(x, name), f"{name}.norm")
        else:
            p.linear(x, name, p.residual)

    def add_normed(self, p: Listing, x: int, norm: str) -> None:
        self.norm(p, norm, x, x)
        p.program.add(x, p.residual)

    def gated(self, p: Listing, name: str) -> int:
        """List the first half of a feed-forward block."""
        width = sum(matrix.outputs for matrix in p.weights.stack(name)) // 2
        gate = p.program.swiglu if "silu" in self.ACTIVATION else p.program.geglu
        gate(p.linear(p.normed, name), gated := p.buffer("gated", width))
        return gated

    def feed_forward(self, p: Listing, layer: int) -> None:
        self.add_to_residual(p, self.gated(p, f"{layer}.gate_up"), f"{layer}.down")

    def logits(self, p: Listing) -> int:
        head = p.weights.head(self.head)
        p.program.multiply(p.normed, [head], logits := p.buffer("logits", head.outputs))
        return logits
