"""`outrider cache`."""

import enum
import fnmatch
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from outrider import stored
from outrider.cli import flags
from outrider.cli.models.inventory import delete, size_on_disk
from outrider.cli.terminal import note, print_table
from outrider.errors import OutriderError, size_text
from outrider.models.model import cache_folder

_KINDS = dict.fromkeys(format.kind for format in stored.IN_CACHE)


class Action(enum.StrEnum):
    LIST = "list"
    REMOVE = "remove"


def cache(
    action: Annotated[Action, Argument(metavar="[list|remove]")] = Action.LIST,
    names: Annotated[
        list[str] | None, Argument(metavar="[NAMES]...", help="Kinds, names, globs, or all.")
    ] = None,
    *,
    force: Annotated[bool, Option("--force", help="Remove trained heads too.")] = False,
    cache_dir: flags.CacheDir = None,
) -> None:
    """List or remove the files in Outrider's cache. `list` and `rm` go by model."""
    stored.tidy(root := cache_folder(cache_dir))
    entries = {
        path: format.kind
        for format in stored.IN_CACHE
        for folder in format.listed_folders
        for path in _entries(root / folder, format.kind)
    }
    if action is Action.REMOVE and not names:
        raise OutriderError(f"Say what to remove: all, a name, or one of {', '.join(_KINDS)}.")
    chosen = {path: None for name in names or ["all"] for path in _matching(entries, name)}
    sizes = {path: size_on_disk(path) for path in chosen}
    if action is Action.LIST:
        rows = [[entries[path], path.name, size_text(size)] for path, size in sizes.items()]
        print_table([["kind", "name", "size"], *rows])
        return note(f"{size_text(sum(sizes.values()))} in {root}.")
    heads = [path.name for path in chosen if entries[path] == stored.HEADS.kind]
    if heads and not force:
        raise OutriderError(f"{heads[0]} took training to make. To remove heads, give --force.")
    for path in chosen:
        delete(path)
    note(f"Removed {len(chosen)} entries, of {size_text(sum(sizes.values()))}.")


def _entries(folder: Path, kind: str) -> list[Path]:
    if kind in (stored.PROMPTS.kind, stored.INSTRUCTIONS.kind):  # no file has a telling name
        return [folder] * folder.exists()
    paths = [path for path in sorted(folder.glob("*")) if path.suffix != ".lock"]
    return list(filter(Path.is_dir, paths)) if kind == stored.HEADS.kind else paths


def _matching(entries: dict[Path, str], name: str) -> list[Path]:
    found = [
        p for p, kind in entries.items() if name in ("all", kind) or fnmatch.fnmatch(p.name, name)
    ]
    if not found and name not in ("all", *_KINDS):
        raise OutriderError(f"The cache has nothing named {name}. See `outrider cache list`.")
    return found
