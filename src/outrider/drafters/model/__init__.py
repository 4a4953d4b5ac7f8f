"""Guesses from a smaller model, or from part of the target."""

from outrider.drafters.model.drafter import DraftModel

__all__ = ["DraftModel"]
