"""The columns that a reader of records needs, and what to say when a file lacks one."""

import difflib
import unicodedata
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from outrider.errors import OutriderError

_ADVICE = {None: " Pick one with --column.", "--template": " For a brace itself, write {{ or }}."}


def key_of(name: str) -> str:
    """Return what a column is found by: its name, whatever its case and spacing."""
    return " ".join(unicodedata.normalize("NFC", name).lower().split())


@dataclass(frozen=True)
class Wanted:
    any_of: Collection[str] = ()  # the keys that may hold the prompt
    all_of: Mapping[str, str] = field(default_factory=dict)  # a name, and the flag that gave it

    @property
    def keys(self) -> set[str]:
        return {*self.any_of, *map(key_of, self.all_of)}

    def missing(self, names: Iterable[str]) -> list[str]:
        keys = set(map(key_of, names))
        absent = [name for name in self.all_of if key_of(name) not in keys]
        if self.any_of and keys.isdisjoint(self.any_of):
            return [" or ".join(sorted(self.any_of)), *absent]
        return absent

    def check(self, path: Path | str, names: Collection[str]) -> None:
        """Refuse a file with these columns if a wanted one is missing or stands twice."""
        check_distinct(str(path), names, self.keys)
        if not (missing := self.missing(names)):
            return
        name, spelt = missing[0], {key_of(name): name for name in names if name}
        flag = self.all_of.get(name)
        if near := difflib.get_close_matches(key_of(name), spelt, 1, 0.7):
            advice = f" Did you mean {spelt[near[0]]}?"
        else:
            advice = _ADVICE.get(flag, "")
        raise OutriderError(
            f"{path} has no column named {name[:80]}{f', which {flag} asks for' if flag else ''}. "
            f"Its columns are: {', '.join(spelt.values())[:300] or 'none'}.{advice}"
        )


def check_distinct(place: str, names: Iterable[str], among: Collection[str]) -> None:
    """Refuse two columns with the same key, if it is `among` those that are read."""
    seen = set()
    for name in names:
        if (key := key_of(name)) in seen and key in among:
            raise OutriderError(f"{place} has two columns named {name[:80]}. Rename one.")
        seen.add(key)
