"""SmolLM3: Llama, except that every fourth layer has no RoPE."""

from outrider.architectures.gguf_family import KEYS, GgufFamily
from outrider.architectures.llama import Llama, defaults
from outrider.architectures.protocol import Rule


class SmolLm3(Llama):
    GGUF = GgufFamily(
        "smollm3", interleaves_rope=True, keys=KEYS | {"attention.rope_pattern": "no_rope_layers"}
    )
    DEFAULTS = defaults(
        rope_theta=2e6,
        num_key_value_heads=4,
        max_position_embeddings=32768,
        tie_word_embeddings=True,
    )

    def rule(self, layer: int, context: int) -> Rule:
        rule = super().rule(layer, context)
        return rule if self._has_rope(layer) else rule._replace(frequencies=(), magnitude=1.0)

    def window(self, layer: int) -> int:
        if not self.config.get("use_sliding_window"):
            return 0
        return self.window_if(layer, not self._has_rope(layer))

    def _has_rope(self, layer: int) -> bool:
        if not self.config.get("no_rope_layers"):
            return (layer + 1) % self.config.count("no_rope_layer_interval", 4) != 0
        flags = self.config.per_layer("no_rope_layers", self.attention.layers)
        return bool(flags[layer])  # despite the key's name, 1 means that the layer has RoPE
