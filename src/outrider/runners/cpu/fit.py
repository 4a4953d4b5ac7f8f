"""What to try when a model's weights do not fit in memory."""

from collections.abc import Mapping

from outrider.architectures.weight import Weight, uniform
from outrider.errors import size_text
from outrider.runners.cpu.weights import Layout

_GGUF_BITS = {"Q4_K_M": 4.9, "Q3_K_M": 4.0, "Q2_K": 3.2}  # a weight, roughly, over a whole file


def format_that_fits(weights: Mapping[str, Weight], room: int, is_gguf: bool) -> str:
    """Return a sentence that names the most exact format that fits in `room` bytes."""
    own = {name: Layout(weights, uniform(name)).size for name in ("q8", "q5", "q4")}
    count = sum(weight.outputs * (weight.inputs or 1) for weight in weights.values())
    for name, size in own.items():
        if size <= room and not is_gguf:  # a GGUF file would be rounded a second time
            return f"With weights={name} it would fit, in {size_text(size)}."
    for name, bits in _GGUF_BITS.items():
        if (size := int(count * bits / 8)) <= room:
            return f"A GGUF file of type {name} would fit, in about {size_text(size)}."
    return f"Even at q4 it needs {size_text(own['q4'])}. Try a smaller model."
