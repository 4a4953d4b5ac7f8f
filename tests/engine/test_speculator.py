import numpy as np
import pytest
import torch

from outrider import Callbacks, OutriderError, Speculator, Undo
from outrider.adapters.llama_cpp import LlamaDraft
from outrider.adapters.transformers import speculate
from tests.guessers import Oracle
from tests.runners.test_transformers import MODELS, PROMPTS, generated


class ToyHost:
    """Its whole state is one number, which every token changes for good."""

    def __init__(self):
        self.state, self.length, self.batch, self.saved, self.made = 0, 0, [], {}, 0

    def add(self, token, position, logits):
        assert position == self.length + len(self.batch)
        self.batch.append((token, logits))

    def sample(self, guesses):
        picks = []
        for token, logits in self.batch:
            self.state, self.length = (31 * self.state + token) % 10007, self.length + 1
            picks += [self.state % 100] * logits
        self.batch = []
        return picks[: 1 + [*map(int.__eq__, guesses, picks), False].index(False)]

    def create(self):
        self.made += 1
        self.saved[self.made] = self.state, self.length
        return self.made, 8

    def restore(self, handle):
        self.state, self.length = self.saved[handle]
        return 8

    def callbacks(self, undo, **changes):
        own = {"create_checkpoint": self.create, "restore_checkpoint": self.restore}
        own |= {"delete_checkpoint": self.saved.pop, "add": self.add, "sample": self.sample}
        return Callbacks(undo=undo, **own | changes)


def driven(speculator, callbacks):
    speculator.begin([1, 2, 3], callbacks)
    steps = [speculator.step() for _ in range(60)]
    return [token for step in steps for token in step.tokens][:60], steps


def toy_speculator():
    plain, _ = driven(Speculator(), ToyHost().callbacks(Undo.NONE))
    oracle = Oracle([([1, 2, 3], plain)], lambda position: position % 7 == 0)
    return plain, Speculator(drafters=oracle, draft_tokens=3)


def test_a_host_with_only_checkpoints_gives_the_plain_tokens_and_leaks_none():
    (plain, speculator), host = toy_speculator(), ToyHost()
    tokens, steps = driven(speculator, host.callbacks(Undo.CHECKPOINT))
    assert tokens == plain and not host.saved
    assert {step.replay for step in steps} == {True, False} and all(step.tokens for step in steps)
    stats = speculator.stats
    assert 0 < stats.accepted < stats.drafted == sum(step.drafted for step in steps)
    assert stats.checkpoint_bytes == 8 * host.made > 0


def test_a_checkpoint_that_comes_back_with_another_size_is_an_error():
    host = ToyHost()
    with pytest.raises(OutriderError, match="saved with 8 bytes but restored with 7"):
        driven(toy_speculator()[1], host.callbacks(Undo.CHECKPOINT, restore_checkpoint=lambda _: 7))
    assert not host.saved


@pytest.mark.parametrize(
    ("calls", "message"),
    [
        (lambda s, t: (s.reset(), s.draft(t)), "Call begin"),
        (lambda s, t: s.accept(0), "Call draft first"),
        (lambda s, t: (s.draft(t), s.draft(t)), "Call accept"),
        (lambda s, t: (s.draft(t, 2), s.accept(3)), "of 2 drafted"),
        (lambda s, t: s.draft([9, *t]), "go on from"),
        (lambda s, t: s.step(), "with callbacks"),
        (lambda s, t: ToyHost().callbacks(Undo.FULL), "needs the callback remove"),
        (lambda s, t: Speculator(drafters="self"), "only an Engine"),
        (lambda s, t: Speculator(drafters="recycle"), "only an Engine"),
    ],
)
def test_calls_out_of_order_are_refused(calls, message):
    speculator = Speculator(draft_tokens=4)
    speculator.begin(tokens := [1, 2, 3] * 4)
    with pytest.raises(OutriderError, match=message):
        calls(speculator, tokens)


def test_a_drafter_that_loses_its_extra_rows_says_so(caplog):
    Speculator(drafters="lookup,lookahead")
    (record,) = caplog.records
    assert "lookahead will guess less" in record.getMessage()


def test_lookup_serves_llama_cpps_later_requests_as_well_as_the_first():
    adapter, text = (
        LlamaDraft(Speculator(drafters="lookup(memory=0)", draft_tokens=3)),
        [1, 2, 3, 4, 1, 2, 5] * 6,
    )
    counts = []
    for _ in range(3):
        adapter(np.array(text[:5], np.intc))
        length, before = 6, adapter.speculator.stats.accepted
        while length < 35:
            guesses = adapter(np.array(text[:length], np.intc)).tolist()
            length += 1 + [*map(int.__eq__, guesses, text[length:]), False].index(False)
        counts.append(adapter.speculator.stats.accepted - before)
    assert counts[0] > 10 and min(counts) >= counts[0] - 1


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "lfm2"])
@pytest.mark.parametrize("options", [{}, {"do_sample": True}])
def test_custom_generate_gives_generates_own_tokens(family, options):
    model, prompt = MODELS[family](), PROMPTS[0]
    torch.manual_seed(0)
    expected = generated(model, prompt, **options)
    speculator = Speculator(
        drafters=Oracle([(prompt, expected)], lambda p: p % 4 == 0), draft_tokens=3
    )
    torch.manual_seed(0)
    assert (
        generated(model, prompt, custom_generate=speculate, speculator=speculator, **options)
        == expected
    )
    assert 0 < speculator.stats.accepted < speculator.stats.drafted
