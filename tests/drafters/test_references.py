"""A learned drafter that is read wrongly still gives the right text. So its logits are compared."""

import functools

import numpy as np
import pytest
import torch

from outrider import Engine, Model, Sampling
from outrider.convert.job import write_gguf
from outrider.drafters import Ask, Assistant, DFlash, Eagle, Guess, Medusa, Mtp
from outrider.drafters.learned.on_device import OnDevice
from tests import heads, shipped, tiny

PROMPT, PATH = list(range(5, 45)), (17, 230)
PROMPTS = [PROMPT, [*PROMPT, 9, 9]]
ANSWER = Sampling(max_tokens=10, min_tokens=10)
TOLERANCE = 0.04  # of the logits' spread. The drafters' weights are rounded to 8 bits.
QWENS = ["qwen3_5_text", "qwen3_5_moe_text", "qwen3_next"]


@functools.cache
def random_target(family):
    return tiny.rounded(tiny.RANDOM_MODELS[family]()).requires_grad_(False)


def logits_of(drafter, asks):
    """Return, for each ask, the logits that the drafter would rank."""
    if isinstance(drafter, OnDevice):
        return [row.take(np.arange(len(row))) for row in drafter._logits(asks).values()]
    if isinstance(drafter, Medusa):
        return drafter._logits(asks)
    if isinstance(drafter, DFlash):
        (depths,) = drafter._blocks([asks[0].text]).values()
        scores = [drafter._after(ask, depths[len(ask.path)]) for ask in asks]
    else:
        normed = {ask: output.normed for ask, output in drafter._outputs(asks).items()}
        scores = list(drafter._scores(normed).values())
    if isinstance(drafter, Eagle):  # its reference has only the rows of its own vocabulary
        return [logits for logits, _ in scores]
    rows = np.full((len(asks), tiny.VOCAB), -np.inf)
    for row, (logits, ids) in zip(rows, scores, strict=True):
        row[slice(None) if ids is None else ids] = logits
    return rows


@functools.cache
def plain_answers(target, weights, backend):
    plain = Engine(target, weights=weights, backend=backend, drafters="none")
    return [plain.generate(prompt, ANSWER).tokens for prompt in PROMPTS]


def watch(kind, source, target, backend="native"):
    """Return each text that the drafter was asked at, with its logits along PATH.

    In place of its guesses come some that are right and some that are wrong. The second answer
    starts from a prefix of the first prompt.
    """
    seen, expected = [], []

    class Watched(kind):
        drafts_blocks = False

        def guess_many(self, asks):
            ((text, path),) = asks
            if not path:
                along = logits_of(self, [Ask(text, PATH[:n]) for n in range(3)])
                seen.append((list(text.tokens), along))
            place = len(text.tokens) + len(path) - text.prompt_length
            return [[Guess(expected[place] ^ (place % 3 == 0), 0.9)]]

    # At bf16, torch would round its activations too, and by more than a drafter's error.
    weights = None if target.suffix == ".gguf" else "f32" if backend == "torch" else "bf16"
    drafter = Watched(source) if source else Watched()
    engine = Engine(target, weights=weights, backend=backend, drafters=drafter, draft_tokens=3)
    for prompt, answer in zip(PROMPTS, plain_answers(target, weights, backend), strict=True):
        expected[:] = answer
        result = engine.generate(prompt, ANSWER)
        assert result.tokens == expected and 0 < result.metrics.accepted < result.metrics.drafted
    assert result.metrics.cached_tokens >= 32 or backend == "torch"
    assert len(seen) >= 6
    return seen


def errors(seen, reference, **options):
    found = []
    for text, rows in seen:
        for depth, row in enumerate(rows):
            expected = reference(text, PATH[:depth], **options).numpy()
            both = np.isfinite(row) & np.isfinite(expected)  # a head may score only its best tokens
            agree = both.sum() >= 0.75 * np.isfinite(expected).sum()
            found.append((row[both] - expected[both]).std() / expected[both].std() if agree else 1)
    return np.array(found)


def assert_matches(seen, reference):
    right, wrong = errors(seen, reference), errors(seen[:2], reference, wrong=True)
    assert right.max() < 2 * TOLERANCE
    assert right[: len(wrong)].mean() < TOLERANCE < wrong.mean()


@pytest.mark.parametrize("format", heads.MEDUSA_FORMATS)
def test_medusa(deep, deep_model, tmp_path, format):
    head = heads.save_medusa(tmp_path, format, deep_model)

    def reference(text, path):
        return head(deep_model.model(torch.tensor([text[:-1]])).last_hidden_state[0, -1], len(path))

    assert errors(watch(Medusa, tmp_path, deep), reference).max() < TOLERANCE


@pytest.mark.sweep("eagle")
@pytest.mark.parametrize(
    ("format", "backend"), [*((f, "native") for f in heads.EAGLE_FORMATS), ("original", "torch")]
)
def test_eagle(deep, deep_model, tmp_path, format, backend):
    reference = heads.save_eagle(tmp_path, format, deep_model)
    assert_matches(watch(Eagle, tmp_path, deep, backend), reference)


@pytest.mark.parametrize(
    ("format", "backend"), [*((f, "native") for f in heads.DFLASH_FORMATS), ("dflash", "torch")]
)
def test_dflash(deep, deep_model, tmp_path, format, backend):
    reference = heads.save_dflash(tmp_path, format, deep_model)
    assert_matches(watch(DFlash, tmp_path, deep, backend), reference)


def test_muse_glimmers_dflash(deep, deep_model, tmp_path):
    reference = shipped.save_muse_glimmer(tmp_path, deep_model)
    assert_matches(watch(DFlash, tmp_path, deep), reference)


@pytest.mark.sweep("mtp")
@pytest.mark.parametrize(
    ("family", "backend"), [*((f, "native") for f in QWENS), ("qwen3_5_text", "torch")]
)
def test_mtp_in_a_checkpoint(tmp_path, family, backend):
    target = random_target(family)
    reference = shipped.save_mtp(tiny.save(target, tmp_path), target)
    assert_matches(watch(Mtp, None, tmp_path, backend), reference)


@pytest.fixture
def watched_on_device(as_on_a_gpu, monkeypatch):
    """As `watch`, where the drafter moves to the target's device."""

    def watch_there(kind, source, target):
        def guess_many(drafter, asks):
            moved.append(drafter)
            return kind_watched[0].guess_many(drafter, asks)

        class Noted(kind):
            def __init_subclass__(cls):
                kind_watched.append(cls)

        kind_watched, moved = [], []
        monkeypatch.setattr(OnDevice, "guess_many", guess_many)
        seen = watch(Noted, source, target, "torch")
        assert moved
        return seen

    return watch_there


@pytest.mark.sweep("eagle")
@pytest.mark.parametrize("format", heads.EAGLE_FORMATS)
def test_eagle_on_the_targets_device(watched_on_device, deep, deep_model, tmp_path, format):
    reference = heads.save_eagle(tmp_path, format, deep_model)
    assert_matches(watched_on_device(Eagle, tmp_path, deep), reference)


def test_mtp_on_the_targets_device(watched_on_device, tmp_path):
    target = random_target("qwen3_5_text")
    reference = shipped.save_mtp(tiny.save(target, tmp_path), target)
    assert_matches(watched_on_device(Mtp, None, tmp_path), reference)


@pytest.mark.sweep("mtp")
@pytest.mark.parametrize("family", QWENS)
def test_mtp_in_a_gguf_file(tmp_path, family):
    target = random_target(family)
    reference = shipped.save_mtp(tiny.save(target, tmp_path), target)
    write_gguf(Model(tmp_path, weights="bf16"), tmp_path / "model.gguf")
    assert_matches(watch(Mtp, None, tmp_path / "model.gguf"), reference)


def test_mtp_saved_apart(deep, deep_model, tmp_path):
    reference = shipped.save_mtp(tmp_path, deep_model)
    assert_matches(watch(Mtp, tmp_path, deep), reference)


@pytest.mark.parametrize(
    ("family", "clustered", "backend"),
    [
        ("gemma4_text", False, "native"),
        ("gemma4_text", True, "native"),
        ("gemma4_text", False, "torch"),
        ("gemma4_unified_text", False, "native"),
    ],
)
def test_gemmas_assistant(tmp_path, family, clustered, backend):
    target = random_target(family)
    reference = shipped.save_assistant(tmp_path / "assistant", target, clustered)
    seen = watch(Assistant, tmp_path / "assistant", tiny.save(target, tmp_path), backend)
    assert_matches(seen, reference)
