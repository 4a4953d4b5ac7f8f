"""SmolVLM reads a word, from safetensors and from the files of llama.cpp's converter."""

import json

import numpy as np
import pytest
from huggingface_hub import snapshot_download
from PIL import Image, ImageDraw, ImageFont
from safetensors.numpy import save_file
from transformers import AutoProcessor

from outrider import Engine, Model, OutriderError, Sampling
from tests.full import converters
from tests.full.test_ollama import command
from tests.seeing import asking, bodies, in_base64
from tests.serving import serving

pytestmark = [pytest.mark.full, pytest.mark.download]

SMOLVLM, QUESTION = "HuggingFaceTB/SmolVLM-256M-Instruct", "What word is in the picture?"
WORD = Image.new("RGB", (640, 160), "white")
ImageDraw.Draw(WORD).text((30, 30), "HARBOUR", "black", ImageFont.load_default(80))


@pytest.fixture(scope="module")
def folder():
    return snapshot_download(SMOLVLM, allow_patterns=["*.json", "model.safetensors"])


@pytest.fixture(scope="module")
def file(folder, tmp_path_factory):
    path = tmp_path_factory.mktemp("gguf") / "smolvlm.gguf"
    text, projector = ["--outfile", path], ["--mmproj", "--outfile", path.with_stem("mmproj-F16")]
    converters.convert_hf_to_gguf(
        [([folder, "--outtype", "f16", *each], "smollm") for each in (text, projector)]
    )
    return path


def read(model):
    return Engine(model).generate(asking(WORD, QUESTION), Sampling(max_tokens=16)).text.upper()


def test_its_prompt_is_that_of_transformers(folder):
    chat = asking(WORD, QUESTION)
    theirs = AutoProcessor.from_pretrained(folder).apply_chat_template(
        chat, add_generation_prompt=True, tokenize=True
    )
    assert [list(map(int, Engine(SMOLVLM).encode(chat)))] == theirs


@pytest.mark.parametrize("is_gguf", [False, True])
def test_all_apis_read_the_word(is_gguf, file):
    with serving(file if is_gguf else SMOLVLM) as server:
        for path, (body, text_of) in bodies(in_base64(WORD), QUESTION).items():
            assert "HARBOUR" in text_of(json.loads(server.call(path, body).text)).upper()


def test_so_does_llama_cpp(file):
    assert "HARBOUR" in read(Model(file, backend="llama.cpp"))


def test_and_a_model_of_ollamas(file, tmp_path, monkeypatch):
    (tmp_path / "Modelfile").write_text(f"FROM {file}\nFROM {file.with_stem('mmproj-F16')}\n")
    with converters.ollama_server(tmp_path) as environment:
        command(environment, "create", "eyes", "-f", tmp_path / "Modelfile")
    monkeypatch.setenv("OLLAMA_MODELS", environment["OLLAMA_MODELS"])
    assert "HARBOUR" in read("ollama:eyes")


def test_a_damaged_mmproj_file_is_named(file, tmp_path):
    (tmp_path / file.name).symlink_to(file)
    whole = file.with_stem("mmproj-F16").read_bytes()
    (tmp_path / "mmproj-F16.gguf").write_bytes(whole[: len(whole) // 2])
    with pytest.raises(OutriderError, match="mmproj-F16"):
        read(tmp_path / file.name)


def test_an_adapter_for_the_encoder_of_a_gguf_file_is_refused_at_an_image(file, tmp_path):
    (tmp_path / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    module = "base_model.model.model.vision_model.encoder.layers.0.self_attn.q_proj"
    halves = {"A": np.ones((2, 768), np.float32), "B": np.ones((768, 2), np.float32)}
    tensors = {f"{module}.lora_{role}.weight": half for role, half in halves.items()}
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    with pytest.raises(OutriderError, match="changes the image encoder"):
        read(Model(file, adapter=tmp_path))
