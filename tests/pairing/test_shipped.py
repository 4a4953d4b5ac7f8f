"""Naming the model is enough: `auto` and `outrider pair` find the drafter that was made for it."""

import json
import logging
import shlex
import shutil

import gguf
import pytest

from outrider import Engine, Model, OutriderError, Sampling
from outrider.cli import pair
from outrider.convert.job import write_gguf
from outrider.models.checkpoint import Checkpoint
from outrider.pairing import candidates, table
from outrider.pairing.choices import choice_path
from tests import heads, shipped, tiny
from tests.cli.test_commands import invoke
from tests.models.test_gguf import rewritten

# With few tokens to choose from, even a drafter that has learned nothing is right at times.
NARROW = Sampling(max_tokens=30, response_format={"type": "lark", "grammar": "start: /[#$%]{99}/"})


def assert_speculates_with(drafter, engine):
    assert list(engine.drafters) == ["lookup", drafter]
    assert (
        engine.generate("a", NARROW).tokens == engine.generate("a", NARROW, drafters="none").tokens
    )
    assert 0 < engine.metrics.accepted < engine.metrics.drafted
    assert engine.metrics.drafters[drafter].drafted


def warnings(caplog):
    return [r.getMessage() for r in caplog.records if r.levelno >= logging.WARNING]


@pytest.fixture(scope="module")
def qwens(tmp_path_factory):
    """One Qwen3.5, as checkpoints and GGUF files, with and without its layer, and that alone."""
    model, folder = tiny.RANDOM_MODELS["qwen3_5_text"](), tmp_path_factory.mktemp("qwens")
    tiny.save(model, folder / "without")
    shipped.save_mtp(tiny.save(model, folder / "with"), model)
    for name in ("with", "without"):
        write_gguf(Model(folder / name), folder / f"{name}.gguf")
    layer = f"blk.{model.config.num_hidden_layers}."
    architecture = gguf.GGUFReader(folder / "with.gguf").fields["general.architecture"].contents()
    rewritten(
        folder / "with.gguf",
        folder / "layer.gguf",
        {"general.architecture": architecture},
        lambda found: {name: t for name, t in found.items() if name.startswith(layer)},
    )
    return folder


@pytest.mark.parametrize("name", ["with", "with.gguf"])
def test_auto_uses_the_models_own_mtp_layer(qwens, name, caplog):
    assert_speculates_with("mtp", Engine(qwens / name, draft_tokens=4))
    assert not warnings(caplog)


@pytest.mark.parametrize("name", ["without", "without.gguf"])
def test_one_line_says_how_to_get_a_layer_that_was_left_out(qwens, name, caplog):
    assert list(Engine(qwens / name).drafters) == ["lookup"]
    (line,) = warnings(caplog)
    assert "mtp:NAME" in line and ("mtp-without-Q8_0.gguf" in line) == name.endswith("gguf")
    with pytest.raises(OutriderError, match="saved without its MTP layer"):
        Engine(qwens / name, drafters="mtp")


@pytest.mark.parametrize("on_hub", [False, True])
def test_a_layer_in_a_file_of_its_own_is_found_beside_the_model(qwens, hub, tmp_path, on_hub):
    (folder := tmp_path / "files").mkdir()
    shutil.copy(qwens / "without.gguf", folder / "tiny-Q8_0.gguf")
    shutil.copy(qwens / "layer.gguf", folder / "mtp-tiny-Q8_0.gguf")
    (folder / "mtp-another-Q4_K_M.gguf").write_bytes(b"of another model")
    hub.repositories["us/tiny-GGUF"] = folder
    name = "us/tiny-GGUF:Q8_0" if on_hub else folder / "tiny-Q8_0.gguf"
    assert_speculates_with("mtp", Engine(name, draft_tokens=4))
    hub.requests.clear()
    assert "mtp" in Engine(name).drafters and not hub.requests


def test_the_originals_layer_serves_a_file_that_lacks_it(qwens):
    form = f"mtp:{qwens / 'with'}"
    engine = Engine(qwens / "without.gguf", drafters=f"lookup,{form}", draft_tokens=4)
    assert_speculates_with(form, engine)


def test_auto_finds_gemmas_assistant(hub, tmp_path, monkeypatch):
    model, name = tiny.RANDOM_MODELS["gemma4_text"](), "google/gemma-4-tiny-it-assistant"
    shipped.save_assistant(hub.repositories.setdefault(name, tmp_path / "assistant"), model)
    monkeypatch.setattr(candidates, "_GEMMA4_BY_HIDDEN_SIZE", {model.config.hidden_size: "tiny"})
    engine = Engine(tiny.save(model, tmp_path / "gemma"), draft_tokens=4)
    assert_speculates_with(f"assistant:{name}", engine)


@pytest.fixture
def listed(hub, deep_model, tmp_path, monkeypatch):
    """The table's one row: a DFlash on the hub, for the model named deep."""
    heads.save_dflash(tmp_path / "dflash", "dflash", deep_model)
    hub.repositories["us/dflash"] = tmp_path / "dflash"
    row = ["us/deep", "dflash", "us/dflash"]
    monkeypatch.setattr(candidates, "rows", lambda name: [row] if name == "published.tsv" else [])
    return row


@pytest.fixture
def named(deep, tmp_path):
    return shutil.copytree(deep, tmp_path / "deep")


def test_auto_finds_a_listed_drafter_for_a_checkpoint_and_for_its_gguf_file(listed, named):
    write_gguf(Model(named), file := named.with_name("us_Deep-Q8_0.gguf"))
    for model in (named, file):
        assert_speculates_with("dflash:us/dflash", Engine(model, draft_tokens=4))


def test_every_listed_drafter_is_of_a_known_kind_and_listed_once():
    rows = table.rows("published.tsv")
    assert {kind for _, kind, _ in rows} <= set(candidates.LEARNED_KINDS)
    assert len({drafter for _, _, drafter in rows}) == len(rows) > 50


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({"hidden_size": 32}, "us/dflash was made for a hidden size of 32"),
        ({"vocab_size": 400}, "us/dflash was made for a vocabulary of 400"),
        ({"num_target_layers": 9}, "us/dflash was made for a layer count of 9"),
    ],
)
def test_a_drafter_for_another_target_is_refused_before_its_download(
    hub, listed, named, setting, message
):
    tiny.edit_json(hub.repositories["us/dflash"] / "config.json", **setting)
    with pytest.raises(OutriderError, match=message):
        Engine(named, drafters="dflash:us/dflash")
    assert "model.safetensors" not in hub.downloads


@pytest.mark.parametrize("fault", ["us/missing", "us/gated", "config.json", "model.safetensors"])
def test_auto_goes_on_after_one_line_if_the_drafter_cannot_be_had(
    hub, listed, named, fault, caplog
):
    if fault.startswith("us/"):
        listed[2] = fault
    else:
        file = hub.repositories["us/dflash"] / fault
        file.write_bytes(file.read_bytes()[:200])
    engine = Engine(named)
    assert list(engine.drafters) == ["lookup"] and engine.generate("a", NARROW).tokens
    (line,) = warnings(caplog)
    assert line.startswith(f"Going on without dflash:{listed[2]}.") and "\n" not in line


@pytest.mark.parametrize(("bar", "drafters"), [(0, 2), (1e9, 1)])
def test_auto_follows_what_pair_measured_of_a_listed_drafter(
    listed, named, monkeypatch, bar, drafters
):
    monkeypatch.setattr(pair, "_CLEAR_GAIN", bar)
    run = invoke("pair", named, "--measure", "--count", 1, "--max-tokens", 8, "--draft-tokens", 2)
    assert "trained for us/deep" in run.stdout and run.stdout.count("1 of 1") == 3
    assert len(Engine(named).drafters) == drafters


def test_a_choice_of_version_1_holds_and_says_nothing_against_a_listed_drafter(
    listed, named, draft
):
    path = choice_path(Checkpoint.find(Model(named), True), Model(named))
    path.parent.mkdir(parents=True)
    path.write_text(json.dumps({"version": 1, "draft": str(draft), "speedup": 1.5}))
    chosen = Engine(named).drafters
    assert "1.50x" in chosen[f"model:{draft}(weights=q5)"] and "dflash:us/dflash" in chosen


def test_export_gives_each_engines_flags_for_the_models_own_layer(qwens):
    def export(peer, name="with"):
        return invoke("pair", qwens / name, "--export", peer).stdout

    assert json.loads(shlex.split(export("vllm"))[-1])["method"] == "mtp"
    assert "--speculative-algorithm NEXTN --speculative-num-steps" in export("sglang")
    server = shlex.split(export("llama.cpp", "with.gguf"))
    assert server[:5] == [
        "llama-server",
        "-m",
        str(qwens / "with.gguf"),
        "--spec-type",
        "draft-mtp",
    ]
    with pytest.raises(OutriderError, match="only Gemma 4's"):
        export("transformers")


def test_export_takes_the_number_of_guesses_from_a_drafters_block(listed, named):
    config = json.loads(shlex.split(invoke("pair", named, "--export", "vllm").stdout)[-1])
    assert config == {"method": "dflash", "model": "us/dflash", "num_speculative_tokens": 5}
    assert "-md draft.gguf --spec-type draft-dflash" in (
        invoke("pair", named, "--export", "llama.cpp").stdout
    )


def test_export_goes_on_to_a_draft_model_where_an_engine_cannot_take_the_drafter(
    listed, named, draft, monkeypatch
):
    monkeypatch.setattr(candidates, "drafts_for", lambda _: [str(draft)])
    assert (
        f"from_pretrained({str(draft)!r})"
        in invoke("pair", named, "--export", "transformers").stdout
    )
    assert len(Engine(named).drafters) == 3


def test_a_qwen3_next_may_have_no_layer_and_its_index_tells_before_the_download(
    hub, tmp_path, caplog
):
    model = tiny.RANDOM_MODELS["qwen3_next"]()
    folder = hub.repositories["us/next"] = tiny.save(
        model, tmp_path / "next", max_shard_size="200kB"
    )
    assert list(Engine(folder).drafters) == ["lookup"] and not warnings(caplog)
    index = folder / "model.safetensors.index.json"
    names = json.loads(index.read_text())["weight_map"] | {"mtp.fc.weight": "mtp.safetensors"}
    tiny.edit_json(index, weight_map=names)
    assert '"method": "mtp"' in invoke("pair", "us/next", "--export", "vllm").stdout


def test_a_drafters_hidden_states_never_shorten_an_answer_in_little_memory(qwens):
    def answer(drafters):
        engine = Engine(qwens / "with", drafters=drafters, kv_memory=100_000, draft_tokens=2)
        return engine.generate("a", Sampling(logit_bias={tiny.END: -100}))

    plain, found = answer("none"), answer("mtp")
    assert found.tokens == plain.tokens and found.metrics.drafted
    assert plain.finish_reason == "length" and len(plain.tokens) < 250
