"""Gated DeltaNet: a layer that keeps a matrix for each head, in place of keys and values."""

import math

import numpy as np

from outrider import _core
from outrider.architectures.caches import Recurrence
from outrider.architectures.listing import Listing
from outrider.architectures.weight import Slice, Weight, parameter
from outrider.errors import Unsupported
from outrider.files.config import Config

_QKV, _Z = "linear_attn.in_proj_qkv", "linear_attn.in_proj_z"


def _shape_of(config: Config) -> Recurrence:
    key_heads = config.count("linear_num_key_heads", 16, 1024)
    value_heads = config.count("linear_num_value_heads", 32, 1024)
    key_size = config.count("linear_key_head_dim", 128, 1024)
    value_size = config.count("linear_value_head_dim", 128, 1024)
    taps = config.count("linear_conv_kernel_dim", 4)
    if (
        value_heads % key_heads
        or key_size % 8
        or value_size % 16
        or not 2 <= taps <= _core.MOST_TAPS
    ):
        raise Unsupported(
            f"In {config.path}, linear_num_value_heads must be a multiple of linear_num_key_heads, "
            "linear_key_head_dim of 8 and linear_value_head_dim of 16, and linear_conv_kernel_dim "
            f"from 2 to {_core.MOST_TAPS}."
        )
    channels = 2 * key_heads * key_size + value_heads * value_size
    tiled = bool(config.get("tiled_value_heads"))  # only a GGUF file implies it
    return Recurrence(channels, taps, key_heads, value_heads, key_size, value_size, tiled)


class DeltaNet:
    """With `fused`, the projections are Qwen3-Next's, whose rows are grouped by key head."""

    def __init__(self, config: Config, fused: bool) -> None:
        self.shape = shape = _shape_of(config)
        self._fused = fused
        self._keys = shape.key_heads * shape.key_size
        self._values = shape.value_heads * shape.value_size

    def weights(self, hidden: int) -> dict[str, Weight]:
        shape, heads = self.shape, self.shape.value_heads
        parts = {_QKV: shape.channels, _Z: self._values}
        if self._fused:
            projections = Weight(
                parts | {"linear_attn.in_proj_ba": 2 * heads}, hidden, slices=self._slices(hidden)
            )
        else:
            projections = Weight(parts | {f"linear_attn.in_proj_{x}": heads for x in "ba"}, hidden)
        return {
            "projections": projections,
            "conv": Weight({"linear_attn.conv1d": shape.channels}, shape.taps, floats=True),
            "log_rates": parameter("linear_attn.A_log", heads),
            "decay_biases": parameter("linear_attn.dt_bias", heads),
            "head_norm": Weight({"linear_attn.norm": shape.value_size}),
            "out": Weight({"linear_attn.out_proj": hidden}, self._values),
        }

    def _slices(self, hidden: int) -> dict[str, Slice]:
        q, k, v, z = self._by_key_head(self._keys, self._keys, self._values, self._values)
        name = "linear_attn.in_proj_qkvz.weight"
        shape = (self.shape.channels + self._values, hidden)
        return {_QKV: Slice(name, shape, q + k + v), _Z: Slice(name, shape, z)}

    def _by_key_head(self, *widths: int) -> list[list[int]]:
        """Return each projection's rows in a fused matrix, whose rows are grouped by key head."""
        rows = np.arange(sum(widths)).reshape(self.shape.key_heads, -1)
        ends = np.cumsum(widths[:-1]) // self.shape.key_heads
        return [part.ravel().tolist() for part in np.split(rows, ends, axis=1)]

    def mix_tokens(self, p: Listing, layer: int, epsilon: float) -> int:
        shape, heads = self.shape, self.shape.value_heads
        projected = p.linear(p.normed, f"{layer}.projections")
        first_gate = shape.channels + self._values
        betas, decays = (
            self._by_key_head(heads, heads) if self._fused else np.split(np.arange(2 * heads), 2)
        )
        gates = p.columns(
            projected, (first_gate + int(n) for n in [*betas, *decays]), "delta_gates"
        )
        z = p.columns(projected, range(shape.channels, first_gate), "z")
        inputs = p.columns(projected, range(shape.channels), "conv_input")

        qkv = p.convolve(inputs, f"{layer}.conv", layer, shape.taps)
        p.program.silu(qkv)
        # Keys get a length of 1, and queries of 1 / sqrt(size). An RMS norm leaves sqrt(size).
        size = shape.key_size
        gains = [1 / size] * self._keys + [1 / math.sqrt(size)] * self._keys
        p.program.rms_norm_heads(qkv, size, gains, 1e-6 / size)

        log_rates = p.weights.vector(f"{layer}.log_rates")
        rule = _core.DecayRule(log_rates, p.weights.vector(f"{layer}.decay_biases"))
        out = p.buffer("recalled", self._values)
        p.program.delta_rule(qkv, gates, p.caches.places[layer][1], rule, out)
        gains = p.weights.vector(f"{layer}.head_norm") * heads
        p.program.rms_norm_heads(out, shape.value_size, gains, epsilon)
        p.program.silu(z)
        p.program.times(z, out)
        return out

    def tiling_order(self, name: str) -> tuple[int, list[int]] | None:
        """Say how to reorder a tensor so that value head j belongs to key head j % key_heads."""
        shape, module = self.shape, name.partition(".linear_attn.")[2].removesuffix(".weight")
        by_key_head = np.arange(self._values).reshape(shape.key_heads, -1, shape.value_size)
        values = by_key_head.transpose(1, 0, 2).ravel()
        if module in ("in_proj_qkv", "conv1d"):
            return 0, [*range(2 * self._keys), *(2 * self._keys + values).tolist()]
        if module in ("in_proj_z", "out_proj"):
            return int(module == "out_proj"), values.tolist()
        if module in ("in_proj_a", "in_proj_b", "A_log", "dt_bias"):
            return 0, (values[:: shape.value_size] // shape.value_size).tolist()
        return None
