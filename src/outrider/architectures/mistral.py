"""Mistral: every layer may have a sliding window."""

from outrider.architectures.llama import Llama, defaults


class Mistral(Llama):
    DEFAULTS = defaults(sliding_window=4096, num_key_value_heads=8, max_position_embeddings=131072)

    def window(self, layer: int) -> int:
        return self.window_if(layer, True)

    def biased(self) -> list[str]:
        return []
