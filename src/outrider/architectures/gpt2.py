"""GPT-2: learned positions, layer norms, and a bias after everything."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar

from outrider import _core
from outrider.architectures.caches import Caches, KeyValues
from outrider.architectures.gguf_family import GgufFamily
from outrider.architectures.listing import Listing
from outrider.architectures.llama import check_setting
from outrider.architectures.protocol import AttentionShape, Ports, Rule, Weights
from outrider.architectures.weight import Weight
from outrider.errors import Unsupported
from outrider.files.config import Config

_GGUF_KEYS = {
    "block_count": "n_layer",
    "context_length": "n_positions",
    "embedding_length": "n_embd",
    "feed_forward_length": "n_inner",
    "attention.head_count": "n_head",
    "attention.layer_norm_epsilon": "layer_norm_epsilon",
}


class Gpt2:
    sees_images_whole = False
    GGUF: ClassVar = GgufFamily("gpt2", keys=_GGUF_KEYS)

    def __init__(self, config: Config, max_context: int | None = None) -> None:
        self.vocab_size = config.count("vocab_size")
        self.max_context = config.count("n_positions", 1024)
        self.hidden_size = config.count("n_embd", most=1 << 20)
        self.inner = config.count("n_inner", 4 * self.hidden_size)
        self.epsilon = config.number("layer_norm_epsilon", 1e-5, 0, 1)
        self._tied = bool(config.get("tie_word_embeddings", True))
        self.embedding, self.head = "wte", "wte" if self._tied else "head"
        layers, heads = config.count("n_layer", most=1024), config.count("n_head", most=1024)
        size = self.hidden_size // heads
        self.attention = AttentionShape(layers, heads, heads, size)
        self.rules = [Rule((), 1, 1 / math.sqrt(size or 1))] * layers
        self.caches = Caches([KeyValues(heads, size)] * layers, self.max_context)
        check_setting(config, "activation_function", "gelu_new", "gelu_pytorch_tanh")
        check_setting(config, "scale_attn_weights", True)
        check_setting(config, "scale_attn_by_inverse_layer_idx", False)
        if self.hidden_size % (8 * heads) or size > 1024 or self.inner % 8:
            raise Unsupported(
                f"In {config.path}, n_inner and n_embd / n_head must be multiples of 8, "
                "the latter at most 1,024."
            )

    def for_short_texts(self) -> None:
        return None

    def weights(self) -> dict[str, Weight]:
        hidden, inner = self.hidden_size, self.inner
        modules: dict[str, tuple[int, int | None]] = {}  # outputs, and inputs unless it is a norm
        for i in range(self.attention.layers):
            modules |= {
                f"h.{i}.ln_1": (hidden, None),
                f"h.{i}.attn.c_attn": (3 * hidden, hidden),
                f"h.{i}.attn.c_proj": (hidden, hidden),
                f"h.{i}.ln_2": (hidden, None),
                f"h.{i}.mlp.c_fc": (inner, hidden),
                f"h.{i}.mlp.c_proj": (hidden, inner),
            }
        modules["ln_f"] = (hidden, None)
        weights = {
            "wte": Weight({"transformer.wte.weight": self.vocab_size}, hidden),
            "wpe": Weight({"transformer.wpe.weight": self.max_context}, hidden, sensitive=True),
        }
        for name, (outputs, inputs) in modules.items():
            weights[name] = Weight(
                {f"transformer.{name}.weight": outputs}, inputs, transposed=bool(inputs)
            )
            weights[f"{name}.bias"] = Weight({f"transformer.{name}.bias": outputs})
        if not self._tied:
            weights["head"] = Weight({"lm_head.weight": self.vocab_size}, hidden)
        # A few of the head's inputs reach 200, where the others are below 1. They move a
        # log-probability by 0.2 if the head has 8 bits, and still by 0.1 if it is in bf16.
        weights[self.head] = replace(weights[self.head], exact=True, remainder=True)
        return weights

    def build(self, program: _core.Program, weights: Weights, rules: Sequence[Rule]) -> Ports:
        biased = ("c_attn", "c_proj", "c_fc")
        p = Listing(program, weights, self.hidden_size, biased, rules, self.caches)
        residual, normed, attended = p.residual, p.normed, program.buffer(self.hidden_size)
        head = weights.head(self.head)
        logits = program.buffer(head.outputs)

        def norm(name: str) -> None:
            program.layer_norm(residual, weights.vector(name), self.epsilon, normed)
            program.add_bias(weights.vector(f"{name}.bias"), normed)

        program.embed(weights.matrix("wte"), residual)
        program.add_positions(weights.matrix("wpe"), residual)
        for layer in range(self.attention.layers):
            program.stage()
            norm(f"h.{layer}.ln_1")
            qkv = p.linear(normed, f"h.{layer}.attn.c_attn")
            program.attend(qkv, layer, _core.AttentionRule(*rules[layer]), attended)
            if layer == self.attention.layers - 1:
                program.keep_output_rows([residual, attended])
            p.linear(attended, f"h.{layer}.attn.c_proj", residual)
            norm(f"h.{layer}.ln_2")
            inner = p.linear(normed, f"h.{layer}.mlp.c_fc")
            program.gelu(inner)
            p.linear(inner, f"h.{layer}.mlp.c_proj", residual)
        norm("ln_f")  # of every row, for drafters that read it
        program.stage()
        program.keep_output_rows([residual])
        norm("ln_f")
        program.multiply(normed, [head], logits)
        if remainder := weights.head_remainder(self.head):
            program.multiply(normed, [remainder], logits, accumulate=True)
        return Ports(residual, normed, logits)
