"""Drafters guess the next tokens. One can only propose, so a wrong one costs time, never text."""

from outrider.drafters.learned.assistant import Assistant
from outrider.drafters.learned.dflash import DFlash
from outrider.drafters.learned.eagle import Eagle
from outrider.drafters.learned.medusa import Medusa
from outrider.drafters.learned.mtp import Mtp
from outrider.drafters.lookahead import Lookahead
from outrider.drafters.lookup import Lookup
from outrider.drafters.model import DraftModel
from outrider.drafters.model.self_draft import SelfDraft
from outrider.drafters.protocol import Drafter, Target
from outrider.drafters.recycle import Recycle
from outrider.drafters.registry import drafter_class, parse_drafter
from outrider.speculation.drafter import Ask, Guess, Review, Subtree, Text
from outrider.speculation.planner.extra_rows import ExtraRows

__all__ = [
    "Ask",
    "Assistant",
    "DFlash",
    "DraftModel",
    "Drafter",
    "Eagle",
    "ExtraRows",
    "Guess",
    "Lookahead",
    "Lookup",
    "Medusa",
    "Mtp",
    "Recycle",
    "Review",
    "SelfDraft",
    "Subtree",
    "Target",
    "Text",
    "drafter_class",
    "parse_drafter",
]
