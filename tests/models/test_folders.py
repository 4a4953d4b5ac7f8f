import codecs
import json
import os

import pytest
import torch
from safetensors.torch import load_file

from outrider import Engine, Model, OutriderError, Sampling
from outrider.convert.job import write_gguf
from tests import tiny


@pytest.mark.parametrize("file", ["config.json", "tokenizer.json", "model.safetensors"])
def test_a_missing_file_is_named(folder, file):
    (folder / file).unlink()
    with pytest.raises(OutriderError, match=f"has no {file}"):
        Engine(folder)


@pytest.mark.parametrize("kept", [0, 0.01, 0.9])
@pytest.mark.parametrize(
    "file",
    [
        "config.json",
        "generation_config.json",
        "tokenizer.json",
        "tokenizer_config.json",
        "model.safetensors",
    ],
)
def test_a_file_cut_short_is_named(folder, file, kept):
    data = (folder / file).read_bytes()
    (folder / file).write_bytes(data[: int(kept * len(data))])
    with pytest.raises(OutriderError, match=f"{file} is damaged or cut short"):
        Engine(folder)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "mamba"}, "architecture 'mamba'"),
        ({"rope_scaling": {"type": "dynamic"}}, "RoPE scaling 'dynamic'"),
        ({"rope_parameters": {"rope_type": "dynamic"}}, "RoPE scaling 'dynamic'"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"hidden_act": "gelu"}, "hidden_act 'gelu'"),
        ({"quantization_config": {"bits": 4}}, "already quantised"),
        ({"hidden_size": "big"}, "hidden_size in"),
        ({"num_key_value_heads": 3}, "multiple of num_key_value_heads"),
        ({"num_hidden_layers": 3}, "lack model.layers.2"),
        ({"intermediate_size": 128}, "config.json implies"),
        ({"eos_token_id": "end"}, "eos_token_id in"),
    ],
)
def test_a_config_that_we_cannot_honour_is_refused(folder, changes, message):
    tiny.edit_json(folder / "config.json", **changes)
    with pytest.raises(OutriderError, match=message):
        Engine(folder, backend="native")


def test_a_missing_shard_and_one_outside_the_folder_are_named(tmp_path):
    tiny.save(tiny.random_llama(), tmp_path, max_shard_size="100KB")
    (shard := sorted(tmp_path.glob("*.safetensors"))[1]).unlink()
    with pytest.raises(OutriderError, match=f"has no {shard.name}"):
        Engine(tmp_path)
    tiny.edit_json(tmp_path / "model.safetensors.index.json", weight_map={"a": "../b"})
    with pytest.raises(OutriderError, match="outside its folder"):
        Engine(tmp_path)


def test_weights_that_are_not_numbers_are_named(tmp_path):
    model = tiny.random_llama()
    model.lm_head.weight.data[3, 3] = torch.nan
    with pytest.raises(OutriderError, match=r"lm_head\.weight holds NaN"):
        Engine(tiny.save(model, tmp_path))


def test_json_saved_on_windows_just_works(folder, plain):
    for file in folder.glob("*.json"):
        text = json.dumps(json.loads(file.read_bytes()), indent=1).replace("\n", "\r\n")
        file.write_bytes(codecs.BOM_UTF8 + text.encode())
    sampling = Sampling(max_tokens=5)
    assert Engine(folder).generate("Hi", sampling).tokens == plain.generate("Hi", sampling).tokens


def test_the_tokenizer_and_the_template_can_come_from_elsewhere(folder, target, plain, tmp_path):
    (folder / "tokenizer.json").unlink()
    (file := tmp_path / "template.jinja").write_text("[{{ messages[0].content }}]{{ eos_token }}")
    for tokenizer, template in [(target, file), (target / "tokenizer.json", file.read_text())]:
        engine = Engine(Model(folder, tokenizer=tokenizer, chat_template=template))
        assert engine.encode([{"role": "user", "content": "Hi"}]) == plain.encode("[Hi]<|end|>")


@pytest.mark.parametrize(
    "template", ["{% if %}", "{{ raise_exception('no') }}", "{{ messages.__class__.__mro__[1] }}"]
)
def test_a_template_that_fails_or_reaches_out_is_an_error(target, template):
    with pytest.raises(OutriderError, match="chat template failed"):
        Engine(Model(target, chat_template=template)).encode([{"role": "user", "content": "Hi"}])


@pytest.mark.parametrize(
    "change", [{"activation_function": "relu"}, {"scale_attn_by_inverse_layer_idx": True}]
)
def test_a_gpt2_with_other_arithmetic_is_refused(tmp_path, change):
    with pytest.raises(OutriderError, match=next(iter(change))):
        Engine(tiny.save(tiny.random_gpt2(**change), tmp_path), backend="native")


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_an_option_that_is_switched_off_with_a_negative_number_is_off(folder, backend):
    off = {"top_k": -1, "repetition_penalty": 0, "max_new_tokens": -1, "min_new_tokens": 2.0}
    tiny.edit_json(folder / "generation_config.json", do_sample=True, **off)
    engine = Engine(folder, backend=backend)
    assert engine.default_sampling == Sampling(temperature=1, top_k=0, min_tokens=2)
    assert len(engine.generate("Hi", Sampling(max_tokens=2)).tokens) == 2


@pytest.mark.parametrize("form", ["whole", "sharded", "before torch 1.6"])
@pytest.mark.parametrize("backend", ["native", "torch"])
def test_pickled_weights_give_the_same_tokens(folder, target, form, backend):
    tensors = load_file(target / "model.safetensors")
    (folder / "model.safetensors").unlink()
    files = {n: f"{len(n) % 2}.bin" if form == "sharded" else "pytorch_model.bin" for n in tensors}
    for file in set(files.values()):
        own = {name: tensor for name, tensor in tensors.items() if files[name] == file}
        torch.save(own, folder / file, _use_new_zipfile_serialization="before" not in form)
    if form == "sharded":
        index = {"metadata": {}, "weight_map": files}
        (folder / "pytorch_model.bin.index.json").write_text(json.dumps(index))
    found, expected = (
        Engine(each, backend=backend).generate("Hi", Sampling(max_tokens=5, logprobs=0))
        for each in (folder, target)
    )
    assert found.logprobs == expected.logprobs


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_code_in_a_pickle_is_not_run(folder, backend):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(folder / "ran"),)

    (folder / "model.safetensors").unlink()
    torch.save({"lm_head.weight": Trap()}, folder / "pytorch_model.bin")
    with pytest.raises(OutriderError):
        Engine(folder, backend=backend)
    assert not (folder / "ran").exists()


def test_tokens_that_the_model_suppresses_are_never_written(folder, plain):
    (usual,) = plain.generate("Hi", Sampling(max_tokens=1)).tokens
    tiny.edit_json(folder / "generation_config.json", suppress_tokens=[usual, 10**6])
    write_gguf(Model(folder), folder / "m.gguf")
    for source in (folder, folder / "m.gguf"):
        result = Engine(source).generate("Hi", Sampling(max_tokens=9, logit_bias={5: 1}))
        assert usual not in result.tokens


@pytest.mark.parametrize("kind", ["image", "input_audio"])
def test_a_part_that_is_not_text_is_refused_by_its_type(plain, kind):
    with pytest.raises(OutriderError, match=f"part of type '{kind}'. Only text"):
        plain.generate(
            [{"role": "user", "content": [{"type": "text", "text": "Hi"}, {"type": kind}]}]
        )
