import os

import pytest
import torch
from safetensors.torch import load_file, save_file

from outrider import Engine, OutriderError, Sampling
from outrider.drafters import Ask, Eagle, Medusa
from tests import heads, tiny

PROMPT, PATH = list(range(5, 45)), (17, 230)
SHORT = Sampling(max_tokens=4, min_tokens=4)


def logits_to_depth_3(kind, folder, target, **options):
    """Return each text that the heads were asked at, with their logits along PATH."""
    seen = []

    class Watched(kind):
        def guess_many(self, asks):
            text = asks[0].text
            seen.append((list(text.tokens), self.logits([Ask(text, PATH[:n]) for n in range(3)])))
            return [[] for _ in asks]

    Engine(target, weights="bf16", drafters=Watched(folder), draft_tokens=1, **options).generate(
        PROMPT, SHORT
    )
    assert len(seen) == 2
    return seen


def assert_close(found, expected):
    assert (found - expected.numpy()).std() < 0.03 * float(expected.std())


@pytest.mark.parametrize("format", heads.MEDUSA_FORMATS)
def test_medusa_matches_its_reference(deep, deep_model, tmp_path, format):
    reference = heads.save_medusa(tmp_path, format, deep_model)
    for text, found in logits_to_depth_3(Medusa, tmp_path, deep):
        final = deep_model.model(torch.tensor([text[:-1]])).last_hidden_state[0, -1]
        for depth in range(3):
            assert_close(found[depth], reference(final, depth))


@pytest.mark.parametrize("backend", ["native", "torch"])
@pytest.mark.parametrize("format", heads.EAGLE_FORMATS)
def test_eagle_matches_its_reference(deep, deep_model, tmp_path, format, backend):
    reference = heads.save_eagle(tmp_path, format, deep_model)
    for text, found in logits_to_depth_3(Eagle, tmp_path, deep, backend=backend):
        for depth in range(3):
            assert_close(found[depth], reference(text, PATH[:depth]))


@pytest.mark.parametrize("kind", ["medusa", "eagle"])
def test_a_cached_prefix_gets_the_guesses_of_a_cold_one(deep, deep_model, tmp_path, kind):
    getattr(heads, f"save_{kind}")(tmp_path, "original", deep_model)

    def guesses(*earlier):
        engine = Engine(deep, drafters=f"{kind}:{tmp_path}", draft_tokens=64)
        for prompt in earlier:
            engine.generate(prompt, Sampling(max_tokens=1))
        stream = engine.stream(PROMPT, SHORT)
        return [chunk.tree for chunk in stream], stream.result().metrics.cached_tokens

    (cold, _), (warm, cached) = guesses(), guesses([*PROMPT[:35], 9, 9])
    assert cached == 35 and cold[1] and warm == cold


@pytest.mark.parametrize("kind", ["medusa", "eagle"])
@pytest.mark.parametrize(
    ("other", "message"),
    [({"hidden_size": 32}, "hidden size of 64"), ({"vocab_size": 400}, "vocabulary of 320")],
)
def test_heads_for_another_model_are_refused(deep_model, tmp_path, kind, other, message):
    getattr(heads, f"save_{kind}")(tmp_path / "heads", "original", deep_model)
    with pytest.raises(OutriderError, match=message):
        Engine(tiny.save(tiny.random_llama(**other), tmp_path), drafters=f"{kind}:{tmp_path}/heads")


def test_a_missing_tensor_and_an_unknown_switch_are_named(deep, deep_model, tmp_path):
    heads.save_eagle(tmp_path, "speculators", deep_model)
    tensors = load_file(tmp_path / "model.safetensors")
    del tensors["layers.0.hidden_norm.weight"]
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(OutriderError, match="lacks the tensor hidden_norm"):
        Engine(deep, drafters=Eagle(tmp_path))
    tiny.edit_json(tmp_path / "config.json", fc_norm=True)
    with pytest.raises(OutriderError, match="sets fc_norm"):
        Engine(deep, drafters=Eagle(tmp_path))


def test_a_pickle_with_code_is_not_run(deep, deep_model, tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "sprung"),)

    heads.save_medusa(tmp_path, "original", deep_model)
    torch.save({"0.0.linear.weight": Trap()}, tmp_path / "medusa_lm_head.pt")
    with pytest.raises(OutriderError, match="holds code"):
        Engine(deep, drafters=Medusa(tmp_path))
    assert not (tmp_path / "sprung").exists()
