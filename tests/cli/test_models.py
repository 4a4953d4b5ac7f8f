"""Short names, `pull`, `list` and `rm`, against a stand-in for the hub."""

import os
import re
import shutil
from pathlib import Path

import pytest
from huggingface_hub import constants, hf_hub_download, scan_cache_dir

from outrider import Engine, Model, OutriderError, pick_draft_model
from outrider.convert.job import write_gguf
from outrider.models.checkpoint import Checkpoint
from outrider.models.hub import short_names
from outrider.runners.hardware import machine
from tests import tiny
from tests.cli.test_commands import OUTRIDER, invoke
from tests.terminal import terminal


@pytest.fixture(autouse=True)
def names(monkeypatch):
    table = short_names.short_names() | {"tiny:1k": "us/tiny"}
    monkeypatch.setattr(short_names, "short_names", lambda: table)


def listed():
    rows = [line.strip("| ").split("|") for line in invoke("list").stdout.splitlines()[2:]]
    return {name.strip(): [cell.strip() for cell in cells] for name, *cells in rows}


def files_in(folder):
    return [p for p in Path(folder).rglob("*") if p.is_file() and p.suffix not in (".lock", ".TAG")]


def test_a_short_name_means_one_model_unless_a_folder_has_that_name(target, monkeypatch, tmp_path):
    assert {Model(name).name for name in ("smollm3", "SmolLM3:3B", "smollm3:latest")} == {
        "HuggingFaceTB/SmolLM3-3B"
    }
    assert pick_draft_model(Model("qwen3.5:4b").name) == "Qwen/Qwen3.5-0.8B"
    assert Model("gpt2").name == "gpt2"
    monkeypatch.chdir(tmp_path)
    shutil.copytree(target, "smollm3")
    assert Checkpoint.find(Model("smollm3"), offline=True).folder == tmp_path / "smollm3"


@pytest.mark.parametrize(
    ("name", "nearest"),
    [("smolm3", "smollm3"), ("qwen35:4b", "qwen3.5:4b"), ("gemma4:e4", "gemma4:e4b")],
)
def test_an_unknown_short_name_suggests_the_nearest(hub, name, nearest):
    with pytest.raises(OutriderError, match=f"Did you mean {nearest}?"):
        Engine(name)


def test_what_is_pulled_is_listed_runs_offline_and_is_removed_whole(hub, draft, caplog):
    hub.repositories["us/fork"] = hub.repositories["us/tiny"]  # at the same commit
    with caplog.at_level("INFO", "outrider.progress"):
        invoke("pull", "tiny")
    assert re.search(
        r"(?s)tiny fits: it needs .* is free.*Downloading us/tiny \(.*B\)", caplog.text
    )
    invoke("pull", "us/fork", "--weights", "q4")
    invoke("generate", "tiny:1k", "Hi", "--offline", "--max-tokens", 2)
    assert list(listed()) == ["tiny:1k", "us/fork"]
    download, converted, drafters, used = listed()["tiny:1k"]
    assert (download[-2:], converted[-3:], drafters, used) == ("MB", " q8", "lookup", "just now")

    notes = invoke("rm", "tiny").stderr  # with nobody to ask
    assert "frees" in notes and "give --yes" in notes
    assert listed()["tiny:1k"] == [download, "", "", "never"]
    invoke("rm", "us/tiny", "--yes")
    assert list(listed()) == ["us/fork"]
    Engine("us/fork", offline=True, weights="q4")
    invoke("rm", "fork", "--yes")
    assert not files_in(constants.HF_HUB_CACHE) and not files_in(os.environ["OUTRIDER_CACHE"])


@pytest.mark.parametrize("answer", "yn")
def test_rm_asks_before_it_touches_a_download(hub, monkeypatch, answer):
    invoke("pull", "us/tiny")
    monkeypatch.setenv("HF_HUB_CACHE", constants.HF_HUB_CACHE)
    with terminal([*OUTRIDER, "rm", "us/tiny"], columns=200) as shown:
        shown.wait_for("Remove the download too? [y/N]")
        assert listed()["tiny:1k"][1], "nothing goes before the answer"
        shown.type(f"{answer}\r")
        shown.wait_for("Freed")
    assert bool(listed()) == (answer == "n")


def test_one_gguf_file_goes_and_its_neighbour_stays(hub, target, tmp_path):
    (folder := tmp_path / "ggufs").mkdir()
    write_gguf(Model(target), folder / "a-Q8_0.gguf")
    shutil.copy(folder / "a-Q8_0.gguf", folder / "a-Q4_0.gguf")  # so they share one blob
    hub.repositories["us/a-GGUF"] = folder
    invoke("pull", "us/a-GGUF:Q8_0", "us/a-GGUF:Q4_0")
    assert all(cells[0] and cells[1] for cells in listed().values())
    with pytest.raises(OutriderError, match=r"could mean .* or "):
        invoke("rm", "us/a-GGUF", "--yes")
    invoke("rm", "us/a-GGUF:q8_0", "--yes")
    assert list(listed()) == ["us/a-GGUF:a-Q4_0.gguf"]
    Engine("us/a-GGUF:Q4_0", offline=True)


def test_a_folder_stays_and_so_do_trained_heads_unless_forced(hub, folder):
    Engine(folder)
    label = Checkpoint.find(Model(folder), offline=True).label
    (heads := Path(os.environ["OUTRIDER_CACHE"], "heads", f"{label}-mtp")).mkdir(parents=True)
    with pytest.raises(OutriderError, match="There is no other"):
        invoke("rm", folder, "other")
    assert listed()[str(folder)][1]
    assert "--force" in invoke("rm", folder, "--yes").stderr and heads.exists()
    invoke("rm", folder.name, "--force")
    assert not listed() and not heads.exists() and (folder / "model.safetensors").exists()


def test_other_programs_models_are_listed_only_if_we_can_run_them(hub, folder, tmp_path):
    hub.repositories["us/bert"] = shutil.copytree(folder, tmp_path / "bert")
    tiny.edit_json(tmp_path / "bert/config.json", model_type="bert")
    for name in ("us/tiny", "us/bert"):
        for file in ("config.json", "model.safetensors"):
            hf_hub_download(name, file)
    assert list(listed()) == ["tiny:1k"] and len(scan_cache_dir(constants.HF_HUB_CACHE).repos) == 2


@pytest.mark.parametrize(
    ("share", "advice"),
    [
        (0.99, "With weights=q5 it would fit"),
        (0.5, "type Q3_K_M would fit"),
        (0.1, "smaller model"),
    ],
)
def test_a_model_that_does_not_fit_is_not_downloaded(hub, plain, monkeypatch, share, advice):
    monkeypatch.setattr(machine, "usable_memory", lambda: int(share * plain.weight_bytes))
    with pytest.raises(OutriderError, match=advice):
        invoke("pull", "tiny")
    assert "model.safetensors" not in hub.downloads
