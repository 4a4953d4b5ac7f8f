"""`outrider pull`, `list` and `rm`."""

import time
from collections.abc import Sequence
from typing import Annotated

from typer import Argument, Option

from outrider import stored
from outrider.cli import flags
from outrider.cli.models.inventory import StoredModel, delete, named, size_on_disk, stored_models
from outrider.cli.terminal import agrees, note, print_table
from outrider.drafters.forms import Form
from outrider.errors import size_text
from outrider.models.hub.short_names import short_names, shortened
from outrider.models.hub.snapshot import drop_dead_pointers
from outrider.models.model import cache_folder

_UNITS = {"day": 86_400, "hour": 3600, "minute": 60}


def pull(
    models: flags.ModelNames, *, drafters: flags.Drafters = "auto", engine_flags: flags.EngineFlags
) -> None:
    """Download and convert a model and its drafters, so that they start at once, and offline."""
    for model in models:
        engine_flags.model(model)  # a wrong name is refused before any download
    for model in models:
        with engine_flags.loaded(model, drafters) as engine:
            note(f"{model} is ready. Its weights take {size_text(engine.weight_bytes)} of memory.")


def list_models(
    *,
    known: Annotated[bool, Option("--known", help="List the short names instead.")] = False,
    cache_dir: flags.CacheDir = None,
) -> None:
    """List the models on this machine, the last used first."""
    if known:
        return print_table([["name", "on the hub"], *short_names().items()])
    if not (models := stored_models(cache_folder(cache_dir))):
        return note("There is no model here yet. Try `outrider pull smollm2`, or `list --known`.")
    header = ["name", "download", "converted", "drafters", "last used"]
    print_table([header, *map(_row, models)])
    downloads = sum(model.download.size for model in models if model.download)
    own = sum(size_on_disk(path) for model in models for path in model.files)
    note(f"Downloads take {size_text(downloads)}, and Outrider's own files {size_text(own)}.")


def rm(
    models: Annotated[list[str], Argument(metavar="MODEL...", help="As `list` names them.")],
    *,
    download: Annotated[
        bool | None,
        Option("--yes/--keep-download", help="Remove the download too, or not. Or be asked."),
    ] = None,
    force: Annotated[bool, Option("--force", help="Remove drafters that you trained too.")] = False,
    cache_dir: flags.CacheDir = None,
) -> None:
    """Remove a model's converted copy and its download. A folder or file of yours stays."""
    cache = cache_folder(cache_dir)
    for name in dict.fromkeys([named(stored_models(cache), each).name for each in models]):
        # Listed anew, as two models may share a repository.
        _remove(named(stored_models(cache), name), download, force)
    drop_dead_pointers(cache)


def _remove(model: StoredModel, with_download: bool | None, force: bool) -> None:
    name, kept = shortened(model.name), [] if force else model.trained
    if kept:  # keep the model's record too, so that `list` can still name it
        kept += [path for path in model.files if path.parent.name == stored.LAST_USE.folder]
    own = [path for path in model.files if path not in kept]
    freed = sum(map(size_on_disk, own))
    note(f"Removing Outrider's files for {name} frees {size_text(freed)}.")
    if deletion := model.download and model.download.deletion():
        size = size_text(deletion.expected_freed_size)
        note(f"Its download, of {size}, is in Hugging Face's cache. Other programs may use it.")
        if agrees("Remove the download too?") if with_download is None else with_download:
            deletion.execute()
            freed += deletion.expected_freed_size
        else:
            note("The download stays." + " To remove it, give --yes." * (with_download is None))
    if model.ollama:
        note(f"It stays in Ollama's store. To remove it there, run: ollama rm {model.ollama.name}")
    for path in own:
        delete(path)
    if kept:
        size = size_text(sum(map(size_on_disk, kept)))
        note(f"What you trained for it stays ({size}). To remove that too, give --force.")
    note(f"Freed {size_text(freed)}.")


def _row(model: StoredModel) -> Sequence[str]:
    converted = [f"{size_text(size)} {format}" for format, size in model.converted.most_common()]
    return [
        shortened(model.name),
        size_text(source.size) if (source := model.download or model.ollama) else "",
        ", ".join(converted),
        ", ".join(dict.fromkeys(map(_drafter, model.drafters))),
        "never" if model.last_used is None else _ago(time.time() - model.last_used),
    ]


def _drafter(name: str) -> str:
    """A drafter that is a model of its own goes by the name that it has in the list."""
    form = Form.parse(name)
    return shortened(form.argument or form.name) if form else name


def _ago(seconds: float) -> str:
    for unit, length in _UNITS.items():
        if (count := int(seconds / length)) > 0:
            return f"{count} {unit}{'s' * (count > 1)} ago"
    return "just now"
