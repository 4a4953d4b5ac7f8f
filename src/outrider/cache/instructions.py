"""Which system prompts the disk keeps unasked: long ones that two conversations have begun with.

One that is seen only once may be a private document. To count across restarts, one small file holds
a digest of each recent system prompt, with two bytes that tell its first conversation from others.
"""

import hashlib
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import NamedTuple

from outrider import stored
from outrider.errors import OutriderError
from outrider.image_tokens import as_bytes

FEWEST_TOKENS = 1024
LARGEST_FOLDER = 4_000_000_000  # bytes
SHARE_OF_DISK = 0.1  # of the space that would be free without the folder

_MOST_SEEN = 256
_SEEN_FILE = "0" * 40  # named like the other files, so that it is cleaned up with them


class Instructions(NamedTuple):
    length: int  # tokens at the start of a prompt
    conversation: str  # the first messages after them


class SeenInstructions:
    def __init__(self, folder: Path, on_failure: Callable[[Exception], None]) -> None:
        self._path, self._on_failure = folder / _SEEN_FILE, on_failure

    def is_common(self, tokens: Sequence[int], salt: Hashable, conversation: str) -> bool:
        """Note a conversation, and tell whether another has begun with these tokens."""
        digest = hashlib.sha256(ascii(salt).encode() + as_bytes(tokens)).digest()
        key, mark = (
            digest[:12].hex(),
            hashlib.sha256(digest + conversation.encode()).hexdigest()[:4],
        )
        seen = stored.INSTRUCTIONS.read(self._path, lambda record: dict(record["seen"])) or {}
        if key not in seen:
            latest = [*seen.items(), (key, mark)][-_MOST_SEEN:]
            try:
                stored.INSTRUCTIONS.write(self._path, {"seen": latest})
            except OutriderError as error:
                self._on_failure(error)
        return bool(seen.get(key, mark) != mark)
