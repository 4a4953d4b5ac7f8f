"""The frequencies of rotary position embeddings.

Powers and logarithms are taken in decimal arithmetic, which is the same on every machine.
"""

import functools
import math
from decimal import Context, Decimal
from typing import NamedTuple

from outrider.errors import NotNative, OutriderError, real_number
from outrider.models.config import Config

_DIGITS = Context(prec=25)


class Rope(NamedTuple):
    frequencies: list[float]
    magnitude: float = 1.0


def rope_settings(config: Config) -> Config:
    """transformers 4 calls the section rope_scaling, and keeps some of its keys outside."""
    values, kind = config.values, "default"
    for section in map(config.section, ("rope_parameters", "rope_scaling")):
        values, kind = values | section.values, section.get("rope_type", section.get("type", kind))
    return Config(config.path, values | {"rope_type": kind})


def rope_of(rope: Config, head_size: int, max_context: int, partial: bool = False) -> Rope:
    """`partial` says that the family may leave the end of each head unturned."""
    share = rope.number("partial_rotary_factor", 1, 0, 1)
    if share != 1 and not partial:
        raise NotNative(f"{rope.path} has a partial_rotary_factor, which its family lacks here.")
    plain = _powers(rope.number("rope_theta", 10_000, 1, 1e30), int(head_size * share) // 2)
    kind = rope.get("rope_type")
    if kind == "default":
        return Rope(plain)
    if kind == "linear":
        factor = rope.number("factor", 1, 1e-3, 1e9)
        return Rope([frequency / factor for frequency in plain])
    if kind == "llama3":
        return Rope([frequency / _llama3_divisor(rope, frequency) for frequency in plain])
    if kind in ("longrope", "su"):
        return _longrope(rope, plain, max_context)
    raise NotNative(
        f"{rope.path} asks for the RoPE scaling {kind!r}, which the native backend lacks."
    )


@functools.lru_cache(8)
def _powers(theta: float, pairs: int) -> list[float]:
    step = _DIGITS.divide(_DIGITS.ln(Decimal(theta)), -pairs or 1)
    return [float(_DIGITS.exp(_DIGITS.multiply(step, pair))) for pair in range(pairs)]


def _llama3_divisor(rope: Config, frequency: float) -> float:
    """Slow waves are stretched and fast ones are not, with a blend between."""
    factor = rope.number("factor", 8, 1, 1e9)
    low = rope.number("low_freq_factor", 1, 0, 1e9)
    high = rope.number("high_freq_factor", 4, low + 1e-9, 1e9)
    turns = rope.count("original_max_position_embeddings") * frequency / (2 * math.pi)
    kept = min(max((turns - low) / (high - low), 0), 1)
    return 1 / (kept + (1 - kept) / factor)


def _longrope(rope: Config, plain: list[float], max_context: int) -> Rope:
    """The factors are chosen once, so that a text does not change as it grows."""
    longest = rope.count("max_position_embeddings")
    original = rope.count("original_max_position_embeddings", longest)
    key = "long_factor" if max_context > original else "short_factor"
    factors = rope.get(key)
    if not isinstance(factors, list) or len(factors) != len(plain):
        raise OutriderError(f"{key} in {rope.path} must be a list of {len(plain)} numbers.")
    divisors = [real_number(f"{key} in {rope.path}", each, 1e-3, 1e30) for each in factors]
    stretch = max(1, rope.number("factor", longest / original, 0, 1e9))
    growth = _DIGITS.divide(_DIGITS.ln(Decimal(stretch)), _DIGITS.ln(Decimal(max(2, original))))
    magnitude = rope.number("attention_factor", math.sqrt(1 + float(growth)), 1e-3, 1e3)
    return Rope([f / divisor for f, divisor in zip(plain, divisors, strict=True)], magnitude)
