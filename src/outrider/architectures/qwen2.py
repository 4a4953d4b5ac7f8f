"""Qwen 2 and 2.5: biases on queries, keys and values, and maybe a window in the later layers."""

from outrider.architectures.gguf_family import GgufFamily
from outrider.architectures.llama import Llama, defaults


class Qwen2(Llama):
    GGUF = GgufFamily("qwen2")
    DEFAULTS = defaults(max_position_embeddings=32768, sliding_window=4096)

    def window(self, layer: int) -> int:
        first = self.config.number("max_window_layers", 28, 0, 1e9)
        return self.window_if(layer, layer >= first) if self.config.get("use_sliding_window") else 0

    def biased(self) -> list[str]:
        return ["qkv"]
