import json
import shlex
import socket

import pytest
from typer.testing import CliRunner

from outrider import Engine, Model, OutriderError
from outrider.cli import app, flags
from outrider.convert.job import write_gguf
from tests import tiny


def outrider(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


def test_the_version_names_the_kernels(monkeypatch):
    monkeypatch.setenv("OUTRIDER_ISA", "portable")
    assert "kernels portable" in outrider("--version")


def test_the_cache_is_listed_and_emptied_but_heads_need_force(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("OUTRIDER_CACHE", str(tmp_path))
    Engine(folder, drafters="self")
    (tmp_path / "heads/trained").mkdir(parents=True)
    assert [row.split()[1] for row in outrider("cache").splitlines()[2:]] == [
        "weights",
        "heads",
        "skips",
        "models",
        "versions",
    ]
    for names, message in {"all": "--force", "../model": "nothing named"}.items():
        with pytest.raises(OutriderError, match=message):
            outrider("cache", "remove", names)
    outrider("cache", "remove", "model-*")
    assert len(outrider("cache", "list").splitlines()) == 3
    outrider("cache", "remove", "all", "--force")
    assert len(outrider("cache").splitlines()) == 2 and Engine(folder)


def test_a_pair_is_exported_or_the_obstacle_is_named(target, draft, tmp_path, monkeypatch):
    def export(peer, other=draft):
        return outrider("pair", target, "--candidate", other, "--export", peer)

    assert json.loads(shlex.split(export("vllm"))[-1])["model"] == str(draft)
    assert f"STANDALONE --speculative-draft-model-path {draft}" in export("sglang")
    monkeypatch.chdir(tmp_path)
    *conversions, server = map(shlex.split, export("llama.cpp").splitlines())
    for command in conversions:
        outrider(*command[1:])
    assert Engine(server[2], drafters=f"model:{server[4]}")

    stranger = tiny.save(
        tiny.random_llama(vocab_size=328), tmp_path, tiny.byte_level_tokenizer("objects")
    )
    with pytest.raises(OutriderError, match="one vocabulary"):
        export("vllm", stranger)
    for other in (draft, stranger):
        exec(export("transformers", other), ran := {})
        assert ran["output"].shape[1] > ran["inputs"].input_ids.shape[1]


def test_an_unreachable_cluster_and_a_busy_port_are_named(target, tmp_path):
    (tmp_path / "in.txt").write_text("Hi")
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        port = ours.getsockname()[1]
        with pytest.raises(OutriderError, match=f"Cannot reach Ray at 127.0.0.1:{port}"):
            outrider(
                "batch",
                target,
                tmp_path / "in.txt",
                tmp_path / "o.csv",
                "--ray",
                f"127.0.0.1:{port}",
            )
        with pytest.raises(OutriderError, match="Cannot listen"):
            outrider("serve", target, "--port", port)


def test_ray_is_refused_for_a_model_that_writes_no_text(folder, monkeypatch):
    monkeypatch.setattr("outrider.server.process.run", lambda *_: None)
    tiny.edit_json(folder / "config.json", architectures=["BertModel"])
    with pytest.raises(OutriderError, match="--ray serves only a model that writes text"):
        outrider("serve", folder, "--port", 0, "--ray", "local")


@pytest.mark.parametrize("command", ["pair", "batch"])
def test_an_engine_that_only_probes_or_downloads_is_closed(
    hub, target, tmp_path, monkeypatch, command
):
    def recorded(*arguments, engine=flags.EngineFlags.engine):
        engines.append(engine(*arguments))
        return engines[-1]

    engines = []
    monkeypatch.setattr(flags.EngineFlags, "engine", recorded)
    if command == "pair":
        outrider("pair", target, "--backend", "torch")
    else:
        hub.repositories["us/a-GGUF"] = tmp_path / "files"
        write_gguf(Model(target), tmp_path / "files/a-Q8_0.gguf")
        (tmp_path / "in.txt").write_text("Hi")
        outrider("batch", "us/a-GGUF", tmp_path / "in.txt", tmp_path / "o.csv", "--max-tokens", 2)
    with pytest.raises(OutriderError, match="closed"):
        engines[0].generate("Hi")


@pytest.mark.parametrize("bits", [(8, 16), (16, 8)])
def test_a_job_does_not_go_on_with_other_kv_bits(target, tmp_path, bits):
    (tmp_path / "in.txt").write_text("Hi")
    command = ["batch", target, tmp_path / "in.txt", tmp_path / "o.csv", "--max-tokens", 2]
    outrider(*command, "--kv-bits", bits[0])
    with pytest.raises(OutriderError, match="another kv_bits"):
        outrider(*command, "--kv-bits", bits[1])
