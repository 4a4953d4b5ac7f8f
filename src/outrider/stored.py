"""Every format that Outrider stores and reads again, and the one way to read and write them.

To add a stored file, add a `Format` to the constants below. Its own module then only turns the
content into a value and back. `outrider cache` and `tidy` find it there, and so do `outrider list`
and `rm` if the file's name starts with its model's label.
"""

import contextlib
import json
import shutil
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from outrider.errors import OutriderError
from outrider.files.writing import make_private, remove_abandoned, write_whole

Record = dict[str, Any]  # a JSON object
Value = TypeVar("Value")


@dataclass(frozen=True)
class Format:
    """Attributes:
    folder: Its folder in Outrider's cache, or "" if the user says where the file goes.
    version: The number that is written into the file. A format that writes none takes a new
        folder when its layout changes.
    migrations: For each earlier version that is still read, the fields to add to a JSON record
        to make it one of the present version. So a new version updates every entry.
    rebuildable: Whether it can be made again in minutes. If not, `outrider rm` needs --force.
    private: Whether it holds users' text, or what was learned from it. Only the owner may read it.
    sync: Whether a write waits until the data is on the disk. Frequent writes do not.
    subfolders: A glob for the folders that it keeps in `folder`.
    retired: Folders of earlier layouts, each with a glob for what `tidy` removes from it. With
        None, the format's own module empties the folder, and until then its files are listed.
    """

    folder: str = ""
    version: int = 1
    migrations: Mapping[int | None, Record] = field(default_factory=dict)
    rebuildable: bool = True
    private: bool = False
    sync: bool = True
    subfolders: str | None = None
    retired: Mapping[str, str | None] = field(default_factory=dict)

    @property
    def kind(self) -> str:
        """Its name in `outrider cache`."""
        return self.folder.partition("-")[0]

    @property
    def listed_folders(self) -> list[str]:
        return [self.folder, *(name for name, glob in self.retired.items() if glob is None)]

    def path(self, cache: Path, name: str) -> Path:
        return cache / self.folder / name

    def read(self, path: Path, parse: Callable[[Record], Value | None]) -> Value | None:
        """Parse a JSON record, migrated to this version. One of an unknown version gives None."""

        def migrate_and_parse(data: bytes) -> Value | None:
            record = json.loads(data)
            if (version := record.get("version")) == self.version:
                return parse(record)
            return parse(record | self.migrations[version]) if version in self.migrations else None

        return self.read_bytes(path, migrate_and_parse)

    def read_bytes(self, path: Path, parse: Callable[[bytes], Value | None]) -> Value | None:
        """Return None if the file is missing, or so damaged that `parse` fails on it."""
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
            return parse(path.read_bytes())
        return None

    def check_version(self, path: Path | str, version: object) -> None:
        """Refuse an unknown version of a file that cannot be rebuilt, and so cannot be skipped."""
        if str(version) not in map(str, range(1, self.version + 1)):
            raise OutriderError(
                f"{path} has format version {version!r}, and this Outrider reads up to "
                f"version {self.version}. Upgrade Outrider."
            )

    def writing(self, path: Path) -> contextlib.AbstractContextManager[BinaryIO]:
        """Open a file that takes the place of `path` once it is whole."""
        return write_whole(path, self.sync, self.private)

    def write(self, path: Path, content: Record | bytes) -> None:
        """Write a record as JSON with the version, or bytes as they are."""
        if not isinstance(content, bytes):
            content = json.dumps({"version": self.version} | content).encode()
        with self.writing(path) as file:
            file.write(content)

    def try_write(self, path: Path, content: Record | bytes) -> None:
        """Write a file that we can do without, as the cache may be full or read-only."""
        with contextlib.suppress(OutriderError):
            self.write(path, content)


# A folder of the cache may be a link to a place that also holds other people's files. These globs
# therefore match only the names that we give.
_OF_A_MODEL = f"*-{'[0-9a-f]' * 16}-*"
_PROMPT_FILE = f"{'[0-9a-f]' * 40}*"

# In the cache. `outrider cache` lists them in this order.
WEIGHTS = Format("weights-v2", retired={"weights-v1": None})
TOKENIZERS = Format("tokenizers-v1", subfolders="*")
HEADS = Format("heads", version=1, rebuildable=False, private=True, subfolders=_OF_A_MODEL)
HEADS_POINTER = Format("heads", version=1, rebuildable=False)  # tells `auto` where heads are
TRAINING = Format(
    "training-v2",
    version=2,
    rebuildable=False,
    private=True,
    subfolders=_OF_A_MODEL,
    retired={"training-v1": _OF_A_MODEL},
)
PROMPTS = Format("prompts-v2", private=True, sync=False, retired={"prompts-v1": _PROMPT_FILE})
INSTRUCTIONS = Format("instructions-v1", private=True, sync=False)  # files as in PROMPTS
PAIR_CHOICE = Format("pairs", version=2, migrations={1: {"kind": "model", "models_only": True}})
PAIR_TRIAL = Format("pairs", version=1)
ESTIMATES = Format("planner-v1", sync=False)
SKIPPED_LAYERS = Format("skips", version=1)
# The first version of a pointer had no number, and did not list all of a model's small files.
SNAPSHOTS = Format("snapshots-v1", version=2, migrations={None: {"may_lack_files": True}})
PROJECTORS = Format("snapshots-v1", version=1)  # which mmproj file a GGUF file on the hub has
LAST_USE = Format("models-v1", version=1, sync=False)
FILE_HASHES = Format("versions-v1", version=1, sync=False)
SELFTEST = Format("selftest")  # empty, unless a run was killed
MACHINE = Format("machine-v1")
HISTORY = Format("history-v1", rebuildable=False, private=True)

# Where the user says.
LOOKUP_MEMORY = Format(version=2, rebuildable=False, private=True)
SAVED_CHAT = Format(version=1, rebuildable=False, private=True)
BATCH_JOURNAL = Format(version=3, rebuildable=False, private=True)

IN_CACHE = [each for each in list(globals().values()) if isinstance(each, Format) and each.folder]

_IDLE_SECONDS = 3600  # a writer of an earlier release, or on another machine, may hold no lock


def prompts_folder(cache: Path, format: Format = PROMPTS) -> Path:
    """Each release has its own, as another may compute other keys and values from the same text."""
    from importlib.metadata import version  # slow to import

    return format.path(cache, version("outrider"))


def tidy(cache: Path) -> None:
    """Remove what earlier releases and killed processes left, and make users' text private."""
    with contextlib.suppress(OSError):  # whoever needs the cache will say what is wrong with it
        for format in (PROMPTS, INSTRUCTIONS):
            for folder in _folders(cache / format.folder, "[0-9]*"):
                if folder != prompts_folder(cache, format):
                    _remove(folder, _PROMPT_FILE)
        for format in IN_CACHE:
            for name, glob in format.retired.items():
                if glob:
                    _remove(cache / name, glob)
            for name in format.listed_folders:
                remove_abandoned(cache / name, idle_seconds=_IDLE_SECONDS)
            for folder in _folders(cache / format.folder, format.subfolders):
                remove_abandoned(folder, idle_seconds=_IDLE_SECONDS)
                if format.private and folder.stat().st_mode & 0o077:
                    # The folder comes last, so a private folder means that its files are private.
                    for path in (*folder.glob("*"), folder):
                        make_private(path)


def _remove(folder: Path, glob: str) -> None:
    """Remove the entries that match, and then the folder if it is empty."""
    for path in folder.glob(glob):
        with contextlib.suppress(OSError):  # it may be another user's
            (shutil.rmtree if path.is_dir() else Path.unlink)(path)
    with contextlib.suppress(OSError):
        folder.rmdir()


def _folders(parent: Path, glob: str | None) -> Iterator[Path]:
    return filter(Path.is_dir, list(parent.glob(glob)) if glob else [])
