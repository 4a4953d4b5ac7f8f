import pytest

from outrider import Engine, Sampling
from outrider.drafters import DraftModel
from tests import tiny
from tests.guessers import Dice

LONG = Sampling(max_tokens=120, min_tokens=120, temperature=1, seed=1)


@pytest.mark.parametrize("others", [[], ["lookup", Dice()]])
def test_a_draft_equal_to_the_target_shares_its_noise_and_never_loses_its_place(target, others):
    class Watched(DraftModel):
        def guess_many(self, asks):
            answers = super().guess_many(asks)
            for (text, path), guesses in zip(asks, answers, strict=True):
                top_guesses[(*text.tokens, *path)] = guesses[0].token
            return answers

    top_guesses, sampling = {}, Sampling(max_tokens=120, temperature=1, seed=1)
    engine = Engine(target, drafters=[Watched(target), *others], draft_tokens=6)
    result = engine.generate([5] * 40, sampling)
    whole = (*[5] * 40, *result.tokens)
    checked = [n for n in range(len(whole)) if whole[:n] in top_guesses]
    assert [top_guesses[whole[:n]] for n in checked] == [whole[n] for n in checked]
    assert len(checked) > 0.6 * len(result.tokens) > 20
    assert 0 < result.metrics.accepted < result.metrics.drafted


def test_a_draft_with_a_short_context_slides(target, plain, tmp_path, caplog):
    short = tiny.save(tiny.random_llama(max_position_embeddings=48), tmp_path)
    stream = Engine(target, drafters=f"model:{short}", draft_tokens=3).stream([5] * 70, LONG)
    chunks = list(stream)
    assert stream.result().tokens == plain.generate([5] * 70, LONG).tokens
    assert any(len(chunk.tokens) > 1 for chunk in chunks[-30:])
    assert not caplog.records


@pytest.mark.parametrize("padded", ["target", "draft"])
def test_embeddings_padded_to_other_sizes_are_the_same_vocabulary(target, tmp_path, padded, caplog):
    model = tiny.random_llama()
    model.resize_token_embeddings(352, mean_resizing=False)
    model.lm_head.weight.data[320:] = model.lm_head.weight.data[:32]
    pair = [tiny.save(model, tmp_path), target][:: 1 if padded == "target" else -1]
    engine = Engine(pair[0], drafters=f"model:{pair[1]}", draft_tokens=3)
    result = engine.generate("Hello", LONG)
    assert result.tokens == engine.generate("Hello", LONG, drafters="none").tokens
    assert 0 < result.metrics.accepted < result.metrics.drafted
    assert not caplog.records


def test_only_the_ends_of_a_long_prompt_are_read(target, plain):
    drafter, prompt, sampling = DraftModel(target), list(range(2, 222)), Sampling(max_tokens=30)
    result = Engine(target, drafters=drafter, draft_tokens=3).generate(prompt, sampling)
    assert result.tokens == plain.generate(prompt, sampling).tokens
    assert 0 < result.metrics.accepted < result.metrics.drafted
    ends = prompt[:48] + prompt[-48:]
    assert drafter._runner.open(ends).tokens == ends


def test_a_draft_whose_pass_fails_gives_back_its_pages(target, draft):
    engine = Engine(target, drafters=(drafter := DraftModel(draft)), draft_tokens=3)
    drafter._runner.forward = lambda feeds: 1 / 0
    assert len(engine.generate("Hello", LONG).tokens) == 120
    engine.forget()
    assert engine.status().kv_bytes == 0
