"""The ways in which one model's tensors may be stored: wrapped, fused, in FP8 or in MXFP4."""

import json

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from outrider import Engine, Model, OutriderError
from outrider.convert.job import write_gguf
from tests import published, tiny
from tests.runners.test_cpu import TOKENS, TOLERANCE, error, load, read

_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
_VISION |= {"num_attention_heads": 2, "image_size": 32, "patch_size": 8}
_QWEN_VISION = {
    "depth": 1,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_heads": 2,
    "out_hidden_size": 64,
}
WRAPPED = {
    "gemma3": ("gemma3_text", {"vision_config": _VISION, "mm_tokens_per_image": 4}),
    "gemma4": ("gemma4_text", {}),
    "mistral3": ("ministral3", {"vision_config": _VISION | {"head_dim": 8}}),
    "qwen3_5": ("qwen3_5_text", {"vision_config": _QWEN_VISION}),
}


def rewrite(folder, change):
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file({n: t.contiguous() for n, t in tensors.items()}, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize("wrapper", WRAPPED)
def test_the_text_model_inside_a_wrapper_runs_without_the_files_of_its_encoders(tmp_path, wrapper):
    family, settings = WRAPPED[wrapper]
    text = tiny.RANDOM_MODELS[family](pad_token_id=0).config
    config = transformers.AutoConfig.for_model(wrapper, text_config=text, **settings)
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(
        config, attn_implementation="eager"
    )
    tiny.save(tiny.rounded(model.eval()), tmp_path)
    names = load_file(tmp_path / "model.safetensors")
    index = {n: "model" if "language_model" in n or "lm_head" in n else "absent" for n in names}
    index = {"weight_map": {name: f"{file}.safetensors" for name, file in index.items()}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    assert error(read(load(tmp_path, "bf16"), TOKENS), model) < TOLERANCE


def test_a_stored_head_counts_where_only_the_wrapper_says_that_it_is_tied(folder, target):
    text = json.loads((folder / "config.json").read_text())
    wrapper = {"model_type": "mistral3", "text_config": text, "tie_word_embeddings": True}
    (folder / "config.json").write_text(json.dumps(wrapper))
    np.testing.assert_array_equal(read(load(folder), TOKENS), read(load(target), TOKENS))


@pytest.mark.parametrize("family", ["qwen3_5_moe_text", "lfm3"])
def test_tensors_as_transformers_holds_them_in_memory_give_the_same_bits(tmp_path, family):
    """There the experts are fused, and LFM3's gate has another name."""
    model = tiny.RANDOM_MODELS[family]()
    folders = (
        tiny.save(model, tmp_path / "a"),
        tiny.save(model, tmp_path / "b", save_original_format=False),
    )
    usual, other = (load_file(folder / "model.safetensors").keys() for folder in folders)
    assert usual != other
    np.testing.assert_array_equal(*(read(load(folder), TOKENS) for folder in folders))


@pytest.mark.parametrize("block", [None, (40, 48)])
def test_fp8_weights_take_their_scales(tmp_path, block):
    model = tiny.rounded(tiny.RANDOM_MODELS["ministral3"]())
    random = torch.Generator().manual_seed(0)

    def to_fp8(tensors):
        for name, weight in model.named_parameters():
            if "_proj" in name:
                (rows, columns), (height, width) = weight.shape, block or weight.shape
                grid = -(-rows // height), -(-columns // width)
                scales = 2.0 ** -torch.randint(5, 9, grid, generator=random)
                spread = torch.kron(scales, torch.ones(height, width))[:rows, :columns]
                tensors[name] = (weight.data / spread).to(torch.float8_e4m3fn)
                tensors[f"{name}_scale_inv"] = scales.squeeze() if block is None else scales
                weight.data = tensors[name].float() * spread

    rewrite(tiny.save(model, tmp_path), to_fp8)
    settings = {"quant_method": "fp8", "weight_block_size": block}
    tiny.edit_json(tmp_path / "config.json", quantization_config=settings)
    assert error(read(load(tmp_path, "bf16"), TOKENS), model) < TOLERANCE
    rewrite(tmp_path, lambda tensors: tensors.pop("model.layers.0.mlp.up_proj.weight_scale_inv"))
    with pytest.raises(OutriderError, match=r"lack .*up_proj\.weight_scale_inv"):
        load(tmp_path)


def test_mxfp4_experts_keep_their_values_and_their_size(tmp_path):
    model = tiny.rounded(tiny.RANDOM_MODELS["gpt_oss"]())
    rewrite(tiny.save(model, tmp_path), lambda tensors: published.to_mxfp4(model, tensors))
    tiny.edit_json(tmp_path / "config.json", quantization_config={"quant_method": "mxfp4"})
    assert error(read(load(tmp_path, "bf16"), TOKENS), model) < TOLERANCE
    write_gguf(Model(tmp_path), tmp_path / "m.gguf")
    expected = model.model.layers[1].mlp.experts.gate_up_proj[2, :, 2 * 5 + 1].detach()
    for source in (tmp_path, tmp_path / "m.gguf"):
        weights = load(source, None).weights
        np.testing.assert_array_equal(weights.matrix("1.2.gate_up").row(96 + 5), expected)
        assert weights.placements["1.2.gate_up"][0].size == 192 * 64 * 17 // 32


def _swap_taps(tensors, config):
    name = "model.layers.0.linear_attn.conv1d.weight"
    tensors[name] = tensors[name][..., [1, 0, 2, 3]]


def _pair_neighbours(tensors, config):
    """With queries and keys reordered alike, only RoPE's pairing changes."""
    order = torch.tensor([*range(0, 8, 2), *range(1, 8, 2), *range(8, 32)])
    for name in [n for n in tensors if "self_attn.q_" in n or "self_attn.k_" in n]:
        heads = tensors[name].unflatten(0, (-1, 32))
        step = 2 if "q_proj" in name else 1  # every other 32 rows are a gate
        heads[::step] = heads[::step][:, order]


def _tile_heads(tensors, config):
    config["tiled_value_heads"] = True


@pytest.mark.parametrize("mistake", [_swap_taps, _pair_neighbours, _tile_heads])
def test_the_tolerance_catches_a_wrong_tap_pairing_or_head_mapping(tmp_path, mistake):
    model, config = tiny.rounded(tiny.RANDOM_MODELS["qwen3_5_text"]()), {}
    rewrite(tiny.save(model, tmp_path), lambda tensors: mistake(tensors, config))
    tiny.edit_json(tmp_path / "config.json", **config)
    assert error(read(load(tmp_path, "bf16"), TOKENS), model) > 10 * TOLERANCE


@pytest.mark.parametrize(
    ("family", "change", "named"),
    [
        ("qwen3_5_text", {"attention_bias": True}, "attention_bias"),
        ("qwen3_5_text", {"linear_value_head_dim": 24}, "linear_value_head_dim"),
        ("qwen3_5_text", {"output_gate_type": "sigmoid"}, "output_gate_type"),
        ("qwen3", {"is_causal": False}, "is_causal"),
        ("lfm3", {"rope_parameters": {"rope_theta": 500.0}}, "rope_parameters by layer type"),
        ("lfm2", {"conv_bias": True}, "conv_bias"),
        ("lfm2", {"layer_types": ["conv", "mamba", "conv"]}, "layer_types"),
        ("gemma4_text", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4_text", {"per_layer_config": {"01": {"sliding_window": 9}}}, "per_layer_config"),
        ("gemma4_text", {"num_kv_shared_layers": 3}, "no earlier one to share"),
    ],
)
def test_a_setting_that_we_lack_is_refused_by_name(folder, family, change, named):
    settings = {"rope_parameters": None} | tiny.QUIRKS[family] | change
    tiny.edit_json(folder / "config.json", **settings, model_type=family)
    with pytest.raises(OutriderError, match=named):
        Engine(folder, backend="native")
