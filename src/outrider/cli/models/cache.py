"""`outrider cache`."""

import enum
import fnmatch
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from outrider.cli import flags
from outrider.cli.chat.command import HISTORY_FOLDER
from outrider.cli.models.inventory import delete, size_on_disk
from outrider.cli.selftest import SCRATCH_FOLDER
from outrider.cli.terminal import harmless, note
from outrider.engine import stored_estimates
from outrider.errors import OutriderError, size_text
from outrider.models import last_use, versions
from outrider.models.cache_upkeep import PROMPTS, tidy
from outrider.models.hub.snapshot import POINTERS
from outrider.models.model import cache_folder
from outrider.runners import remembered
from outrider.runners.cpu.weights import FOLDER, RETIRED_FOLDERS
from outrider.tables import markdown
from outrider.training import folders as training

_KINDS = {
    "weights": FOLDER,
    "tokenizers": "tokenizers-v1",
    "heads": "heads",
    "training": training.FOLDER,
    "prompts": PROMPTS,
    "pairs": "pairs",
    "planner": stored_estimates.FOLDER,
    "skips": "skips",
    "snapshots": POINTERS,
    "models": last_use.FOLDER,
    "versions": versions.FOLDER,
    "selftest": SCRATCH_FOLDER,
    "machine": remembered.FOLDER,
    "history": HISTORY_FOLDER,
}
_RETIRED = [("weights", folder) for folder in RETIRED_FOLDERS]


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
    tidy(root := cache_folder(cache_dir))
    entries = {
        path: kind
        for kind, folder in [*_KINDS.items(), *_RETIRED]
        for path in _entries(root / folder, kind)
        if path.suffix != ".lock" and (kind != "heads" or path.is_dir())
    }
    if action is Action.REMOVE and not names:
        raise OutriderError(f"Say what to remove: all, a name, or one of {', '.join(_KINDS)}.")
    chosen = {path: None for name in names or ["all"] for path in _matching(entries, name)}
    sizes = {path: size_on_disk(path) for path in chosen}
    if action is Action.LIST:
        rows = [[entries[path], path.name, size_text(size)] for path, size in sizes.items()]
        print(harmless(markdown([["kind", "name", "size"], *rows])))
        return note(f"{size_text(sum(sizes.values()))} in {root}.")
    if not force and (heads := [path.name for path in chosen if entries[path] == "heads"]):
        raise OutriderError(f"{heads[0]} took training to make. To remove heads, give --force.")
    for path in chosen:
        delete(path)
    note(f"Removed {len(chosen)} entries, of {size_text(sum(sizes.values()))}.")


def _entries(folder: Path, kind: str) -> list[Path]:
    """The prompt cache has thousands of files with no names of their own, and so is one entry."""
    return [folder] * folder.exists() if kind == "prompts" else sorted(folder.glob("*"))


def _matching(entries: dict[Path, str], name: str) -> list[Path]:
    found = [
        p for p, kind in entries.items() if name in ("all", kind) or fnmatch.fnmatch(p.name, name)
    ]
    if not found and name not in ("all", *_KINDS):
        raise OutriderError(f"The cache has nothing named {name}. See `outrider cache list`.")
    return found
