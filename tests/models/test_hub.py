"""The real hub client, against a hub of our own on the loopback interface."""

import json
import os
import shutil
import socket
import subprocess

import pytest
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

from outrider import Engine, Model, OutriderError, Sampling
from outrider.convert.job import write_gguf
from outrider.models.checkpoint import Checkpoint
from outrider.models.file_names import matching_gguf
from outrider.runners.hardware import machine
from tests import tiny
from tests.cli.test_commands import HELLO, OUTRIDER, invoke
from tests.hub import FAULTS
from tests.models.test_gguf import rewritten

SAMPLING = Sampling(max_tokens=6)


@pytest.fixture(scope="module")
def gguf_file(target, tmp_path_factory):
    write_gguf(Model(target), path := tmp_path_factory.mktemp("gguf") / "tiny.gguf")
    return path


@pytest.fixture
def ggufs(hub, gguf_file, tmp_path):
    """As such repositories often do, it has a config.json too."""
    (folder := tmp_path / "ggufs").mkdir()
    for name in ("mmproj-Q4_K_M", "tiny-BF16", "tiny-F16", "tiny-Q4_K_M", "tiny-Q8_0"):
        shutil.copy(gguf_file, folder / f"{name}.gguf")
    (folder / "config.json").write_text('{"model_type": "llama"}')
    hub.repositories |= {"us/tiny-GGUF": folder, "us/quants": folder}
    return folder


def answer(name, **options):
    return Engine(name, threads=1, **options).generate(HELLO, SAMPLING).tokens


@pytest.mark.parametrize("faults", [[], *([fault] for fault in FAULTS), FAULTS], ids=str)
def test_a_mirror_needs_to_serve_only_the_files(hub, plain, faults):
    hub.faults = set(faults)
    assert answer("us/tiny") == plain.generate(HELLO, SAMPLING).tokens
    assert "training_args.bin" not in hub.downloads and not hub.descriptions
    hub.requests.clear()
    assert answer("us/tiny") == plain.generate(HELLO, SAMPLING).tokens
    assert not hub.requests


def test_weights_come_from_the_commit_that_was_first_used(hub, folder, draft, plain):
    Checkpoint.find(Model("us/tiny"), offline=False)
    hub.earlier[hub.commit], hub.commit, hub.repositories["us/tiny"] = folder, "e" * 40, draft
    hub.faults = {"no files by commit"}
    with pytest.raises(OutriderError, match="cache remove snapshots"):
        answer("us/tiny")
    hub.faults = set()
    assert answer("us/tiny") == plain.generate(HELLO, SAMPLING).tokens


def test_a_model_that_release_0_1_fetched_gets_the_template_that_it_left_out(hub, folder, tmp_path):
    (folder / "tokenizer_config.json").write_text("{}")
    assert Engine("us/tiny").chat_template is None
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": tiny.TEMPLATE}))
    (pointer,) = (tmp_path / "ours/snapshots-v1").iterdir()
    pointer.write_text(pointer.read_text().replace('"version": 2, ', ""))
    assert Engine("us/tiny").chat_template == tiny.TEMPLATE


def test_a_model_that_release_0_1_fetched_whole_starts_without_the_hub(hub, tmp_path):
    expected = answer("us/tiny")
    (pointer,) = (tmp_path / "ours/snapshots-v1").iterdir()
    pointer.write_text(pointer.read_text().replace('"version": 2, ', ""))
    hub.requests.clear()
    assert "version" not in json.loads(pointer.read_text())
    assert answer("us/tiny") == expected and not hub.requests


def test_what_another_program_downloaded_runs_offline(hub, ggufs, folder):
    for file in folder.iterdir():
        hf_hub_download("us/tiny", file.name)
    hf_hub_download("us/tiny-GGUF", "tiny-Q8_0.gguf")
    assert answer("us/tiny", offline=True) == answer("us/tiny-GGUF:q8_0", offline=True)


def test_a_repository_with_only_a_pickle_runs(hub, folder, plain):
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    assert answer("us/tiny") == plain.generate(HELLO, SAMPLING).tokens


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("us/unknown", {}, "Check the name"),
        ("us/unknown:Q8_0", {}, "Check the name"),
        ("us/gated", {}, "is gated"),
        (Model("us/tiny", revision="lost"), {}, "no such revision"),
        ("us/tiny", {"offline": True}, "has not been downloaded"),
        ("./no/such/folder", {}, "neither a folder nor a hub name"),
        ("us/tiny-GGUF:Q4_K", {}, "has no Q4_K. Its GGUF files: tiny-BF16.gguf, tiny-F16"),
        ("us/tiny-GGUF:other.gguf", {}, "has no other.gguf. Its GGUF files"),
        ("us/tiny:Q8_0", {}, "has no Q8_0. It has: config.json"),
    ],
)
def test_a_model_that_cannot_be_had_is_explained(hub, ggufs, name, options, message):
    with pytest.raises(OutriderError, match=message):
        Engine(name, **options)


@pytest.mark.parametrize("kept", [["config.json", "tokenizer.json"], ["README.md"], []])
def test_a_repository_with_no_usable_file_lists_what_it_has(hub, folder, kept):
    (folder / "README.md").touch()
    for file in folder.iterdir():
        file.rename(file if file.name in kept else folder / "model.onnx")
    with pytest.raises(OutriderError, match=r"us/tiny has no .* It has: .*model\.onnx"):
        Engine("us/tiny")


def test_a_hub_that_does_not_answer_gets_one_line(tmp_path):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        settings = {"HF_ENDPOINT": f"http://127.0.0.1:{deaf.getsockname()[1]}"}
        settings |= {"NO_PROXY": "127.0.0.1", "HF_HOME": str(tmp_path)}
        command = [*OUTRIDER, "generate", "us/tiny", "Hi"]
        run = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
    assert (run.returncode, run.stderr.count("\n")) == (1, 1)
    assert "Cannot reach the hub" in run.stderr


@pytest.mark.parametrize(
    ("file", "changes", "options", "message"),
    [
        ("config.json", {"model_type": "unheard-of"}, {}, "transformers lacks"),
        ("config.json", {"model_type": "vit"}, {}, "no causal language model"),
        ("config.json", {"quantization_config": {"quant_method": "hqq"}}, {}, "(?i)hqq"),
        ("config.json", {"vocab_size": 1 << 24, "hidden_size": 1 << 16}, {}, "GB of memory"),
        (
            "config.json",
            {"vocab_size": 1 << 24, "hidden_size": 1 << 16},
            {"backend": "torch"},
            "GB of memory",
        ),
        ("config.json", {}, {"max_context": 9999}, "holds 256 tokens"),
        ("generation_config.json", {"top_p": 7}, {}, "top_p"),
        ("tokenizer.json", {"model": 3}, {}, "tokenizer.json is damaged"),
        ("tokenizer.json", {"model": 3}, {"backend": "torch"}, "tokenizer.json is damaged"),
    ],
)
def test_a_model_that_cannot_run_says_why_before_the_download(
    hub, folder, file, changes, options, message
):
    tiny.edit_json(folder / file, **changes)
    with pytest.raises(OutriderError, match=message):
        Engine("us/tiny", **options)
    assert "model.safetensors" not in hub.downloads


@pytest.mark.parametrize(
    "command", [["generate", "Hi"], ["chat"], ["bench"], ["serve", "--port", 0]]
)
def test_a_template_that_cannot_render_stops_a_command_before_the_download(hub, folder, command):
    tiny.edit_json(folder / "tokenizer_config.json", chat_template="{% unheard_of %}")
    with pytest.raises(OutriderError, match=r"chat template failed.*unheard_of"):
        invoke(command[0], "us/tiny", *command[1:])
    assert "model.safetensors" not in hub.downloads
    assert invoke("generate", "us/tiny", "Hi", "--raw", "--max-tokens", 2).stdout


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("us/tiny-GGUF", "tiny-Q4_K_M.gguf"),
        ("us/quants", "tiny-Q4_K_M.gguf"),
        ("https://huggingface.co/us/quants/tree/main", "tiny-Q4_K_M.gguf"),
        ("us/quants/tiny-Q8_0.gguf", "tiny-Q8_0.gguf"),
        ("hf.co/us/tiny-GGUF:latest", "tiny-Q4_K_M.gguf"),
        ("us/tiny-GGUF:Q8_0", "tiny-Q8_0.gguf"),
        ("hf.co/us/tiny-GGUF:f16", "tiny-F16.gguf"),
        ("us/tiny-GGUF:tiny-Q8_0.gguf", "tiny-Q8_0.gguf"),
        ("us/tiny-GGUF:TINY-q8_0.GGUF", "tiny-Q8_0.gguf"),
        ("https://huggingface.co/us/quants/blob/main/tiny-BF16.gguf", "tiny-BF16.gguf"),
    ],
)
def test_a_gguf_file_is_named_as_people_type_it(hub, ggufs, plain, name, file, caplog):
    caplog.set_level("INFO", "outrider.progress")
    assert answer(name) == plain.generate(HELLO, SAMPLING).tokens
    assert hub.downloads == {file} and len(hub.descriptions) <= 1 and file in caplog.text
    hub.requests.clear()
    answer(name)
    assert not hub.requests


@pytest.mark.parametrize("fault", FAULTS)
def test_a_gguf_file_is_found_on_a_mirror(hub, ggufs, fault):
    hub.faults = {fault}
    (ggufs / "config.json").unlink()
    assert answer("us/tiny-GGUF") and hub.downloads == {"tiny-Q4_K_M.gguf"}


@pytest.mark.parametrize("faults", [[], ["no description"]], ids=str)
@pytest.mark.parametrize("has_mmproj", [False, True])
def test_a_gguf_file_sees_only_if_its_repository_has_an_mmproj_file(
    hub, ggufs, gguf_file, has_mmproj, faults
):
    hub.faults = set(faults)
    template = (
        "{% for m in messages %}{% if m.content is string %}{{ m.content }}{% else %}"
        "{% for part in m.content %}{{ part.text or '<|start|>' }}{% endfor %}"
        "{% endif %}{% endfor %}"
    )
    rewritten(gguf_file, ggufs / "tiny-Q4_K_M.gguf", {"tokenizer.chat_template": template})
    (ggufs / "mmproj-Q4_K_M.gguf").rename(ggufs / ("mmproj-F16.gguf" if has_mmproj else "other"))
    assert Engine("us/tiny-GGUF").sees_images == has_mmproj
    assert Engine("us/tiny-GGUF", offline=True).sees_images == has_mmproj
    assert hub.downloads == {"tiny-Q4_K_M.gguf"}
    hub.requests.clear()
    assert Engine("us/tiny-GGUF").sees_images == has_mmproj
    assert not hub.requests or (faults and not has_mmproj)


def test_a_split_gguf_file_in_a_folder_of_the_repository_is_fetched_whole(hub, ggufs, gguf_file):
    (ggufs / "Q6_K").mkdir()
    rewritten(gguf_file, ggufs / "Q6_K/tiny.gguf", split_max_tensors=8)
    assert answer("us/tiny-GGUF:q6_k") and len(hub.downloads) == 3


@pytest.mark.parametrize(
    ("keys", "memory", "message"),
    [
        ({"general.architecture": "rwkv9"}, 1 << 30, "architecture 'rwkv9'"),
        ({"tokenizer.ggml.pre": "runes"}, 1 << 30, "pre-tokenizer 'runes'"),
        ({}, 1000, "of memory"),
    ],
)
def test_a_gguf_file_is_checked_by_its_header(
    hub, ggufs, gguf_file, monkeypatch, keys, memory, message
):
    rewritten(gguf_file, ggufs / "tiny-Q4_K_M.gguf", keys)
    monkeypatch.setattr(machine, "usable_memory", lambda: memory)
    with pytest.raises(OutriderError, match=message):
        Engine("us/tiny-GGUF")
    assert not hub.downloads


def test_without_a_tag_the_preferred_types_come_first_and_no_companion_file_is_taken():
    names = ["m-IQ2_S.gguf", "mtp-m-Q8_0.gguf", "m-UD-Q4_K_M.gguf", "m.q4_k_m.gguf", "m-Q6_K.gguf"]
    assert matching_gguf(names, None) == [names[n] for n in (3, 2, 4, 0)]
