"""The head that scores a subset of the vocabulary."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from outrider import Engine, Sampling
from outrider.drafters import Text
from outrider.drafters.learned import subset
from outrider.drafters.learned.subset import SubsetHead
from outrider.runners.runtime import Runtime
from outrider.sampling.logits import as_row
from tests import heads, shipped
from tests.core.test_kernels import matrix

VOCAB, FIXED, SIZE = 1024, 96, 128
RUNTIME = Runtime(1)
HEAD, VALUES = matrix(np.random.default_rng(0).normal(size=(VOCAB, 64)), "q4")
X = np.random.default_rng(1).normal(size=(1, 64)).astype(np.float32)


@pytest.fixture(autouse=True)
def small_subsets(monkeypatch):
    monkeypatch.setattr(subset, "LEAST", SIZE)


def held(head, salt=None):
    (scores,) = head.scores(salt, X)
    return scores.ids.tolist()


@given(st.lists(st.lists(st.integers(0, VOCAB - 1), min_size=1, max_size=40), max_size=12))
def test_the_newest_tokens_are_held_once_each_and_score_as_in_the_whole_head(steps):
    head, text = SubsetHead([HEAD], None, VOCAB, RUNTIME), Text([], 0)
    for tokens in steps:
        text.tokens += tokens
        head.follow([text])
        ((logits, ids),) = head.scores(None, X)
        assert len(set(ids)) == len(ids) <= SIZE
        assert set(ids) >= {*range(FIXED), *text.tokens[-16:]}
        np.testing.assert_allclose(logits, VALUES[ids] @ X[0], atol=0.3)


def test_what_the_target_ranked_high_after_an_accepted_token_joins_the_subset():
    head, text = SubsetHead([HEAD], None, VOCAB, RUNTIME), Text([5, 6], 1)
    favouring = np.eye(VOCAB, dtype=np.float32)
    head.review(text, [(5, as_row(favouring[900])), (7, as_row(favouring[901]))])
    head.follow([text])
    assert 900 in held(head) and 901 not in held(head)


def test_one_salts_tokens_do_not_serve_another():
    head = SubsetHead([HEAD], None, VOCAB, RUNTIME)
    head.follow([Text([900], 1, salt="a"), Text([901], 1, salt="b")])
    assert [held(head, salt)[FIXED:] for salt in ("a", "b", None)] == [[900], [901], []]
    head.forget()
    assert len(held(head, "a")) == FIXED


def test_a_head_with_a_vocabulary_of_its_own_names_the_targets_tokens():
    head = SubsetHead([HEAD], np.arange(0, 2 * VOCAB, 2, dtype=np.int32), VOCAB * 2, RUNTIME)
    head.follow([Text([1800, 1801], 2)])
    ((logits, ids),) = head.scores(None, X)
    assert ids[-1] == 1800 and logits[-1] == pytest.approx(VALUES[900] @ X[0], abs=0.3)


@pytest.mark.parametrize("kind", ["mtp", "dflash"])
def test_guesses_from_a_subset_are_accepted_under_a_grammar_and_sampling(
    deep, deep_model, tmp_path, kind
):
    """The grammar allows tokens from both parts of the subset, and from outside it."""
    if kind == "mtp":
        shipped.save_mtp(tmp_path, deep_model)
    else:
        heads.save_dflash(tmp_path, "dspark", deep_model)
    engine = Engine(deep, drafters=f"{kind}:{tmp_path}", draft_tokens=4)
    grammar = {"type": "lark", "grammar": "start: /(#|\\t| the){99}/"}
    sampling = Sampling(max_tokens=40, temperature=1, seed=1, response_format=grammar)
    found = engine.generate_many(["a", "the type"], sampling)
    expected = engine.generate_many(["a", "the type"], sampling, drafters="none")
    assert [r.tokens for r in found] == [r.tokens for r in expected]
    assert 0 < engine.metrics.accepted < engine.metrics.drafted
