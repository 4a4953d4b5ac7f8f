"""Guesses from earlier text."""

from outrider.drafters.lookup.drafter import Lookup

__all__ = ["Lookup"]
