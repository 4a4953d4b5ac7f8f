"""The part of `Drafter` with which it learns from earlier text. By default it learns nothing."""

from collections.abc import Sequence


class Remembering:
    def observe(self, tokens: Sequence[int]) -> None:
        """Learn from text that may come again, such as an answer to a request without a salt."""

    def observe_privately(self, tokens: Sequence[int], salt: str) -> None:
        """Learn from an answer that only texts with the same salt may profit from."""

    def observe_for_all(self, tokens: Sequence[int]) -> None:
        """Learn from text that the user has supplied, for requests with any salt or none."""
        self.observe(tokens)

    def is_from_memory(self, source: str) -> bool:
        """Tell whether a guess from this source may give away another request's text."""
        return type(self).observe is not Remembering.observe

    def forget(self) -> None:
        """Drop all that was learned from earlier text."""
