"""Drafters by name, and their text form: `name`, `name:ARGUMENT` or `name(option=value,...)`."""

import dataclasses
import re
from collections.abc import Callable, Collection

from outrider.drafters.lookup import Lookup
from outrider.drafters.model import DraftModel
from outrider.drafters.protocol import Drafter
from outrider.errors import OutriderError
from outrider.models.model import Model

_FORM = re.compile(r"(?P<name>\w+)(?::(?P<argument>.*?))?(?:\((?P<options>[^()]*=[^()]*|)\))?")


def _lookup(argument: str | None, options: dict[str, str]) -> Drafter:
    _check_options("lookup", options, ["memory"])
    if argument is not None:
        raise OutriderError("lookup takes no argument. Write lookup, or lookup(memory=N).")
    try:
        return Lookup(**{name: int(value) for name, value in options.items()})
    except ValueError as error:
        raise OutriderError("lookup's memory must be a whole number of tokens.") from error


def _model(argument: str | None, options: dict[str, str]) -> Drafter:
    _check_options("model", options, [*(f.name for f in dataclasses.fields(Model)[1:]), "via"])
    via = options.pop("via", None)
    if not argument:
        raise OutriderError("The model drafter needs a hub name or a folder. Write model:ID.")
    return DraftModel(Model(argument.strip(), **options), via=via)


DRAFTERS: dict[str, Callable[[str | None, dict[str, str]], Drafter]] = {
    "lookup": _lookup,
    "model": _model,
}
KNOWN = "auto, none, lookup, model:ID"


def split_list(text: str) -> list[str]:
    """Split at the commas that stand outside parentheses."""
    return [item.strip() for item in re.split(r",(?![^()]*\))", text)]


def parse_drafter(text: str) -> Drafter:
    form = _FORM.fullmatch(text)
    if form is None or form["name"] not in DRAFTERS:
        raise OutriderError(f"There is no drafter {text!r}. The known ones are: {KNOWN}.")
    pairs = [item.partition("=") for item in (form["options"] or "").split(",") if item.strip()]
    options = {name.strip(): value.strip() for name, _, value in pairs}
    return DRAFTERS[form["name"]](form["argument"], options)


def _check_options(drafter: str, options: Collection[str], known: Collection[str]) -> None:
    for name in options:
        if name not in known:
            raise OutriderError(f"{drafter} has no option {name!r}. It has: {', '.join(known)}.")
