"""What llama.cpp and Ollama make of a checkpoint runs as `transformers` runs that checkpoint."""

import copy
import re
import shutil
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np
import pytest
import torch
from huggingface_hub import snapshot_download

from outrider import Engine, Model, Sampling
from outrider.architectures.weight import Weight
from outrider.models.checkpoint import Checkpoint
from tests import published, shipped, tiny
from tests.full import converters
from tests.models.test_ollama import assert_same_mtp_layer
from tests.runners.test_cpu import TOKENS, TOLERANCE, error, load, read
from tests.test_real_models import SMALL

pytestmark = [pytest.mark.full, pytest.mark.download]


@dataclass
class Case:
    family: str
    tokenizer: str
    settings: dict = field(default_factory=dict)  # beside the family's quirks
    wrapper: str | None = None
    config: dict = field(default_factory=dict)  # keys that only the maker's config.json has
    fp8: bool = False


_GEMMA_TOKENS = "sentencepiece of Gemma"
_GEMMA3 = {"num_hidden_layers": 6, "sliding_window_pattern": 6, "rope_theta": 1e6}
_GEMMA3_4B = _GEMMA3 | {
    "num_hidden_layers": 34,  # by which Ollama knows the numbers of heads
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "max_position_embeddings": 131_072,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}
_GEMMA4 = {"vocab_size_per_layer_input": published.VOCAB, "pad_token_id": 0}
_GLOBAL_HEADS = {"global_head_dim": 32}
_ONE_GLOBAL_HEAD = _GLOBAL_HEADS | {"num_global_key_value_heads": 1}
_GEMMA4_31B = _GEMMA4 | _ONE_GLOBAL_HEAD | {"attention_k_eq_v": True, "enable_moe_block": False}
_GEMMA4_31B |= {"num_kv_shared_layers": 0, "hidden_size_per_layer_input": 0}
_HYBRID = {"num_hidden_layers": 4, "layer_types": ["linear_attention"] * 3 + ["full_attention"]}
_DEEPSEEK_YARN = tiny.YARN | {"attn_factor": 0.8782488562869419}
_PHI3_4K = {"max_position_embeddings": 4096, "rope_scaling": None, "partial_rotary_factor": 1.0}
CASES = {
    "gpt2": Case("gpt2", "gpt-2", config={"n_ctx": 256}),
    "llama": Case("llama", "llama-bpe"),
    "llama_2": Case("llama", "sentencepiece", {"rope_scaling": None}),
    "llama_with_wide_heads": Case("llama", "gpt-2", {"rope_scaling": None, "head_dim": 32}),
    "mistral": Case("mistral", "sentencepiece", {"sliding_window": None}),
    "mixtral": Case("mixtral", "sentencepiece"),
    "ministral3": Case("ministral3", "tekken"),
    "ministral3_with_images": Case("ministral3", "tekken", wrapper="mistral3"),
    "ministral3_in_fp8": Case("ministral3", "tekken", fp8=True),
    "qwen2": Case("qwen2", "qwen2", {"use_sliding_window": False}),
    "qwen3": Case("qwen3", "qwen2"),
    "qwen3_of_deepseek": Case("qwen3", "qwen2", {"rope_scaling": _DEEPSEEK_YARN}),
    "qwen3_with_attention_factor": Case(
        "qwen3", "qwen2", {"rope_scaling": tiny.YARN | {"attention_factor": 1.3}}
    ),
    "qwen3_moe": Case("qwen3_moe", "qwen2", {"norm_topk_prob": True}),
    "qwen3_next": Case("qwen3_next", "qwen2", _HYBRID),
    "qwen3_5": Case("qwen3_5_text", "qwen35", _HYBRID, "qwen3_5"),
    "qwen3_5_moe": Case("qwen3_5_moe_text", "qwen35", _HYBRID, "qwen3_5_moe"),
    "gemma2": Case("gemma2", _GEMMA_TOKENS, {"rope_theta": 1e4}),
    "gemma3_1b": Case("gemma3_text", _GEMMA_TOKENS, _GEMMA3 | {"rope_scaling": None}),
    "gemma3_4b": Case("gemma3_text", _GEMMA_TOKENS, _GEMMA3_4B, "gemma3"),
    "gemma4": Case("gemma4_text", "gemma4", _GEMMA4, "gemma4", _GLOBAL_HEADS),
    "gemma4_31b": Case("gemma4_text", "gemma4", _GEMMA4_31B, "gemma4", _ONE_GLOBAL_HEAD),
    "gemma4_unified": Case("gemma4_unified_text", "gemma4", {"pad_token_id": 0}, "gemma4_unified"),
    "lfm2": Case("lfm2", "lfm2"),
    "lfm2_moe": Case("lfm2_moe", "lfm2", {"num_experts": 12}),
    "lfm3": Case("lfm3", "lfm2"),
    "gpt_oss": Case(
        "gpt_oss", "gpt-4o", config={"experts_per_token": 4, "initial_context_length": 64}
    ),
    "smollm3": Case("smollm3", "llama-bpe"),
    "smollm3_of_another_pattern": Case("smollm3", "llama-bpe", {"no_rope_layers": [1, 0, 0, 1]}),
    "phi3": Case("phi3", "sentencepiece", _PHI3_4K),
    "phi4_mini": Case("phi3", "gpt-4o"),
}
NOT_IN_OLLAMA = {"gpt2", "mistral", "qwen3", "qwen3_moe", "gemma4_unified_text", "lfm3", "smollm3"}
NEWER_THAN_QUANTISER = {"lfm3", "ministral3_in_fp8"}  # conda-forge's is older than the converter
WITH_MTP = ["qwen3_next", "qwen3_5", "qwen3_5_moe"]


class Saved(NamedTuple):
    folder: Path
    model: torch.nn.Module
    encode: Callable[[str], list[int]]


def saved(case, folder):
    text_model = tiny.RANDOM_MODELS[case.family](vocab_size=published.VOCAB, **case.settings)
    model = published.wrapped(text_model, case.wrapper) if case.wrapper else text_model
    published.save_model(model, folder, case.fp8, **case.config)
    if case.family.startswith(("qwen3_5", "qwen3_next")):
        shipped.save_mtp(folder, text_model)
    return Saved(folder, model, published.save_tokenizer(case.tokenizer, folder))


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    return {n: saved(case, tmp_path_factory.mktemp(n) / "model") for n, case in CASES.items()}


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """A model whose rows are whole blocks of every type."""
    settings = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1}
    return saved(Case("llama", "llama-bpe", settings), tmp_path_factory.mktemp("wide") / "model")


@pytest.fixture(scope="module")
def converted(checkpoints, wide):
    """Return a function that gives llama.cpp's file of a checkpoint."""
    tokenizers = {each.folder: CASES[name].tokenizer for name, each in checkpoints.items()}
    jobs = [
        ([folder, "--outfile", folder.with_suffix(".gguf")], tokenizer)
        for folder, tokenizer in (tokenizers | {wide.folder: "llama-bpe"}).items()
    ]
    log = converters.convert_hf_to_gguf(jobs)

    def file_of(original):
        path = original.folder.with_suffix(".gguf")
        assert path.exists(), re.findall(r".*\n.*\n.*\n\w*Error.*", log)
        return path

    return file_of


@pytest.fixture(scope="module")
def ollama_create(tmp_path_factory):
    with converters.ollama(tmp_path_factory.mktemp("ollama")) as create:
        yield create


def assert_same_model(path, original):
    assert error(read(load(path, "bf16"), TOKENS), original.model) < TOLERANCE
    engine = Engine(path, drafters="none")
    for text in published.TEXTS:
        assert engine.encode(text) == original.encode(text)


def test_every_family_has_a_case():
    assert {case.family for case in CASES.values()} == tiny.RANDOM_MODELS.keys()


@pytest.mark.parametrize("name", CASES)
def test_a_file_from_llama_cpps_converter_is_the_same_model(name, checkpoints, converted):
    assert_same_model(path := converted(checkpoints[name]), checkpoints[name])
    assert not Checkpoint.find(Model(path), True).gguf.is_in_ollamas_dialect


@pytest.mark.parametrize(
    "name", [n for n, case in CASES.items() if case.family not in NOT_IN_OLLAMA and not case.fp8]
)
def test_a_file_from_ollama_create_is_the_same_model(name, checkpoints, ollama_create, tmp_path):
    original = checkpoints[name]
    assert_same_model(ollama_create(original.folder, tmp_path / "blob"), original)


@pytest.mark.parametrize("name", WITH_MTP)
def test_both_keep_the_mtp_layer(name, checkpoints, converted, ollama_create, tmp_path):
    original = checkpoints[name]
    for path in (converted(original), ollama_create(original.folder, tmp_path / "blob")):
        assert_same_mtp_layer(path, original.folder)


def test_ollamas_smollm2_cuts_text_as_its_maker_does(ollama_create, tmp_path):
    folder = snapshot_download(SMALL, allow_patterns=["*.json", "model.safetensors"])
    own = shutil.copytree(folder, tmp_path / "model", ignore=shutil.ignore_patterns("onnx"))
    path = ollama_create(own, tmp_path / "blob", "--quantize", "q4_K_M")
    theirs, original = Engine(path, drafters="none"), Engine(SMALL, drafters="none")
    for text in [*published.TEXTS, "a  1 (b)", tiny.topics["formatstrings"]]:
        assert theirs.encode(text) == original.encode(text)
    question = [{"role": "user", "content": "What is the capital of France?"}]
    assert "Paris" in theirs.generate(question, Sampling(max_tokens=12, temperature=0)).text


@pytest.mark.parametrize("name", [name for name in CASES if name not in NEWER_THAN_QUANTISER])
def test_every_family_runs_after_llama_quantize(name, checkpoints, converted, tmp_path):
    original, path = checkpoints[name], tmp_path / "m.gguf"
    converters.llama_quantize("--allow-requantize", converted(original), path, "Q8_0")
    assert "Q8_0" in {tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors}
    routed = any("experts" in name for name, _ in original.model.named_parameters())
    assert error(read(load(path, None), TOKENS), original.model) < (0.15 if routed else 0.08)


@pytest.fixture(scope="module")
def importance(wide, converted):
    """The smallest types are made only with llama.cpp's measure of which inputs matter."""
    text, path = wide.folder.with_name("text"), wide.folder.with_name("imatrix.gguf")
    text.write_text(tiny.topics["types"][:2000])
    converters.llama_imatrix("-m", converted(wide), "-f", text, "-o", path, "-c", "64", "-t", "1")
    return path


EXACT = ["Q1_0", "TQ1_0", "TQ2_0", "IQ1_S", "IQ1_M", "IQ3_XXS", "IQ3_S", "IQ4_NL", "IQ4_XS"]
EXACT += ["Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0"]


@pytest.mark.parametrize("kind", [*EXACT, "IQ2_XXS", "IQ2_XS", "IQ2_M"])
def test_every_type_has_the_values_that_llama_cpp_reads(
    kind, wide, converted, importance, tmp_path
):
    path, floats = tmp_path / "m.gguf", tmp_path / "floats.gguf"
    tables = ["--token-embedding-type", "bf16", "--output-tensor-type", "bf16"]
    options = ["--pure", "--imatrix", importance, *tables]
    converters.llama_quantize(*options, converted(wide), path, kind, "1")
    converters.llama_quantize("--allow-requantize", path, floats, "F32", "1")

    model, theirs = copy.deepcopy(wide.model), Checkpoint.find(Model(floats), True).tensors()
    for name, weight in model.named_parameters():
        described = Weight({name: len(weight)}, *weight.shape[1:])
        weight.data = torch.tensor(theirs.read(name, described, 0, len(weight)))
    runner, expected = load(path, None), model.model.layers[0].mlp.down_proj.weight.detach().numpy()
    found = np.array([runner.weights.matrix("0.down").row(n) for n in range(256)])
    if kind in EXACT:
        np.testing.assert_array_equal(found, expected)
        assert error(read(runner, TOKENS), model) < 0.08
    else:  # rounding again adds little to the type's own error
        original = wide.model.model.layers[0].mlp.down_proj.weight.detach().numpy()
        assert (found - original).std() < 1.1 * (expected - original).std()
