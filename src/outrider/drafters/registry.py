"""Drafters by name: ours, and those that packages register in the group `outrider.drafters`."""

import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING

from outrider.drafters.forms import Form
from outrider.drafters.learned.assistant import Assistant
from outrider.drafters.learned.dflash import DFlash
from outrider.drafters.learned.eagle import Eagle
from outrider.drafters.learned.medusa import Medusa
from outrider.drafters.learned.mtp import Mtp
from outrider.drafters.lookahead import Lookahead
from outrider.drafters.lookup import Lookup
from outrider.drafters.model import DraftModel
from outrider.drafters.model.self_draft import SelfDraft
from outrider.drafters.protocol import Drafter
from outrider.drafters.recycle import Recycle
from outrider.errors import OutriderError, first_line

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

_LEARNED = (Medusa, Eagle, Mtp, Assistant, DFlash)
DRAFTERS: dict[str, type[Drafter]] = {
    kind.name: kind for kind in (Lookup, Recycle, Lookahead, SelfDraft, DraftModel, *_LEARNED)
}


@functools.cache
def _registered() -> Mapping[str, "EntryPoint"]:
    from importlib.metadata import entry_points

    found = entry_points(group="outrider.drafters")
    return {point.name: point for point in found if point.name not in ("auto", "none", *DRAFTERS)}


def known_drafters(options: bool = False) -> list[str]:
    """Name every drafter. Another package's is listed without being imported."""
    ours = (
        kind.usage() if options else kind.usage().partition("(")[0] for kind in DRAFTERS.values()
    )
    return ["auto", "none", *ours, *_registered()]


def drafter_class(name: str) -> type[Drafter]:
    """Return the class that a name stands for. The way back is the class's `name`."""
    if name in DRAFTERS:
        return DRAFTERS[name]
    if name not in _registered():
        known = ", ".join(known_drafters())
        raise OutriderError(f"There is no drafter {name!r}. The known ones are: {known}.")
    point = _registered()[name]
    try:
        kind = point.load()
    except Exception as error:  # importing a package can fail in any way
        raise OutriderError(
            f"The drafter {name} cannot be imported from {point.value}: {first_line(error)}."
        ) from error
    if not (isinstance(kind, type) and issubclass(kind, Drafter) and kind.name == name):
        raise OutriderError(f"{point.value} must be a subclass of Drafter whose name is {name!r}.")
    return kind


def parse_drafter(text: str) -> Drafter:
    """Make a drafter from its text form. The way back is `str`."""
    form = Form.parse(text.strip()) or Form(text, None, {})
    return drafter_class(form.name).from_form(form)
