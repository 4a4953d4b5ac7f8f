"""The frequencies of rotary position embeddings.

Powers and logarithms are taken in decimal arithmetic, which is the same on every machine.
"""

import functools
import math
from collections.abc import Mapping
from decimal import Context, Decimal
from typing import Any, NamedTuple

from outrider.errors import OutriderError, Unsupported, real_number
from outrider.files.config import Config

SLIDING, FULL = "sliding_attention", "full_attention"  # layer types, which may differ in RoPE
_LONG_ROPE = ("longrope", "su")  # its name, and its older one
_DIGITS = Context(prec=25)


class Rope(NamedTuple):
    frequencies: list[float]
    magnitude: float = 1.0


def rope_settings(config: Config, usual: dict[str, Any] | None = None) -> Config:
    """Gather RoPE's settings in one flat config.

    transformers 4 calls their section rope_scaling, and keeps some of them outside it.
    `usual` stands in for the section, if the config has none.
    """
    values, kind = config.values, "default"
    sections = [config.section("rope_parameters"), config.section("rope_scaling")]
    if not any(section.values for section in sections):
        sections = [Config(config.path, usual or {})]
    for section in sections:
        values, kind = values | section.values, section.get("rope_type", section.get("type", kind))
    return Config(config.path, values | {"rope_type": kind})


def rope_of_layer_type(config: Config, kind: str, usual: Mapping[str, Any]) -> Config:
    """For families whose rope_parameters has a section for each type of layer."""
    sections = Config(config.path, config.section("rope_parameters").values or dict(usual))
    has_own = kind in sections.values and not sections.values.keys() - {SLIDING, FULL}
    if not has_own or config.get("rope_scaling"):
        raise Unsupported(
            f"{config.path} needs rope_parameters by layer type, and no rope_scaling."
        )
    longest = {"max_position_embeddings": config.get("max_position_embeddings")}
    own = {"rope_parameters": sections.section(kind).values}
    return rope_settings(Config(config.path, longest | own))


def sections_in_gguf(config: Config) -> dict[str, dict[str, Any]]:
    """Make rope_parameters by layer type from a GGUF file's keys. Only full layers are scaled."""
    keys = ("rope_theta", "partial_rotary_factor", "original_max_position_embeddings")
    full = {key: config.get(key) for key in keys} | config.section("rope_scaling").values
    return {FULL: full, SLIDING: {"rope_theta": config.get("rope_local_base_freq")}}


def rope_of(rope: Config, head_size: int, max_context: int, partial: bool = False) -> Rope:
    """`partial` says that the family may leave the end of each head unturned."""
    share, kind = rope.number("partial_rotary_factor", 1, 0, 1), rope.get("rope_type")
    theta = rope.number("rope_theta", 10_000, 1, 1e30)
    if kind == "proportional":  # the pairs are those of a whole head, but the slowest stay still
        turning, factor = int(head_size * share) // 2, rope.number("factor", 1, 1e-3, 1e9)
        whole = _powers(theta, head_size // 2)
        return Rope([f / factor if pair < turning else 0.0 for pair, f in enumerate(whole)])
    if share != 1 and not partial:
        raise Unsupported(f"{rope.path} has a partial_rotary_factor, which its family lacks here.")
    plain = _powers(theta, int(head_size * share) // 2)
    if kind == "default":
        return Rope(plain)
    if kind == "linear":
        factor = rope.number("factor", 1, 1e-3, 1e9)
        return Rope([frequency / factor for frequency in plain])
    if kind == "llama3":
        return Rope([frequency / _llama3_divisor(rope, frequency) for frequency in plain])
    if kind == "yarn":
        return _yarn(rope, plain, theta)
    if kind in _LONG_ROPE:
        return _longrope(rope, plain, max_context)
    raise Unsupported(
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


def _log(x: float) -> float:
    return float(_DIGITS.ln(Decimal(x)))


def yarn_magnitude(factor: float, strength: float = 1) -> float:
    return 1 + 0.1 * strength * _log(max(1, factor))


def yarn_stretch(rope: Config) -> tuple[int, float]:
    """Return the original context, and the factor by which YaRN stretches it."""
    longest = rope.count("max_position_embeddings", 2048)
    original = rope.count("original_max_position_embeddings", longest)
    return original, rope.number("factor", longest / original, 1e-3, 1e9)


def _yarn(rope: Config, plain: list[float], theta: float) -> Rope:
    """As Llama 3's, but the blend is linear in a pair's number, and scores are sharpened."""
    original, factor = yarn_stretch(rope)

    def pair_that_turns(key: str, usual: float) -> float:
        turns = max(rope.number(key, usual, 0, 1e9) or usual, 1e-9)
        return len(plain) * _log(original / (2 * math.pi * turns)) / _log(max(theta, 1 + 1e-9))

    low, high = pair_that_turns("beta_fast", 32), pair_that_turns("beta_slow", 1)
    if rope.get("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, 2 * len(plain) - 1)
    stretched = (min(max((pair - low) / (high - low or 0.001), 0), 1) for pair in range(len(plain)))
    frequencies = [
        f * (1 - share + share / factor) for f, share in zip(plain, stretched, strict=True)
    ]

    own, undone = (rope.number(key, 0, 0, 1e3) for key in ("mscale", "mscale_all_dim"))
    usual = yarn_magnitude(factor)
    if own and undone:
        usual = yarn_magnitude(factor, own) / yarn_magnitude(factor, undone)
    magnitude = rope.number("attention_factor", usual, 1e-3, 1e3)
    further = rope.number("further_factor", 1, 1e-3, 1e3)  # GGUF's rope.scaling.attn_factor
    return Rope(frequencies, magnitude * further)


def original_context(rope: Config) -> int | None:
    """Return the longest text that takes LongRoPE's short factors, if a longer one takes others."""
    is_long_rope = rope.get("rope_type") in _LONG_ROPE
    if not is_long_rope or rope.get("short_factor") == rope.get("long_factor"):
        return None
    return rope.count("original_max_position_embeddings", rope.count("max_position_embeddings"))


def _longrope(rope: Config, plain: list[float], max_context: int) -> Rope:
    """Each frequency is divided by its own factor, from one list or the other."""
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
