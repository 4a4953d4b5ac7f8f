"""A cell of any type, as JSON or as text. Parquet has dates, decimals, bytes and more."""

import base64
import datetime
import json
from typing import Any

_CONSTANTS = {"NaN": None, "Infinity": "Infinity", "-Infinity": "-Infinity"}


def as_json(value: object) -> Any:
    """Return what JSON can hold. NaN marks a missing value, and infinity becomes text."""
    return json.loads(json.dumps(value, default=_spelt), parse_constant=_CONSTANTS.get)


def as_text(value: object) -> str:
    """Write text as it is, None as nothing, and all else as JSON writes it."""
    plain = value if isinstance(value, str) else as_json(value)
    if plain is None:
        return ""
    return encodable(plain if isinstance(plain, str) else json.dumps(plain, ensure_ascii=False))


def encodable(text: str) -> str:
    """Replace half of a surrogate pair, which JSON can hold and UTF-8 cannot."""
    return text.encode(errors="replace").decode()


def _spelt(value: object) -> str:
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    return base64.b64encode(value).decode() if isinstance(value, bytes) else str(value)
