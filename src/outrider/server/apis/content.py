"""The parts of a message in any API, as text where they can be written as text."""

import base64
import contextlib
import io
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from pydantic import ConfigDict, model_validator

from outrider.chat.images import image_part
from outrider.chat.unreadable import unreadable
from outrider.errors import OutriderError
from outrider.files.images import Sent
from outrider.files.text import read_stream
from outrider.server.apis import fields as f
from outrider.server.errors import Json

_TEXTS = ("text", "input_text", "output_text", "reasoning_text", "summary_text")
_TEXT_MEDIA = re.compile(r"text/|application/(.*\+)?(x-)?(json|xml|yaml|javascript|sh|sql|toml)\b")
_OF_HOSTED_TOOLS = re.compile(r".*_tool_(use|result|listing)|tool_(addition|removal)")
_MEANS_NOTHING = re.compile(r"(.*_)?id|status|signature|cache_control|encrypted_.*")
_BASE64 = re.compile(r"[A-Za-z0-9+/=]{1000,}")  # such as an image


class Part(f.Open):
    model_config = ConfigDict(extra="allow")

    type: str
    text: str = ""

    @model_validator(mode="after")
    def _has_its_text(self) -> "Part":
        if self.type in _TEXTS and "text" not in self.model_fields_set:
            raise ValueError("text is required")
        return self

    def for_chat(self, field: str) -> Iterator[Json]:
        return _parts(self.as_given(), field)


Content = str | f.Items[Part]


def parts_of(content: str | Sequence[Part], field: str) -> list[Json]:
    """`field` is where the content stands in the request, for an error about one of its parts."""
    if isinstance(content, str):
        return [text_part(content)]
    return [each for n, part in enumerate(content) for each in part.for_chat(f"{field}[{n}]")]


def text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def sent_image(data: str, field: str) -> Json:
    return image_part(Sent(data), field)


def as_line(record: Json) -> str:
    """Describe a record of something that we do not do, such as a hosted tool's call."""
    fields = _readable({key: value for key, value in record.items() if key != "type"})
    kind = str(record.get("type"))[:40].replace("_", " ")
    return f"[{kind}: {json.dumps(fields, ensure_ascii=False)}]" if fields else f"[{kind}]"


def _parts(part: Any, field: str) -> Iterator[Json]:
    match part:
        case str(text) | {"type": "refusal", "refusal": str(text)}:
            yield text_part(text)
        case {"type": kind, "text": str(text)} if kind in _TEXTS:
            yield text_part(text)
        case list():
            yield from (each for n, p in enumerate(part) for each in _parts(p, f"{field}[{n}]"))
        case {"type": "image_url" | "input_image", "image_url": {"url": str(data)} | str(data)} | {
            "type": "image",
            "source": {"data": str(data)} | {"url": str(data)},
        }:
            yield sent_image(data, field)
        case {"type": "image" | "image_url" | "input_image"}:  # such as one that names a file's id
            yield sent_image("no:data", field)
        case {"type": "tool_reference", "tool_name": str(name)}:
            yield text_part(f"The tool {name} can now be called.")
        case {"type": "search_result" | "compaction", "content": str() | list() as content}:
            yield from _headed(part, _parts(content, f"{field}.content"))
        case {"type": "document", "source": {"type": "content", "content": content}}:
            yield from _headed(part, _parts(content, f"{field}.source.content"))
        case _ if (content := _text_of_file(part)) is not None:
            about = part["file"] if part["type"] == "file" else part
            yield from _headed(about, [text_part(content)])
        case {"type": str(kind)} if _OF_HOSTED_TOOLS.fullmatch(kind):
            yield text_part(as_line(part))
        case _:
            yield unreadable(str(part.get("type") if isinstance(part, dict) else part), field)


def _headed(part: Json, body: Iterable[Json]) -> Iterator[Json]:
    headings = (part.get(key) for key in ("title", "filename", "source", "context"))
    yield from (text_part(text) for text in headings if text and isinstance(text, str))
    yield from body


def _text_of_file(part: Any) -> str | None:
    match part:
        case {"type": "document", "source": {"type": "text", "data": str(text)}}:
            return text
        case {"type": "document", "source": {"media_type": str(media), "data": str(data)}}:
            pass
        case {"type": "file", "file": {"file_data": str(url)}} | {
            "type": "input_file",
            "file_data": str(url),
        }:
            header, _, data = url.rpartition(",")  # of a data URL; or it is bare base64
            media = header.removeprefix("data:")
        case _:
            return None
    with contextlib.suppress(ValueError, OutriderError):
        content = base64.b64decode(data)
        if _TEXT_MEDIA.match(media):
            return read_stream(io.BytesIO(content), "A file in a request")
        if b"\0" not in content and not content.startswith(b"%PDF"):  # it may be source code
            return content.decode("utf-8-sig")
    return None


def _readable(value: Any) -> Any:
    if isinstance(value, dict):
        return {k: _readable(v) for k, v in value.items() if not _MEANS_NOTHING.fullmatch(k)}
    if isinstance(value, list):
        return list(map(_readable, value))
    return _BASE64.sub("…", value) if isinstance(value, str) else value
