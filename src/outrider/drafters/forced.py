"""`grammar`: text that a request's format leaves no choice about, such as the keys of a schema."""

from outrider.drafters.protocol import Drafter
from outrider.speculation.drafter import Guess, Text


class Forced(Drafter):
    """Joins the drafters of every request that has a `response_format`, unless there are none."""

    name = "grammar"

    def guess(self, text: Text, path: tuple[int, ...]) -> list[Guess]:
        if text.grammar is None or (token := text.grammar.forced(path)) is None:
            return []
        # The last token of forced text may yet merge with what the target writes next.
        return [Guess(token, 1.0 if text.grammar.allowed(path).sum() == 1 else 0.6)]
