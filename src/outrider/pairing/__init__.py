"""Which draft model goes with which target."""

_PAIRS = {"huggingfacetb/smollm2-1.7b-instruct": "HuggingFaceTB/SmolLM2-135M-Instruct"}


def paired_draft(target: str) -> str | None:
    return _PAIRS.get(target.lower())
