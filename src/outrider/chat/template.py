"""Chat templates, found and rendered as `transformers` does it."""

import datetime
import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from outrider.errors import OutriderError, first_line
from outrider.files.config import Config
from outrider.files.text import read_text
from outrider.models.file_names import TOOL_TEMPLATE_FILE
from outrider.models.model import PathName

Message = Mapping[str, Any]
Variables = Mapping[str, Any]  # for a template, such as `tools` or `enable_thinking`

THINK, THOUGHT = "<think>", "</think>"
GREETING: list[Message] = [{"role": "user", "content": "Good morning"}]  # to try a template on

CONTINUE = "continue_final_message"  # a variable: the last message is left open, to be continued

_END_OF_BEGUN = "\0end of the message\0"
_SPLITS_A_TAG = "\ue000\ue001"  # private characters, which pass through `tojson` unchanged
_SWITCHES = ("enable_thinking", "thinking")  # Qwen's and SmolLM3's; DeepSeek's and Granite's
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")


def pinned(date: datetime.date) -> Variables:
    """Return the variable that makes a template take this date for today."""
    return {"strftime_now": date.strftime}


class ChatTemplate:
    """A model's template for chats, and maybe another for chats with tools."""

    def __init__(
        self,
        sources: Mapping[str, str],
        special_tokens: Mapping[str, str],
        think: bool | None = None,
        date: datetime.date | None = None,
    ) -> None:
        self._sources, self._think = sources, think
        self._defaults: dict[str, Any] = {"tools": None, "documents": None, **special_tokens}
        self._defaults |= {"add_generation_prompt": True, **(pinned(date) if date else {})}

    @property
    def source(self) -> str | None:
        return self._sources.get("default") or self._sources.get("tool_use")

    def standalone_sources(self) -> dict[str, str]:
        """Return each template by name, with the choice of thinking written into it."""
        if self._think is None:
            return dict(self._sources)
        unset = " and ".join(f"{name} is undefined" for name in _SWITCHES)
        settings = "".join(f"{{% set {name} = {self._think} %}}" for name in _SWITCHES)
        opening = f"{{% if {unset} %}}{settings}{{% endif %}}\n"  # Jinja drops this line end
        return {name: opening + source for name, source in self._sources.items()}

    def render(self, messages: Sequence[Message], variables: Variables | None = None) -> str:
        """Write the conversation, up to where the assistant's answer begins."""
        given = dict(variables or {})
        think = next((given[name] for name in _SWITCHES if name in given), self._think)
        given = self._defaults | ({} if think is None else dict.fromkeys(_SWITCHES, think)) | given
        source = self._source_for(given["tools"])
        conversation = [normalised(message, number) for number, message in enumerate(messages, 1)]
        if continuing := given.pop(CONTINUE, False):
            last = conversation[-1]
            conversation[-1] = {**last, "content": last.get("content", "") + _END_OF_BEGUN}
            given["add_generation_prompt"] = False
        if given["tools"] is None and _needs_tools(source):
            given["tools"] = []
        if _needs_reasoning(source):
            conversation = list(map(_with_reasoning, conversation))
        if _needs_parts(source):
            conversation = list(map(_in_parts, conversation))
        try:
            text = _rendered(source, given | {"messages": conversation})
        except OutriderError:
            # A template may look for tags in a message, and refuse it for what it finds.
            hidden = list(map(_with_tags_hidden, conversation))
            if hidden == conversation:
                raise
            text = _rendered(source, given | {"messages": hidden}).replace(_SPLITS_A_TAG, "")
        if continuing:
            if _END_OF_BEGUN not in text:
                raise OutriderError("The chat template drops the message that is to be continued.")
            return text.rpartition(_END_OF_BEGUN)[0]
        if think is False and text.rstrip().endswith(THINK):  # a template with no switch
            return f"{text}\n{THOUGHT}\n\n"
        return text

    def attempt(self, messages: Sequence[Message], **variables: Any) -> str:
        """Render a sample chat, to see what the template does. Return nothing if it fails."""
        try:
            return self.render(messages, variables)
        except OutriderError:
            return ""

    def with_parts(self, parts: Sequence[Mapping[str, str]]) -> str:
        """As `attempt`, for one message of a user's whose parts the template gets as they are."""
        try:
            chat = {"messages": [{"role": "user", "content": parts}]}
            return _rendered(self._source_for(None), self._defaults | chat)
        except OutriderError:
            return ""

    def problem(self, messages: Sequence[Message] = GREETING) -> str | None:
        """Say why a chat cannot be rendered, if there is a template and it cannot."""
        try:
            if self.source:
                self.render(messages)
        except OutriderError as error:
            return str(error)
        return None

    def can_switch_thinking(self) -> bool:
        on, off = (self.attempt(GREETING, enable_thinking=think) for think in (True, False))
        return on != off

    def _source_for(self, tools: object) -> str:
        source = self._sources.get("tool_use") if tools is not None else None
        if not (source := source or self.source):
            raise OutriderError(
                "The model has no chat template. Give the prompt as plain text, "
                "or supply a chat_template."
            )
        return source


def fields_of(given: object) -> Mapping[str, Any]:
    """Read a message or a part that may be anything. `normalised` refuses a wrong one later."""
    return given if isinstance(given, Mapping) else {}


def normalised(message: Message, number: int) -> Message:
    fields = {key: value for key, value in fields_of(message).items() if value is not None}
    content = fields.get("content", "" if fields.get("tool_calls") else None)
    if isinstance(content, list):
        content = fields["content"] = "\n".join(_text_of(part, number) for part in content)
    if not isinstance(fields.get("role"), str) or not isinstance(content, str):
        raise OutriderError(f'Message {number} needs a "role" and a "content", as text.')
    if reasoning := [fields[key] for key in REASONING_KEYS if key in fields]:
        fields = {"thinking": reasoning[0], **fields, "reasoning_content": reasoning[0]}
    return fields


def _text_of(part: object, number: int) -> str:
    fields = fields_of(part)
    if (kind := fields.get("type", "text")) != "text":
        raise OutriderError(
            f"Message {number} has a part of type {str(kind)[:40]!r}. Only text can be read."
        )
    if not isinstance(text := fields.get("text"), str):
        raise OutriderError(f'Each part of message {number} needs a "text".')
    return text


def _in_parts(message: Message) -> Message:
    return {**message, "content": [{"type": "text", "text": message.get("content", "")}]}


def _with_tags_hidden(message: Message) -> Message:
    texts = {key: message.get(key) for key in ("content", *REASONING_KEYS)}
    hidden = {
        k: v.replace("<", f"<{_SPLITS_A_TAG}") for k, v in texts.items() if isinstance(v, str)
    }
    return {**message, **hidden}


def _with_reasoning(message: Message) -> Message:
    return {"reasoning_content": "", **message} if message["role"] == "assistant" else message


@functools.lru_cache(16)
def _needs_parts(source: str) -> bool:
    """Some multimodal models' templates read only a list of parts, and drop plain text."""
    return not _greets(source, GREETING) and _greets(source, [_in_parts(GREETING[0])])


@functools.lru_cache(16)
def _needs_tools(source: str) -> bool:
    """A template that is meant only for chats with tools may fail without a list of them."""
    return not _greets(source, GREETING) and _greets(source, GREETING, tools=[])


@functools.lru_cache(16)
def _needs_reasoning(source: str) -> bool:
    chat = [*GREETING, {"role": "assistant", "content": "."}, *GREETING]
    return not _greets(source, chat) and _greets(source, list(map(_with_reasoning, chat)))


def _greets(source: str, messages: Sequence[Message], tools: list[Any] | None = None) -> bool:
    variables = {"messages": messages, "tools": tools, "bos_token": "", "eos_token": ""}
    try:
        return GREETING[0]["content"] in _rendered(source, variables)
    except OutriderError:
        return False


def _rendered(source: str, variables: Variables) -> str:
    from outrider.chat.jinja import compiled  # slow to import

    try:
        return compiled(source).render(variables)
    except Exception as error:  # a template is a program, and can fail in any way
        raise OutriderError(f"The chat template failed: {first_line(error)}.") from error


def template_sources(chosen: PathName | None, config: Config) -> dict[str, str]:
    """Return the templates by name: the user's choice, or those beside a tokenizer's `config`."""
    if chosen is not None:
        is_template = isinstance(chosen, str) and ("{{" in chosen or "{%" in chosen)
        return {"default": str(chosen) if is_template else read_text(Path(chosen))}
    folder = config.path.parent
    files = {"default": folder / "chat_template.jinja", "tool_use": folder / TOOL_TEMPLATE_FILE}
    own_files = {
        name: read_text(file, "utf-8-sig") for name, file in files.items() if file.exists()
    }
    if "default" in own_files:
        return own_files
    listed = _listed(config) or _listed(Config.read(folder / "chat_template.json", optional=True))
    return listed | own_files


def _listed(config: Config) -> dict[str, str]:
    found = config.get("chat_template")
    if isinstance(found, list):
        found = {str(e.get("name")): e.get("template") for e in found if isinstance(e, dict)}
    named = found if isinstance(found, dict) else {"default": found}
    return {n: s for n, s in named.items() if n in ("default", "tool_use") and isinstance(s, str)}
