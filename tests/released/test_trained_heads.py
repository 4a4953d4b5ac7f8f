"""Heads that earlier releases trained are found and read right, and a stopped training goes on."""

import json
from pathlib import Path

import pytest

from outrider import Engine
from tests.cli.test_commands import invoke
from tests.released.releases import FIRST, SECOND, is_private

# Training on a few prompts ends when it has been through them, long before its minutes are up.
TRAINING = ["--prompts", "prompts.txt", "--raw", "--minutes", "60", "--threads", "1"]
TRAINER = """
import sys, torch
from outrider.cli import app
from outrider.training import corpus, fitting, job

torch.set_num_threads(1)
corpus.LONGEST_ANSWER, fitting.SAVE_EVERY = 20, 0
model, kinds, *flags = sys.argv[1:]
for kind in kinds.split():
    app(["train", kind, model, *flags], standalone_mode=False)
job._write = lambda *_: sys.exit()  # one more, which is stopped before its end
app(["train", "eagle", model, *flags, "--output", "later"])
"""
FIRST_GUESSES = """
import json, sys
from outrider import Engine, Sampling

guesses, three = {form: {} for form in sys.argv[2:]}, Sampling(max_tokens=3, min_tokens=3)
for form in sys.argv[2:]:
    engine = Engine(sys.argv[1], drafters=form, draft_tokens=1, threads=1, weights="bf16")
    for start in range(5, 35):
        first, second, *_ = engine.stream(range(start, start + 4), three)
        guesses[form] |= {f"{start} {first.tokens}": guess.token for guess in second.tree}
print(json.dumps(guesses))
"""


@pytest.mark.download
def test_trained_heads_guess_as_they_did_and_training_goes_on(
    release, store, deep, caplog, monkeypatch
):
    Path("prompts.txt").write_text("".join(f"An object {n}\n" for n in range(4)))
    kinds = "mtp " * (release.commit == SECOND) + "eagle medusa"
    forms = release.run(TRAINER, deep, kinds, *TRAINING).split()
    then = json.loads(release.run(FIRST_GUESSES, deep, *forms))
    (answers,) = store.glob("training-v?/*")
    shards = sorted(path.read_bytes() for path in answers.glob("*.safetensors"))
    assert shards and not is_private(answers)

    assert {"trained mtp", "eagle"} & set(Engine(deep).drafters)
    assert is_private(*store.glob("heads/*/*"), *store.glob("training-v?/*/*.*"))
    monkeypatch.setattr("sys.argv", ["", str(deep), *forms])
    exec(FIRST_GUESSES, now := {})
    for form in forms:
        ours, theirs = now["guesses"][form], then[form]
        same = [ours[text] == theirs[text] for text in ours.keys() & theirs.keys()]
        assert len(same) >= 15 and sum(same) >= 0.7 * len(same)  # a release may round differently

    if release.commit == FIRST:  # its answers lack states that training now needs
        assert not list(store.glob("training-v?"))
        return
    caplog.set_level("INFO", "outrider.progress")
    notes = invoke("train", "eagle", deep, *TRAINING, "--output", "later").stderr + caplog.text
    assert "Going on after" in notes and Path("later/model.safetensors").exists()
    assert sorted(path.read_bytes() for path in store.glob("training-v?/*/*.safetensors")) == shards
