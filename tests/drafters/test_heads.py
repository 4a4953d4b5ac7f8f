import os

import pytest
import torch
from safetensors.torch import load_file, save_file

from outrider import Engine, OutriderError, Sampling
from outrider.drafters import DFlash, Eagle, Medusa
from tests import heads, shipped, tiny

PROMPT = list(range(5, 45))
SHORT = Sampling(max_tokens=4, min_tokens=4)


SAVE = {
    "medusa": lambda folder, target: heads.save_medusa(folder, "original", target),
    "eagle": lambda folder, target: heads.save_eagle(folder, "original", target),
    "dflash": lambda folder, target: heads.save_dflash(folder, "dspark", target),
    "mtp": shipped.save_mtp,
}


@pytest.mark.parametrize("kind", SAVE)
def test_a_cached_prefix_gets_the_guesses_of_a_cold_one(deep, deep_model, tmp_path, kind):
    SAVE[kind](tmp_path, deep_model)

    def guesses(*earlier):
        engine = Engine(deep, drafters=f"{kind}:{tmp_path}", draft_tokens=64)
        for prompt in earlier:
            engine.generate(prompt, Sampling(max_tokens=1))
        stream = engine.stream(PROMPT, SHORT)
        return [chunk.tree for chunk in stream], stream.result().metrics.cached_tokens

    (cold, _), (warm, cached) = guesses(), guesses([*PROMPT[:35], 9, 9])
    assert cached == 35 and cold[1] and warm == cold


@pytest.mark.parametrize("kind", SAVE)
@pytest.mark.parametrize(
    ("other", "message"),
    [({"hidden_size": 32}, "hidden size of 64"), ({"vocab_size": 400}, "vocabulary of 320")],
)
def test_heads_for_another_model_are_refused(deep_model, tmp_path, kind, other, message):
    SAVE[kind](tmp_path / "heads", deep_model)
    with pytest.raises(OutriderError, match=message):
        Engine(tiny.save(tiny.random_llama(**other), tmp_path), drafters=f"{kind}:{tmp_path}/heads")


def test_a_missing_tensor_and_an_unknown_switch_are_named(deep, deep_model, tmp_path):
    heads.save_eagle(tmp_path, "speculators", deep_model)
    tensors = load_file(tmp_path / "model.safetensors")
    del tensors["layers.0.hidden_norm.weight"]
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(OutriderError, match=r"lack layers\.0\.hidden_norm"):
        Engine(deep, drafters=Eagle(tmp_path))
    heads.save_dflash(tmp_path, "dspark", deep_model)
    tiny.edit_json(tmp_path / "config.json", markov_head_type="gated")
    with pytest.raises(OutriderError, match="markov_head_type"):
        Engine(deep, drafters=DFlash(tmp_path))
    with pytest.raises(OutriderError, match="not for EAGLE-3"):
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


@pytest.mark.parametrize("format", ["dflash", "dflash 2", "dspark"])
def test_one_block_gives_a_tree_that_forks_and_is_deep(deep, deep_model, tmp_path, format):
    class Counted(DFlash):
        calls = 0

        def guess_many(self, asks):
            self.calls += 1
            return super().guess_many(asks)

    heads.save_dflash(tmp_path, format, deep_model)
    engine = Engine(deep, drafters=(drafter := Counted(tmp_path)), draft_tokens=40)
    trees = [chunk.tree for chunk in engine.stream(PROMPT, Sampling(max_tokens=9, min_tokens=9))]
    parents = [guess.parent for guess in trees[1]]
    assert parents.count(-1) > 1 and any(parents[parent] >= 0 for parent in set(parents) - {-1})
    assert drafter.calls <= sum(map(bool, trees))
