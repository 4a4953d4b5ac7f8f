"""Drafters guess the next tokens. One can only propose, so a wrong one costs time, never text."""

from outrider.decoding.drafter import Ask, ExtraRows, Guess, Review, Text
from outrider.drafters.eagle import Eagle
from outrider.drafters.lookahead import Lookahead
from outrider.drafters.lookup import Lookup
from outrider.drafters.medusa import Medusa
from outrider.drafters.model import DraftModel
from outrider.drafters.protocol import Drafter, Target
from outrider.drafters.recycle import Recycle
from outrider.drafters.registry import drafter_class, parse_drafter
from outrider.drafters.self_draft import SelfDraft

__all__ = [
    "Ask",
    "DraftModel",
    "Drafter",
    "Eagle",
    "ExtraRows",
    "Guess",
    "Lookahead",
    "Lookup",
    "Medusa",
    "Recycle",
    "Review",
    "SelfDraft",
    "Target",
    "Text",
    "drafter_class",
    "parse_drafter",
]
