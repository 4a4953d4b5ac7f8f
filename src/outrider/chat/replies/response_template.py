"""A form from the `response_template` that a model's tokenizer_config.json may have.

That is `transformers`' description of a reply: fields that open and close at a text or a pattern.
We take a pattern only if it is plain text, apart from blanks and its named groups.
"""

import re
from collections.abc import Mapping
from typing import Any

from outrider.chat.replies.forms import (
    GEMMA,
    JSON,
    KEY,
    NAME,
    OBJECT_HEAD,
    CallForm,
    Tagged,
    Thinking,
)

_VALUE = "\0value\0"
_GROUPS = {"name": NAME, "key": KEY, "value": _VALUE}


def thinking_in(template: Mapping[str, Any]) -> Thinking | None:
    for name in ("thinking", "reasoning_content", "reasoning"):
        field = _field(template, name)
        if (opening := _anchor(field, "open")) and (closing := _anchor(field, "close")):
            return Thinking(opening, closing)
    return None


def call_form_in(template: Mapping[str, Any]) -> CallForm | None:
    field = _field(template, "tool_calls")
    opening, closing = _anchor(field, "open"), _anchor(field, "close")
    if not opening or closing is None or opening.startswith(NAME):
        return None
    # The trigger is the first tag.
    trigger = re.split(rf"(?<=[>\]])|{NAME}", opening, maxsplit=1)[0]
    head, between = opening[len(trigger) :], trigger if field.get("repeats") else None
    form = CallForm(trigger, head, JSON, closing, between, exact=False)
    match field:
        case {"content": "json", "transform_each": True} if NAME not in head:
            listed = form._replace(lead=f"{head}[", between=", ", closing=f"]{closing}")
            return listed._replace(head=OBJECT_HEAD, tail="}")
        case {"content": "json"} if NAME not in head:
            return form._replace(head=head + OBJECT_HEAD, tail="}" + closing)
        case {"content": "json", "content_args": {"string_delims": [[GEMMA.quote, GEMMA.quote]]}}:
            return form._replace(arguments=GEMMA)
        case {"content": "json"}:
            return form
        case {"content": "xml-inline", "content_args": {"tag_pattern": str(pattern)}} if (
            NAME in head
        ):
            start, _, end = (_plain(pattern, blank="\n") or "").partition(_VALUE)
            return form._replace(arguments=Tagged(start, end)) if KEY in start and end else None
    return None


def _field(template: Mapping[str, Any], name: str) -> Mapping[str, Any]:
    match template.get("fields"):
        case dict(fields) if isinstance(fields.get(name), dict):
            return dict(fields[name])
    return {}


def _anchor(field: Mapping[str, Any], side: str) -> str | None:
    match field.get(side), field.get(f"{side}_pattern"):
        case (str(text) | [str(text), *_], _):
            return text
        case _, str(pattern):
            return _plain(pattern)
    return None


def _plain(pattern: str, blank: str = "") -> str | None:
    """Return the text that a pattern matches, with `blank` where it allows any blanks."""
    text = re.sub(r"\(\?P<(name|key|value)>[^()]*\)", lambda found: _GROUPS[found[1]], pattern)
    text = text.replace(r"\s*", blank).replace(r"\n", "\n")
    if re.search(r"[][(){}*+?.|^$]|\\", re.sub(r"\\\W", "", text)):
        return None
    return re.sub(r"\\(\W)", r"\1", text)
