"""An adapter that PEFT wrote gives PEFT's logits once it is merged."""

import copy
import inspect
import json
import shutil

import numpy as np
import pytest
import torch

from outrider import Engine, Model, OutriderError, Sampling
from outrider.convert.job import write_gguf
from outrider.image_tokens import has_images
from outrider.models.checkpoint import Checkpoint
from outrider.runners.loading import Loader
from outrider.runners.runtime import Runtime
from tests import tiny
from tests.runners.test_cpu import TOKENS, TOLERANCE, error, read
from tests.seeing import asking, noise, seeing_model

ALL = {"target_modules": "all-linear"}


def adapted(family, folder, **options):
    """Save a base and an adapter for it. Return the base, and PEFT's model."""
    import peft  # slow to import

    base = tiny.rounded(tiny.RANDOM_MODELS[family]())
    tiny.save(base, folder / "base")
    config = peft.LoraConfig(r=4, lora_alpha=6, fan_in_fan_out=family == "gpt2", **options)
    model, random = peft.get_peft_model(copy.deepcopy(base), config), torch.Generator()
    for name, weight in model.named_parameters():
        if "lora_" in name or "modules_to_save" in name:
            weight.data += 0.05 * torch.randn(weight.shape, generator=random)
    model.save_pretrained(folder / "adapter", save_embedding_layers=False)
    tiny.edit_json(
        folder / "adapter/adapter_config.json", base_model_name_or_path=str(folder / "base")
    )
    return base, model.eval()


def logits_of(source, **options):
    model = Model(source, **options)
    return read(Loader(Runtime(1), True).runner(model, Checkpoint.find(model, True)), TOKENS)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", ALL | {"use_rslora": True, "alpha_pattern": {"q_proj": 2}}),
        ("llama", {"target_modules": ["embed_tokens", "v_proj"], "modules_to_save": ["lm_head"]}),
        ("qwen3", ALL | {"use_dora": True}),
        ("qwen3_5_text", ALL),
        ("phi3", ALL),
        ("gpt2", {"target_modules": ["c_attn", "c_fc"]}),
    ],
    ids=str,
)
def test_a_merged_adapter_gives_pefts_logits_and_not_its_bases(family, options, tmp_path):
    base, model = adapted(family, tmp_path, **options)
    merged = logits_of(tmp_path / "base", adapter=tmp_path / "adapter", weights="bf16")
    # The sums are rounded to bfloat16, which the base's weights were not.
    assert error(merged, model) < 5 * TOLERANCE < error(merged, base) / 3
    assert error(logits_of(tmp_path / "base", weights="bf16"), base) < TOLERANCE


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_on_torch_too(family, tmp_path):
    _, model = adapted(family, tmp_path, **ALL)
    engine = Engine(tmp_path / "adapter", backend="torch", drafters="none")
    tokens = engine.generate(TOKENS[:9], Sampling(max_tokens=8, min_tokens=8)).tokens
    with torch.no_grad():
        best = model(torch.tensor([TOKENS[:9] + tokens])).logits[0, 8:-1].argmax(-1)
    assert tokens == best.tolist()


def adapted_to_see(family, folder, settings):
    import peft

    # With experts, rounding the merged weights can tip a router's choice.
    base, processor = seeing_model(family, folder / "base", enable_moe_block=False)
    torch.manual_seed(0)
    config = peft.LoraConfig(r=4, init_lora_weights=False, **settings)
    model = peft.get_peft_model(copy.deepcopy(base), config).eval()
    for name, weight in model.named_parameters():
        if "modules_to_save" in name:
            weight.data *= 1.5
    model.save_pretrained(folder / "adapter", save_embedding_layers=False)
    return base, model, processor


def saving(*modules):
    return {"target_modules": r".*language_model.*_proj", "modules_to_save": list(modules)}


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        *((family, ALL) for family in ("idefics3", "gemma3", "gemma4", "qwen3_5")),
        ("gemma3", saving("multi_modal_projector", "vision_tower")),
        ("gemma4", saving("vision_tower")),
    ],
)
def test_a_model_that_sees_takes_an_adapter_for_all_its_layers(family, settings, tmp_path):
    base, model, processor = adapted_to_see(family, tmp_path, settings)
    merged = logits_of(tmp_path / "base", adapter=tmp_path / "adapter", weights="bf16")
    assert error(merged, model) < 5 * TOLERANCE < error(merged, base) / 3

    inputs = processor(text=[processor.image_token], images=[noise(0)], return_tensors="pt")
    engine = Engine(Model(tmp_path / "base", adapter=tmp_path / "adapter"), drafters="none")
    found = [token.vector for token in engine.encode(asking(noise(0))) if has_images([token])]

    def features(of):
        taken = inspect.signature(of.get_image_features).parameters
        given = {name: value for name, value in inputs.items() if name in taken}
        with torch.no_grad():
            return torch.cat(
                [
                    each.flatten(0, -2)
                    for each in of.get_image_features(**given, return_dict=True).pooler_output
                ]
            ).numpy()

    np.testing.assert_allclose(found, features(model.base_model.model.model), atol=1e-3)
    assert not np.allclose(found, features(base.model), atol=0.05)


def test_a_gguf_base_takes_pefts_adapter_and_a_changed_adapter_is_merged_again(tmp_path):
    base, model = adapted("llama", tmp_path, **ALL)
    write_gguf(Model(tmp_path / "base", weights="bf16"), path := tmp_path / "m.gguf")
    assert error(logits_of(path, adapter=tmp_path / "adapter"), model) < 0.06
    tiny.edit_json(tmp_path / "adapter/adapter_config.json", lora_alpha=0)
    assert error(logits_of(path, adapter=tmp_path / "adapter"), base) < 0.06


def test_an_adapter_on_the_hub_finds_its_base_there(hub, tmp_path):
    _, model = adapted("llama", tmp_path, **ALL)
    tiny.edit_json(tmp_path / "adapter/adapter_config.json", base_model_name_or_path="us/base")
    hub.repositories |= {"us/base": tmp_path / "base", "us/tuned": tmp_path / "adapter"}
    Engine("us/tuned", drafters="none", weights="bf16")
    assert error(logits_of("us/tuned", weights="bf16"), model) < 5 * TOLERANCE


@pytest.mark.parametrize("name_each_other", [False, True])
def test_an_adapter_on_the_hub_whose_base_is_an_adapter_is_refused(hub, tmp_path, name_each_other):
    adapted("llama", tmp_path, **ALL)
    first, second = tmp_path / "adapter", shutil.copytree(tmp_path / "adapter", tmp_path / "second")
    hub.repositories |= {"us/first": first, "us/second": second}
    tiny.edit_json(second / "adapter_config.json", base_model_name_or_path="us/first")
    if name_each_other:
        tiny.edit_json(first / "adapter_config.json", base_model_name_or_path="us/second")
    with pytest.raises(OutriderError, match="It is an adapter too"):
        Checkpoint.find(Model("us/second"), offline=False)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"intermediate_size": 128}, r"layers.0.mlp.\w+.weight has the shape"),
        ({"num_hidden_layers": 1}, r"changes layers.1.mlp.down_proj.weight, which other lacks"),
    ],
)
@pytest.mark.parametrize("backend", ["native", "torch"])
def test_an_adapter_for_another_model_is_refused_by_the_tensor(other, message, backend, tmp_path):
    adapted("llama", tmp_path, **ALL)
    tiny.save(tiny.random_llama(**other), tmp_path / "other")
    with pytest.raises(OutriderError, match=message):
        Engine(Model(tmp_path / "other", adapter=tmp_path / "adapter", backend=backend))


def test_what_cannot_be_merged_is_refused(tmp_path, target):
    adapted("gpt2", tmp_path, target_modules=["wte"])
    with pytest.raises(OutriderError, match="one matrix for its embedding"):
        Engine(tmp_path / "adapter")
    (tmp_path / "adapter/adapter_config.json").write_text(json.dumps({"peft_type": "IA3"}))
    with pytest.raises(OutriderError, match="no plain LoRA"):
        Engine(Model(tmp_path / "base", adapter=tmp_path / "adapter"))
    with pytest.raises(OutriderError, match=r"has no adapter_config\.json"):
        Engine(Model(tmp_path / "base", adapter=target))
