"""The table of forms. Reading a reply, its grammar and writing past calls all follow from it."""

from typing import NamedTuple

from outrider.chat.template import THINK, THOUGHT

NAME, KEY = "\0name\0", "\0key\0"  # stand for a tool's name and a parameter's


class Thinking(NamedTuple):
    open: str
    close: str
    answer: str = ""  # begins the answer, in families that address each part to a channel


class Bracketed(NamedTuple):
    """Arguments that are one value, as in JSON."""

    brackets: str
    assign: str
    comma: str
    quote: str


class Tagged(NamedTuple):
    """Arguments that each stand between tags. Strings have no quotes, and other values are JSON."""

    start: str
    end: str


JSON = Bracketed("{}", ": ", ", ", '"')
PYTHON = Bracketed("()", "=", ", ", '"')
GEMMA = Bracketed("{}", ":", ",", '<|"|>')  # with bare keys, and no escapes in a string


class CallForm(NamedTuple):
    """Calls are `trigger lead call (between call)* closing`. A call is `head arguments tail`."""

    trigger: str
    head: str
    arguments: Bracketed | Tagged
    tail: str = ""
    between: str | None = None  # None if an answer holds only one call
    lead: str = ""
    closing: str = ""
    other_head: str | None = None  # that the family also writes
    only_at_start: bool = (
        False  # no text may come first, and only the whole head tells it from JSON
    )
    exact: bool = True  # False if we do not know where the model puts blanks


THINK_TAGS = Thinking(THINK, THOUGHT)
THINKING = (
    Thinking("<|channel>thought\n", "<channel|>"),  # Gemma 4
    Thinking(  # gpt-oss
        "<|channel|>analysis<|message|>", "<|end|><|start|>assistant", "<|channel|>final<|message|>"
    ),
    Thinking(" to=self<|message|>", "<|eom|><|start|>assistant", " to=user<|message|>"),  # Muse
    Thinking("[THINK]", "[/THINK]"),  # Mistral
    THINK_TAGS,
)

OBJECT_HEAD = f'{{"name": "{NAME}", "arguments": '
_OPEN, _CLOSE = "<tool_call>", "</tool_call>"
CALL_FORMS = {
    "qwen3.5": CallForm(
        _OPEN,
        f"\n<function={NAME}>\n",
        Tagged(f"<parameter={KEY}>\n", "\n</parameter>\n"),
        tail=f"</function>\n{_CLOSE}",
        between=f"\n{_OPEN}",
    ),
    "glm": CallForm(
        _OPEN,
        NAME,
        Tagged(f"<arg_key>{KEY}</arg_key><arg_value>", "</arg_value>"),
        tail=_CLOSE,
        between=_OPEN,
    ),
    "glm4.5": CallForm(
        _OPEN,
        f"{NAME}\n",
        Tagged(f"<arg_key>{KEY}</arg_key>\n<arg_value>", "</arg_value>\n"),
        tail=_CLOSE,
        between=f"\n{_OPEN}",
    ),
    "gemma4": CallForm("<|tool_call>", f"call:{NAME}", GEMMA, "<tool_call|>", "<|tool_call>"),
    "mistral": CallForm("[TOOL_CALLS]", f"{NAME}[ARGS]", JSON, between="[TOOL_CALLS]"),
    "lfm": CallForm(
        "<|tool_call_start|>", NAME, PYTHON, between=", ", lead="[", closing="]<|tool_call_end|>"
    ),
    "gpt-oss": CallForm(
        "",
        f"<|channel|>commentary to=functions.{NAME} <|constrain|>json<|message|>",
        JSON,
        other_head=f" to=functions.{NAME}<|channel|>commentary json<|message|>",
    ),
    "muse": CallForm(
        "",
        f' to={NAME}<|message|><atem:function_calls>\n<atem:invoke name="{NAME}">\n',
        Tagged(f'<atem:parameter name="{KEY}">', "</atem:parameter>\n"),
        tail="</atem:invoke>\n</atem:function_calls>",
        between="<|eom|><|start|>assistant",
    ),
    "hermes": CallForm(_OPEN, f"\n{OBJECT_HEAD}", JSON, f"}}\n{_CLOSE}", f"\n{_OPEN}"),
    "llama3": CallForm(
        "{",
        f'"name": "{NAME}", "parameters": ',
        JSON,
        tail="}",
        other_head=f'"type": "function", "name": "{NAME}", "parameters": ',
        only_at_start=True,
    ),
    # SmolLM2's. A model whose template knows no tools is taught this one.
    "list": CallForm(_OPEN, OBJECT_HEAD, JSON, "}", ", ", lead="[", closing=f"]{_CLOSE}"),
}

# What a template writes, in a chat with tools and a call, that gives its form away. The first
# that is found counts.
SIGNS = {
    f"{_OPEN}\n<function=": "qwen3.5",
    "</arg_key><arg_value>": "glm",
    "</arg_key>\n<arg_value>": "glm4.5",
    "<|tool_call>call:": "gemma4",
    f"[TOOL_CALLS]{NAME}[ARGS]": "mistral",
    "<|tool_call_start|>": "lfm",
    " to=functions.": "gpt-oss",
    "<atem:invoke": "muse",
    _OPEN: "hermes",
    '{"name": function name': "llama3",
}
CALL_ENDS = ("<|call|>", "<|tool_response>")  # tokens that end an answer, whatever a config says
