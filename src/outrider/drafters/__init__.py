"""Drafters guess the next tokens. One can only propose, so a wrong one costs time, never text."""

from outrider.decoding.drafter import Ask, Guess, Text
from outrider.drafters.lookup import Lookup
from outrider.drafters.model import DraftModel
from outrider.drafters.protocol import Drafter, Target

__all__ = ["Ask", "DraftModel", "Drafter", "Guess", "Lookup", "Target", "Text"]
