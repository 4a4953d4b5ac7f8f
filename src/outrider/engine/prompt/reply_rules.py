"""What a request's answer is held to, and how it is split, given its prompt, format and tools."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from outrider.chat.replies.parts import Phase
from outrider.chat.replies.tools import Tools
from outrider.chat.tokenizer import ChatTokenizer
from outrider.engine.answer.text import Splitting
from outrider.errors import OutriderError, about

_END = 12  # tokens of a prompt that show whether it has opened or closed a thought
_LONGEST_GRAMMAR = 1_000_000  # characters

Format = Mapping[str, Any]


class ReplyRules(NamedTuple):
    format: Format | None
    splitting: Splitting | None = None


@about("response_format")
def reply_rules(
    tokenizer: ChatTokenizer,
    prompt: Sequence[int],
    begun: str | None,
    format: Format | None,
    tools: Tools | None,
) -> ReplyRules:
    """`begun` is the chat's last message, if the model is to go on with it."""
    dialect, thinking = tokenizer.dialect, tokenizer.dialect.thinking
    form = dialect.calls if tools and (tools.callable or tools.forbidden) else None
    if begun and format and format["type"] != "lark":
        raise OutriderError("response_format describes a whole answer, and cannot continue one.")
    if not (thinking or form):
        return ReplyRules(format)
    from outrider.chat.replies.reader import ReplyReader  # slow to import

    end = b"".join(map(tokenizer.spelt_bytes, prompt[-_END:])).decode(errors="replace")
    phase = dialect.phase(end, begun)
    is_lark = format is not None and format["type"] == "lark"
    if form and is_lark:
        raise OutriderError("response_format cannot be a Lark grammar where there are tools.")
    is_json = format is not None and not is_lark
    if form or (is_json and phase in (Phase.MAY_THINK, Phase.THINKING)):
        from outrider.chat.replies.grammar import reply_grammar
        from outrider.sampling.grammar import schema_of

        schema = schema_of(format) if format else None
        with about("tools"):
            lark = reply_grammar(thinking, phase, form, tools, schema)
            if len(lark) > _LONGEST_GRAMMAR:
                raise OutriderError(
                    f"tools: their grammar is over {_LONGEST_GRAMMAR:,} characters."
                )
        format = {"type": "reply", "grammar": lark}
    reader = ReplyReader(thinking, phase, form, tools.callable if tools else None)
    marks = tokenizer.marks(with_calls=form is not None)
    if form or is_json:
        return ReplyRules(format, Splitting(reader, marks, "content"))
    return ReplyRules(
        format, Splitting(reader, marks, "written" if dialect.writes_think_tags else "tagged")
    )
