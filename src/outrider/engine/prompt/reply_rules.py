"""What a request's answer is held to, and how it is split, given its prompt, format and tools."""

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from outrider.chat.replies.parts import Phase
from outrider.chat.replies.tools import Tools, is_free_text
from outrider.chat.tokenizer import ChatTokenizer
from outrider.engine.answer.text import Splitting
from outrider.errors import OutriderError, about

if TYPE_CHECKING:
    from outrider.chat.replies.grammar import ReplyShape
    from outrider.sampling.grammar import Matcher

_END = 12  # tokens of a prompt that show whether it has opened or closed a thought
_LONGEST_GRAMMAR = 1_000_000  # characters

Format = Mapping[str, Any]


class ReplyRules(NamedTuple):
    format: Format | None
    splitting: Splitting | None = None
    is_thinking: bool = False  # whether the prompt has opened a thought
    # As `ThoughtEnding`'s `may_end`, or None if the reply may end anywhere.
    may_end_in: Callable[[str, bool], bool] | None = None


@about("response_format")
def reply_rules(
    tokenizer: ChatTokenizer,
    prompt: Sequence[int],
    begun: str | None,
    format: Format | None,
    tools: Tools,
    compiled: Callable[[Format, Collection[str]], "Matcher"],
) -> ReplyRules:
    """`begun` is the chat's last message, if the model is to go on with it.

    `compiled` makes a matcher for a format, in which these special tokens count as their spellings.
    """
    dialect, thinking = tokenizer.dialect, tokenizer.dialect.thinking
    form = dialect.calls if tools.callable or tools.forbidden else None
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
    is_free = is_free_text(format, tools)
    reader = ReplyReader(thinking, phase, form, tools.callable, is_free)
    marks, is_thinking = tokenizer.marks(with_calls=form is not None), phase is Phase.THINKING
    if not (form or is_json):
        splitting = Splitting(reader, marks, "written" if dialect.writes_think_tags else "tagged")
        return ReplyRules(format, splitting, is_thinking)
    if not (form or phase in (Phase.MAY_THINK, Phase.THINKING)):
        return ReplyRules(format, Splitting(reader, marks, "content"))
    from outrider.chat.replies.grammar import ReplyShape
    from outrider.sampling.grammar import schema_of

    def may_end_in(text: str, is_thought: bool) -> bool:
        """It may if it ends with calls that fit their tools, or with none and no answer is due."""
        if not (calls := reader.last_calls(text).strip()):
            return is_free or not is_thought
        required = dataclasses.replace(tools, required=True)
        only_calls = ReplyShape(None, Phase.HAS_THOUGHT, dialect.calls, required, None)
        matcher = compiled(_reply_format(only_calls), marks)
        return matcher.accepts(calls) or matcher.accepts(f" {calls}")

    answer = schema_of(format) if format else None
    format = _reply_format(ReplyShape(thinking, phase, dialect.calls, tools, answer))
    return ReplyRules(format, Splitting(reader, marks, "content"), is_thinking, may_end_in)


@about("tools")
def _reply_format(shape: "ReplyShape") -> Format:
    from outrider.chat.replies.grammar import reply_grammar  # slow to import

    if len(lark := reply_grammar(shape)) > _LONGEST_GRAMMAR:
        raise OutriderError(f"tools: their grammar is over {_LONGEST_GRAMMAR:,} characters.")
    return {"type": "reply", "grammar": lark}
