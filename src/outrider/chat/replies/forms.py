"""The table of forms. Reading a reply, its grammar and writing past calls all follow from it."""

from typing import NamedTuple

from outrider.chat.replies.varying import varying
from outrider.chat.template import THINK, THOUGHT

# These stand for a tool's name, a parameter's name and a call's id.
NAME, KEY, ID = "\0name\0", "\0key\0", "\0id\0"
ID_PATTERN = "[a-zA-Z0-9]{9}"  # Mistral's models and templates take no other ids


class Thinking(NamedTuple):
    """In some families a reply is several messages, each with a header that says whom it is for.

    There `open` is the header of a thought, `close` ends any message, and the other fields are set.
    """

    open: str
    close: str
    answer: str = ""  # the header of a message to the user
    any_header: str = ""  # a pattern
    preamble: str = ""  # the header of what the model says before a call, if that has its own


class Bracketed(NamedTuple):
    """Arguments that are one value, as in JSON."""

    brackets: str
    assign: str
    comma: str
    quote: str
    bare_key: str = ""  # a pattern for the arguments' names that need no quotes


class Tagged(NamedTuple):
    """Arguments that each stand between tags. Strings have no quotes, and other values are JSON."""

    start: str
    end: str


JSON = Bracketed("{}", ": ", ", ", '"')
PYTHON = Bracketed("()", "=", ", ", '"', r"""[^\s=,)\]}"']([^=\n]*[^=\s])?""")
# One of Gemma's keys may hold colons, as `12:30` does. It ends at the last before its value.
BEFORE_COLON, BETWEEN_COLONS = r"""[^\s:,)\]}"][^:\n]*""", r"[^:,{}\[\]<\n]*"
_GEMMAS_KEY = f"{BEFORE_COLON}(:{BETWEEN_COLONS})*"
GEMMA = Bracketed("{}", ":", ",", '<|"|>', _GEMMAS_KEY)  # its strings have no escapes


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
    # True if a call can only open an answer. Until its head is complete, it may be plain JSON.
    only_at_start: bool = False
    exact: bool = True  # False if we do not know where the model puts blanks


_CONTENT_TYPE = r"( ?<\|constrain\|> ?[a-zA-Z_]{1,20}| json| code)?"  # in gpt-oss's headers

THINK_TAGS = Thinking(THINK, THOUGHT)
THINKING = (
    Thinking("<|channel>thought\n", "<channel|>"),  # Gemma 4
    Thinking(  # gpt-oss
        "<|channel|>analysis<|message|>",
        "<|end|><|start|>assistant",
        f"<|channel|>{varying('final', 'final|commentary')}{varying('', _CONTENT_TYPE)}<|message|>",
        r"(?: to=[^\s<]{1,150} ?)?<\|channel\|>[^\n]{0,200}?<\|message\|>",
        "<|channel|>commentary<|message|>",
    ),
    Thinking(  # Muse Glimmer
        " to=self<|message|>",
        "<|eom|><|start|>assistant",
        " to=user<|message|>",
        r" ?to=[^\s<]{1,150}<\|message\|>",
    ),
    Thinking("[THINK]", "[/THINK]"),  # Mistral
    THINK_TAGS,
)

OBJECT_HEAD = f'{{"name": "{NAME}", "arguments": '
_GAP = varying(" ", " ?")
_HEAD = f'{{"name":{_GAP}"{NAME}",{_GAP}"arguments":{_GAP}'  # the same, with or without its blanks
_OPEN, _CLOSE = "<tool_call>", "</tool_call>"
_CHANNEL = f"<|channel|>{varying('commentary', 'commentary|analysis')}"
_ID_MARK = varying(f"[CALL_ID]{ID}", rf"(\[CALL_ID\]{ID_PATTERN})?")
_ID_MEMBER = varying(f', "id": "{ID}"', f'(, ?"id": ?"{ID_PATTERN}")?')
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
    "mistral3.2": CallForm("[TOOL_CALLS]", f"{NAME}{_ID_MARK}[ARGS]", JSON, between="[TOOL_CALLS]"),
    "nemo": CallForm(
        "[TOOL_CALLS]",
        _HEAD,
        JSON,
        tail=f"{_ID_MEMBER}}}",
        between=", ",
        lead=f"{varying('', ' ?')}[",
        closing="]",
    ),
    "lfm": CallForm(
        "<|tool_call_start|>", NAME, PYTHON, between=", ", lead="[", closing="]<|tool_call_end|>"
    ),
    "gpt-oss": CallForm(
        "",
        f"{_CHANNEL} to=functions.{NAME}{varying(' <|constrain|>json', _CONTENT_TYPE)}<|message|>",
        JSON,
        other_head=f" to=functions.{NAME}{_CHANNEL}{varying(' json', _CONTENT_TYPE)}<|message|>",
    ),
    "muse": CallForm(
        "",
        f' to={NAME}<|message|><atem:function_calls>\n<atem:invoke name="{NAME}">\n',
        Tagged(f'<atem:parameter name="{KEY}">', "</atem:parameter>\n"),
        tail="</atem:invoke>\n</atem:function_calls>",
        between="<|eom|><|start|>assistant",
    ),
    "hermes": CallForm(_OPEN, f"\n{_HEAD}", JSON, f"}}\n{_CLOSE}", f"\n{_OPEN}"),
    "llama3": CallForm(
        "{",
        f'"name": "{NAME}", "parameters": ',
        JSON,
        tail="}",
        other_head=f'"type": "function", "name": "{NAME}", "parameters": ',
        only_at_start=True,
    ),
    # SmolLM2's. A model whose template knows no tools is taught this one.
    "list": CallForm(_OPEN, _HEAD, JSON, "}", ", ", lead="[", closing=f"]{_CLOSE}"),
}

# What a template writes, in a chat with tools and a call, that gives its form away. The first
# that is found counts.
SIGNS = {
    f"{_OPEN}\n<function=": "qwen3.5",
    "</arg_key><arg_value>": "glm",
    "</arg_key>\n<arg_value>": "glm4.5",
    "<|tool_call>call:": "gemma4",
    f"[TOOL_CALLS]{NAME}[ARGS]": "mistral",
    f"[TOOL_CALLS]{NAME}[CALL_ID]": "mistral3.2",
    '[TOOL_CALLS][{"name"': "nemo",
    '[TOOL_CALLS] [{"name"': "nemo",  # Mistral 7B's
    "<|tool_call_start|>": "lfm",
    " to=functions.": "gpt-oss",
    "<atem:invoke": "muse",
    _OPEN: "hermes",
    '{"name": function name': "llama3",
}
CALL_ENDS = ("<|call|>", "<|tool_response>")  # tokens that end an answer, whatever a config says
