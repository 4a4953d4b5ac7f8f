"""Gemma 3's text model: five layers in six slide, with a RoPE of their own."""

from typing import Any

from outrider.architectures.gemma2 import Gemma2, gemma_in_gguf
from outrider.architectures.llama import defaults
from outrider.architectures.protocol import Rule
from outrider.architectures.qwen3 import head_norms
from outrider.architectures.rope import FULL, SLIDING, rope_settings
from outrider.architectures.weight import Weight
from outrider.files.config import Config


class Gemma3(Gemma2):
    GGUF = gemma_in_gguf("gemma3", layers_of_largest=62)
    DEFAULTS = defaults(
        Gemma2.DEFAULTS,
        vocab_size=262_208,
        max_position_embeddings=131_072,
        rope_theta=1e6,
        attn_logit_softcapping=None,
        final_logit_softcapping=None,
    )
    normalises_heads = sees_images_whole = True

    def rope(self, layer: int) -> Config:
        config, window = self.config, self.window(layer)
        own = config.section("rope_parameters").section(SLIDING if window else FULL)
        values = config.values | {"rope_parameters": own.values}
        if window:
            values |= {"rope_theta": config.get("rope_local_base_freq"), "rope_scaling": None}
        return rope_settings(Config(config.path, values))

    def rule(self, layer: int, context: int) -> Rule:
        self.only("attn_logit_softcapping", 0)
        return super().rule(layer, context)._replace(whole_images=True)

    def window(self, layer: int) -> int:
        period = self.config.count("sliding_window_pattern", 6)
        return self.window_if(layer, (layer + 1) % period != 0)

    def further_gguf_keys(self) -> dict[str, Any]:
        windows = [rule.window for rule in self.rules]
        return {
            "rope.freq_base_swa": float(self.rope(0).get("rope_theta", 10_000)),
            "attention.sliding_window_pattern": None if all(windows) else windows.index(0) + 1,
        }

    def layer_weights(self, layer: int) -> dict[str, Weight]:
        return super().layer_weights(layer) | head_norms(self.attention)
