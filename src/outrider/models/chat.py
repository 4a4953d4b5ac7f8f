"""Chat templates, rendered as `transformers` renders them."""

import functools
import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import TYPE_CHECKING, Any, NoReturn

from outrider.errors import OutriderError, first_line

if TYPE_CHECKING:
    import jinja2

Message = Mapping[str, Any]
Variables = Mapping[str, Any]  # for a template, such as `tools` or `enable_thinking`


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        self._source = source
        self._special_tokens = special_tokens

    def render(self, messages: Sequence[Message], variables: Variables) -> str:
        """Write the conversation, up to where the assistant's answer begins."""
        for number, message in enumerate(messages, 1):
            if not isinstance(message, Mapping) or not all(
                isinstance(message.get(key), str) for key in ("role", "content")
            ):
                raise OutriderError(f'Message {number} needs a "role" and a "content", as text.')
        try:
            given = {"add_generation_prompt": True, **self._special_tokens, **variables}
            return self._template.render(given | {"messages": messages})
        except Exception as error:  # a template is a program, and can fail in any way
            raise OutriderError(f"The chat template failed: {first_line(error)}.") from error

    @functools.cached_property
    def _template(self) -> "jinja2.Template":
        from jinja2.sandbox import ImmutableSandboxedEnvironment

        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        # Jinja's own tojson escapes HTML, which models were not trained on.
        environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
        environment.globals["raise_exception"] = _refuse
        environment.globals["strftime_now"] = lambda form: datetime.now().strftime(form)
        return environment.from_string(self._source)


def _refuse(reason: str) -> NoReturn:
    raise ValueError(reason)
