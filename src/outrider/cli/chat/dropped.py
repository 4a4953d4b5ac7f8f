"""Images that are dropped into the terminal, which types their paths."""

import os
import re
from collections.abc import Sequence
from urllib.parse import unquote

from outrider.chat.images import image_part
from outrider.chat.template import Message
from outrider.files.images import SUFFIXES, Picture

_ENDING = rf"\.(?i:{'|'.join(SUFFIXES)})"
# Terminals quote a path, or escape its blanks, or write it as a URL.
_PATH = re.compile(
    rf"""(['"])(?P<quoted>[^'"\n]{{1,1000}}{_ENDING})\1"""
    rf"""|(?<!\S)(?P<bare>(?:\\.|[^ \t\n\\'"]){{1,1000}}{_ENDING})(?![\w/])"""
)


def paths_in(text: str) -> list[tuple[re.Match[str], str]]:
    """Return the words that name an image on the disk, each with its path."""
    found = []
    for word in _PATH.finditer(text):
        path = word["quoted"] or re.sub(r"\\(.)", r"\1", word["bare"])
        path = unquote(path.removeprefix("file://")) if path.startswith("file://") else path
        if os.path.isfile(os.path.expanduser(path)):
            found.append((word, path))
    return found


class DroppedImages:
    """An earlier question keeps the image that it had, even if the file has changed or gone."""

    def __init__(self) -> None:
        self._contents: dict[tuple[int, str], object] = {}  # by a question's number and text

    def added_to(self, chat: Sequence[Message]) -> list[Message]:
        questions = [message["content"] for message in chat if message["role"] == "user"]
        earlier = {key: self._contents.get(key) for key in enumerate(questions[:-1])}
        self._contents = {key: earlier.get(key) or _content(key[1]) for key in enumerate(questions)}
        contents = iter(self._contents.values())
        return [{**m, "content": next(contents)} if m["role"] == "user" else m for m in chat]


def _content(text: str) -> object:
    """The images go first, as models are trained that way."""
    if not (found := paths_in(text)):
        return text
    for word, _ in reversed(found):
        text = text[: word.start()] + text[word.end() :]
    return [*(image_part(Picture.of(path)) for _, path in found), {"text": text.strip()}]
