"""Llama and its kin, such as SmolLM2."""

from outrider import _core
from outrider.backends.native.architectures.protocol import AttentionShape, Ports, Weight, Weights
from outrider.backends.native.architectures.rope import rope_frequencies
from outrider.errors import OutriderError
from outrider.models.config import Config


class Llama:
    def __init__(self, config: Config) -> None:
        self.vocab_size = config.count("vocab_size")
        self.max_context = config.count("max_position_embeddings", 2048)
        self.hidden_size = config.count("hidden_size")
        self._inner = config.count("intermediate_size", most=1 << 23)
        self._epsilon = config.number("rms_norm_eps", 1e-6, 0, 1)
        self._tied = bool(config.get("tie_word_embeddings"))
        self.embedding, self.head = "embedding", "embedding" if self._tied else "head"
        self._biased = ["qkv", "out"] if config.get("attention_bias") else []
        self._biased += ["gate_up", "down"] if config.get("mlp_bias") else []
        layers = config.count("num_hidden_layers", most=1024)
        heads = config.count("num_attention_heads", most=1024)
        kv_heads = config.count("num_key_value_heads", heads)
        size = config.count("head_dim", self.hidden_size // heads, most=1024)
        self.attention = AttentionShape(
            layers, heads, kv_heads, size, rope_frequencies(config, size)
        )
        if (activation := config.get("hidden_act", "silu")) not in ("silu", "swish"):
            raise OutriderError(f"{config.path} has hidden_act {activation!r}; only silu is run.")
        if self.hidden_size % 8 or self._inner % 8 or size % 8 or heads % kv_heads:
            raise OutriderError(
                f"In {config.path}, hidden_size, intermediate_size and head_dim must be multiples "
                "of 8, and num_attention_heads a multiple of num_key_value_heads."
            )

    def weights(self) -> dict[str, Weight]:
        hidden, inner, shape = self.hidden_size, self._inner, self.attention
        queries, keys = shape.heads * shape.head_size, shape.kv_heads * shape.head_size
        qkv = {"self_attn.q_proj": queries, "self_attn.k_proj": keys, "self_attn.v_proj": keys}
        layer = {
            "attention_norm": ({"input_layernorm": hidden}, None),
            "qkv": (qkv, hidden),
            "out": ({"self_attn.o_proj": hidden}, queries),
            "mlp_norm": ({"post_attention_layernorm": hidden}, None),
            "gate_up": ({"mlp.gate_proj": inner, "mlp.up_proj": inner}, hidden),
            "down": ({"mlp.down_proj": hidden}, inner),
        }
        table = {"model.embed_tokens.weight": self.vocab_size}
        weights = {"embedding": Weight(table, hidden, sensitive=self._tied)}
        for i in range(shape.layers):
            for name, (parts, inputs) in layer.items():
                stems = {f"model.layers.{i}.{part}": rows for part, rows in parts.items()}
                weights[f"{i}.{name}"] = Weight({f"{s}.weight": stems[s] for s in stems}, inputs)
                if name in self._biased:
                    weights[f"{i}.{name}.bias"] = Weight({f"{s}.bias": stems[s] for s in stems})
        weights["norm"] = Weight({"model.norm.weight": hidden})
        if not self._tied:
            weights["head"] = Weight({"lm_head.weight": self.vocab_size}, hidden, sensitive=True)
        return weights

    def build(self, program: _core.Program, weights: Weights) -> Ports:
        shape = self.attention
        residual, normed = program.buffer(self.hidden_size), program.buffer(self.hidden_size)
        qkv = program.buffer((shape.heads + 2 * shape.kv_heads) * shape.head_size)
        attended = program.buffer(shape.heads * shape.head_size)
        gate_up, gated = program.buffer(2 * self._inner), program.buffer(self._inner)
        head = weights.head(self.head)
        logits = program.buffer(head.outputs)

        def norm(name: str) -> None:
            program.rms_norm(residual, weights.vector(name), self._epsilon, normed)

        def linear(x: int, layer: int, name: str, out: int) -> None:
            program.multiply(x, weights.matrix(f"{layer}.{name}"), out, accumulate=out == residual)
            if name in self._biased:
                program.add_bias(weights.vector(f"{layer}.{name}.bias"), out)

        program.embed(weights.matrix("embedding"), residual)
        for layer in range(shape.layers):
            program.stage()
            norm(f"{layer}.attention_norm")
            linear(normed, layer, "qkv", qkv)
            program.attend(qkv, layer, attended)
            if layer == shape.layers - 1:  # a prompt's rows have now stored all that they owe
                program.keep_output_rows([residual, attended])
            linear(attended, layer, "out", residual)
            norm(f"{layer}.mlp_norm")
            linear(normed, layer, "gate_up", gate_up)
            program.swiglu(gate_up, gated)
            linear(gated, layer, "down", residual)
        program.stage()
        program.keep_output_rows([residual])
        norm("norm")
        program.multiply(normed, head, logits)
        return Ports(residual, normed, logits)
