"""`outrider pair`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from outrider.bench.comparison import Comparison, engine_mode, interleave
from outrider.chat.tokenizer import ChatTokenizer
from outrider.cli import flags
from outrider.cli.terminal import harmless, note, print_table
from outrider.drafters import Drafter, DraftModel
from outrider.drafters.learned.trained import trained_heads
from outrider.errors import OutriderError, size_text, whole_number
from outrider.models.checkpoint import Checkpoint
from outrider.models.model import Model
from outrider.models.weights import mtp_files
from outrider.pairing import general
from outrider.pairing.automatic import check_download, draft_settings
from outrider.pairing.candidates import OWN_MTP, Candidate, candidates, published, relation
from outrider.pairing.choices import Choice, store_choice
from outrider.pairing.export import Export, Peer
from outrider.pairing.table import drafts_for, why_unpaired
from outrider.prompt_files import PromptLine, read_prompts
from outrider.runners.cpu.runner import CpuRunner
from outrider.runners.loading import runs_natively
from outrider.sampling.options import Sampling

_CLEAR_GAIN = 1.05  # over lookup alone; less than that is within the noise


def pair(
    model: flags.ModelName,
    *,
    candidate: Annotated[
        list[str] | None,
        Option(help="Another draft model, or a form such as eagle:PATH. Repeatable."),
    ] = None,
    measure: Annotated[
        bool, Option("--measure", help="Time the candidates, and keep the winner for auto.")
    ] = False,
    probe: Annotated[
        bool, Option("--probe", help="Download a torch model, if need be, to see how it can undo.")
    ] = False,
    prompts: Annotated[
        Path | None, Option(help="Prompts to measure on. By default, our own.")
    ] = None,
    export: Annotated[
        Peer | None, Option(help="Print the command or code that uses the pair in this engine.")
    ] = None,
    column: flags.Column = None,
    count: Annotated[int, Option(help="Measure on the first prompts.")] = 8,
    max_tokens: Annotated[int, Option(help="The length of each answer.")] = 64,
    engine_flags: flags.EngineFlags,
) -> None:
    """List the drafters that suit a target, and find out which one pays."""
    lines = read_prompts(prompts, column)[: whole_number("count", count, 1)]
    sampling = Sampling(max_tokens=max_tokens, seed=0)
    target, offline = engine_flags.model(model), engine_flags.offline
    named = list(dict.fromkeys(map(Candidate.named, candidate or [])))
    if export:
        if measure or len(named) > 1:
            raise OutriderError(
                "--export prints one pair. Drop --measure, and name one --candidate."
            )
        return print(harmless(Export(export, target, offline).command(next(iter(named), None))))
    if (why := why_unpaired(target.name)) and not candidate:
        return note(why)
    try:
        checkpoint = Checkpoint.find(target, offline)
    except OutriderError as error:
        if measure or not (drafts := drafts_for(target.name)):
            raise
        note(f"Only the names are known. {error}")
        return print("\n".join(drafts))
    tokenizer = ChatTokenizer.load(target, checkpoint, offline)
    if measure:
        engine_flags.check_template(model)
    note(_verdict(engine_flags, target, checkpoint, probe or measure))
    if trained := trained_heads(target.cache, checkpoint):
        note(f"Whatever is chosen here, auto also uses the {trained[0]} that you trained.")
    known = [OWN_MTP] if mtp_files.comes_with_mtp(checkpoint, target.cache) else []
    known += published(checkpoint) + candidates(checkpoint, tokenizer, target, offline)
    if not known and general.is_large_enough(checkpoint):
        known = [Candidate(general.GENERAL_DRAFT, "a general draft")]
    found = [c for c in known if c.form not in {each.form for each in named}] + named
    if not found:
        return note(f"No draft model is known for {model}. Try one with --candidate.")

    rows = [["draft", "target's size", "vocabulary", "download", "reason"]]
    usable: dict[Candidate, str | Drafter] = {}
    for each in found:
        if not each.source:
            rows.append([str(each), "", "the target's", "none", each.reason])
            usable[each] = each.form
            continue
        try:
            if each.kind == "model":
                draft_model, draft = draft_settings(each.source, target, offline)
                drafter: str | Drafter = DraftModel(draft_model)
                vocabulary = relation(tokenizer, draft).value
            else:
                draft = each.files(target, offline)
                drafter, vocabulary = each.form, "checked as it loads"
            ratio, size = checkpoint.weights_size() / draft.weights_size(), draft.download_size()
            if measure and each not in named:
                check_download(draft, engine_flags.ask)
        except OutriderError as error:
            rows.append([str(each), "", "", "", f"cannot be used: {error}"])
        else:
            download = size_text(size) if size else "none"
            rows.append([str(each), f"{ratio:.1f}x", vocabulary, download, each.reason])
            usable[each] = drafter
    print_table(rows)
    if measure:
        best, choice = _measure(engine_flags, model, usable, lines, sampling)
        store_choice(checkpoint, target, choice)
        verdict = f"{best} pays" if best else "No draft model pays"
        note(f"{verdict}. From now on, auto follows that at these weights.")


def _verdict(
    engine_flags: flags.EngineFlags, target: Model, checkpoint: Checkpoint, may_download: bool
) -> str:
    if target.backend in (None, "native") and runs_natively(target, checkpoint):
        return f"{CpuRunner.compatibility}."
    try:
        if not may_download and not checkpoint.is_downloaded():
            return "To see how it can undo guesses, give --probe, which downloads it."
        with engine_flags.engine(target.name, "none") as engine:
            return f"{engine.compatibility}."
    except OutriderError as error:
        return f"It could not be probed. {error}"


def _measure(
    engine_flags: flags.EngineFlags,
    model: str,
    drafters: dict[Candidate, str | Drafter],
    lines: list[PromptLine],
    sampling: Sampling,
) -> tuple[Candidate | None, Choice]:
    """Time each beside lookup, against lookup alone. Return the best, if any pays."""
    engine = engine_flags.engine(model, "lookup")
    encoded = [(line.task, line.tokens(engine)) for line in lines]
    modes = {name: engine_mode(engine, name, sampling) for name in ("none", "lookup")}
    sources = {}
    for each, drafter in drafters.items():
        mode = engine_mode(engine, ["lookup", drafter], sampling)
        try:
            mode(encoded[0][1][:16])  # loads it, and lets the planner see it once
        except OutriderError as error:
            note(f"{each} is left out. {error}")
        else:
            modes[f"lookup and {each}"] = mode
            sources[f"lookup and {each}"] = each
    if not sources:
        raise OutriderError("No candidate could be run, so nothing was measured or stored.")
    note(f"Timing {len(modes)} ways of decoding on {len(encoded)} prompts.")
    comparison = Comparison(list(interleave(modes, encoded)))
    print()
    print_table(comparison.table(lambda _: "none"))
    speed, best = comparison.speed, max(sources, key=comparison.speed)
    models_only = all(each.kind == "model" for each in sources.values())
    if speed(best) < _CLEAR_GAIN * max(speed("lookup"), speed("none")):
        return None, Choice(None, speed("lookup") / speed("none"), models_only=models_only)
    winner, speedup = sources[best], speed(best) / speed("none")
    return winner, Choice(winner.source or None, speedup, winner.kind, models_only)
