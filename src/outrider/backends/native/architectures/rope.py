"""The frequencies of rotary position embeddings."""

import decimal

from outrider.errors import OutriderError
from outrider.models.config import Config


def rope_frequencies(config: Config, head_size: int) -> list[float]:
    theta = config.number("rope_theta", 10_000, 1, 1e30)
    for key in ("rope_scaling", "rope_parameters"):  # transformers 4 and 5
        rope = config.section(key)
        kind = rope.get("rope_type", rope.get("type", "default"))
        if rope.get("partial_rotary_factor", config.get("partial_rotary_factor", 1)) != 1:
            kind = "partial_rotary_factor"
        if kind != "default":
            raise OutriderError(
                f"{config.path} asks for the RoPE scaling {kind!r}, which is not supported. "
                "Choose a model with plain RoPE."
            )
        theta = rope.number("rope_theta", theta, 1, 1e30)
    # Decimal arithmetic is the same on every machine, which a float power is not.
    with decimal.localcontext(decimal.Context(prec=25)):
        step = decimal.Decimal(theta).ln() * -2 / head_size
        return [float((step * pair).exp()) for pair in range(head_size // 2)]
