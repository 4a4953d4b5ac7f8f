"""Taking a chat's images through its template.

Templates show images only in some roles. So each image goes through as a mark in its message's
text, and its tokens later take the mark's place.
"""

import itertools
import logging
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from outrider.chat.markers import random_digits
from outrider.chat.template import ChatTemplate, Message, fields_of
from outrider.chat.unreadable import parts_in, question_in
from outrider.errors import OutriderError
from outrider.files.images import Picture

log = logging.getLogger("outrider")

MOST_IMAGES = 100  # in a chat
PICTURES = "outrider_pictures"  # a variable of a fitted chat: what its marks stand for
_MARK = random_digits()
MARKS = re.compile(rf"{_MARK}[01](\d{{3}})")  # 1 if it opens its message; then its number
AFTER_A_ROLE = re.compile(rf"(?<=:) (?={_MARK}1)")
_KINDS = ("image", "image_url", "input_image")


def image_part(source: object, field: str | None = None) -> dict[str, Any]:
    """`field` is where an API was given it."""
    return {"type": "image", "image": source} | ({"field": field} if field else {})


def with_pictures(messages: Sequence[Message], check: Callable[[Picture], object]) -> list[Message]:
    """Read each image. A bad one is refused only in the question, as `unreadable.py` explains."""
    asked, by_message = question_in(messages), list(map(_parts, messages))
    if (count := sum(map(_is_image, itertools.chain(*by_message)))) > MOST_IMAGES:
        raise OutriderError(f"The chat has {count:,} images, and the limit is {MOST_IMAGES}.")

    def read(part: Mapping[str, Any], number: int) -> Mapping[str, Any]:
        try:
            check(picture := Picture.of(_source(part)))
        except OutriderError as error:
            if number == asked:
                where = part.get("field") or f"Message {number}"
                raise OutriderError(f"{where}: {error}", field=part.get("field")) from error
            log.warning("An image in message %d was left out. %s", number, error)
            return {"text": "[The image here was left out, as it could not be read.]"}
        return image_part(picture)

    return [
        _with_content(message, [read(part, n) if _is_image(part) else part for part in parts])
        if any(map(_is_image, parts))
        else message
        for n, (message, parts) in enumerate(zip(messages, by_message, strict=True), 1)
    ]


def with_marks(messages: Sequence[Message]) -> tuple[list[Message], list[Picture]]:
    """Take what `with_pictures` returns. Unlike two texts, an image has no line end beside it."""
    pictures: list[Picture] = []

    def marked(parts: Sequence[Any]) -> list[Any]:
        joined: list[Any] = []
        for before, part in zip([None, *parts], parts, strict=False):
            is_beside_image = _is_image(before) or _is_image(part)
            if _is_image(part):
                pictures.append(part["image"])
                part = {"text": f"{_MARK}{int(not joined)}{len(pictures) - 1:03}"}
            if is_beside_image and joined and _is_text(joined[-1]) and _is_text(part):
                part = {"text": joined.pop()["text"] + part["text"]}
            joined.append(part)
        return joined

    chat = [
        _with_content(each, marked(parts)) if any(map(_is_image, parts := _parts(each))) else each
        for each in messages
    ]
    return chat, pictures


def without_marks(messages: Sequence[Message]) -> list[Message]:
    return [{**each, "content": MARKS.sub("", str(each["content"]))} for each in messages]


def placeholder_in(template: ChatTemplate) -> tuple[str, bool]:
    """Return what a template writes for an image, and if it drops the blank before a first one."""
    image, (one, other) = {"type": "image"}, ({"type": "text", "text": t} for t in ("7a7", "7b7"))
    placeholder = template.with_parts([one, image, other]).partition("7a7")[2].partition("7b7")[0]
    if "type" in placeholder:  # it knows no parts, and has printed their list
        return "", False
    if placeholder == "" or "7" in placeholder:  # it may take only one text
        first, alone = (template.with_parts(parts) for parts in ([image, other], [other]))
        return first.partition("7b7")[0].removeprefix(alone.partition("7b7")[0]), False
    as_text = template.with_parts([{"type": "text", "text": _MARK}])
    without_blank = as_text.replace(f" {_MARK}", placeholder)
    return placeholder, without_blank == template.with_parts([image])


def arranger_of(template: ChatTemplate) -> Callable[[Message], Message]:
    """Return what does to a user's parts what the template would, if it got them apart.

    Gemma's trim each text. Ministral's puts a lone image before a lone text.
    """
    image, text = {"type": "image"}, {"type": "text", "text": " 7a7 "}
    written = template.with_parts([image, text, image])
    trims = "7a7" in written and "7a7 " not in written
    one_way, other = template.with_parts([text, image]), template.with_parts([image, text])
    sorts = one_way == other != template.with_parts([text])

    def arranged(message: Message) -> Message:
        if not any(map(_is_image, parts := _parts(message))) or message.get("role") != "user":
            return message
        if trims:
            parts = [{**p, "text": p["text"].strip()} if _is_text(p) else p for p in parts]
        if sorts and len(parts) == 2 and not _is_image(parts[0]):
            parts.reverse()
        return _with_content(message, parts)

    return arranged


def _parts(message: object) -> list[Any]:
    """As in Ollama's library, a message may also list `images` beside its content."""
    listed = fields_of(message).get("images") or []
    sources = listed if isinstance(listed, list | tuple) else [listed]
    return [*map(image_part, sources), *parts_in(message)]


def _with_content(message: Message, parts: list[Any]) -> Message:
    return {key: value for key, value in message.items() if key != "images"} | {"content": parts}


def _is_image(part: object) -> bool:
    return fields_of(part).get("type") in _KINDS


def _is_text(part: object) -> bool:
    fields = fields_of(part)
    return fields.get("type", "text") == "text" and isinstance(fields.get("text"), str)


def _source(part: Mapping[str, Any]) -> object:
    """These are the keys that `transformers` and OpenAI use."""
    source = next((part[key] for key in ("image", "path", "url", "image_url") if key in part), None)
    return source.get("url") if isinstance(source, Mapping) else source
