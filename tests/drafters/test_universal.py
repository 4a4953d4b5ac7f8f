"""Draft models whose vocabulary is not the target's."""

import gc
import weakref

import numpy as np
import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.simulator.rig import Rig, prose
from outrider import Engine, OutriderError, Sampling
from outrider.chat.tokenizer import ChatTokenizer
from outrider.drafters import Ask, DraftModel, Text
from outrider.drafters.model.retokenising import RetokenisedText, SameTokens
from outrider.models.text.vocabulary import Relation, Vocabulary, VocabularyMap
from outrider.speculation.runner import Feed
from tests import tiny
from tests.guessers import Oracle
from tests.inside import budget_of, drafters_of

TEXTS = st.text() | st.text("a the\n é漢😀\ufffd\u2581")
KINDS = {
    "bytes": lambda: tiny.byte_level_tokenizer("debugger"),
    "pieces": tiny.sentencepiece_tokenizer,
}


@pytest.fixture(scope="module", params=KINDS)
def stranger(request, tmp_path_factory):
    folder = tiny.save(
        tiny.random_gpt2(), tmp_path_factory.mktemp("stranger"), KINDS[request.param]()
    )
    tiny.edit_json(
        folder / "tokenizer_config.json", chat_template="Q: {{ messages[0].content }} A:"
    )
    return folder


def mapping(*folders):
    return VocabularyMap(*(Vocabulary(ChatTokenizer(f / "tokenizer.json"), 400) for f in folders))


def test_any_bytes_survive_encoding_with_nothing_added(target, stranger):
    vocabulary = mapping(target, stranger).draft

    @given(TEXTS.map(str.encode) | st.binary() | st.just(b"<|end|>"))
    def check(data):
        assert b"".join(map(vocabulary.piece, vocabulary.encode(data))) == data

    check()


def test_tokens_are_compared_as_bytes(target, stranger):
    pair = mapping(target, stranger)
    assert pair.relation is Relation.DIFFERENT
    for piece in (b" ", b"a", b"\xe6"):
        assert pair.to_draft[pair.target.token_of[piece]] == pair.draft.token_of[piece]
    assert not pair.draft.tokenizer.is_fallback(pair.draft.token_of[b" "])
    assert mapping(target, target).relation is Relation.SAME


def test_a_transcript_follows_the_text_wherever_the_steps_cut_it(target, stranger):
    pair = mapping(target, stranger)

    @given(TEXTS, st.integers(1, 5))
    def check(text, step):
        tokens = pair.target.encode(f"a{text}".encode())
        draft_tokens = RetokenisedText(Text(tokens[:1], 1), pair, pair.draft.tokenizer)
        for start in range(1, len(tokens), step):
            before = list(draft_tokens.tokens)
            kept = draft_tokens.extend(tokens[start : start + step])
            assert draft_tokens.tokens[:kept] == before[:kept]
            assert kept >= len(before) - 4
        assert b"".join(map(pair.draft.piece, draft_tokens.tokens)) == f"a{text}".encode()

    check()


def test_the_draft_rolls_back_to_what_a_fresh_reading_would_hold(target, stranger):
    drafter = DraftModel(stranger, via="text")
    Engine(target, drafters=drafter)
    data = b"the debugger is a command that a user can enter at a breakpoint"
    letters = [drafter._map.target.token_of[bytes([byte])] for byte in data]
    text, backend = Text(letters[:2], 2), drafter._runner
    for letter in letters[2:]:
        drafter.guess_many([Ask(text, ())])
        reading, fresh = drafter.sequence_state(text), backend.open([])
        tokens = reading.draft_tokens.tokens
        assert fresh.reserve(len(tokens))
        expected = backend.forward([Feed.chain(fresh, tokens, outputs=1)])[0][0]
        np.testing.assert_array_equal(reading.logits[(tokens[-1],)], expected)
        text.tokens.append(letter)


def test_a_draft_reads_a_conversation_in_its_own_template(target, stranger):
    pair = mapping(target, stranger)
    draft_tokens = RetokenisedText(
        Text([5], 1, messages=[{"role": "user", "content": "a"}]), pair, pair.draft.tokenizer
    )
    assert draft_tokens.tokens == pair.draft.tokenizer.encode("Q: a A:")


@pytest.mark.parametrize("via", ["(via=text)", "(via=shared)", ""])
def test_a_stranger_leaves_the_text_unchanged(target, stranger, plain, via, caplog):
    engine = Engine(target, drafters=f"model:{stranger}{via}", draft_tokens=6)
    options = [Sampling(temperature=20, seed=n, max_tokens=60, logprobs=0) for n in range(3)]
    prompts = ["é漢😀  x", [0], "long " * 40]
    for result, *request in zip(
        engine.generate_many(prompts, options), prompts, options, strict=True
    ):
        assert result.logprobs == plain.generate(*request).logprobs
    assert 0 < engine.metrics.accepted < engine.metrics.drafted
    assert len(engine.drafters) == (1 if via else 2)
    assert not caplog.records
    engine.forget()
    assert budget_of(engine).used == 0


@pytest.mark.parametrize("temperature", [0, 1])
def test_moved_ids_lose_nothing(target, draft, tmp_path, temperature):
    copy, sampling = (
        tiny.shuffled(draft, tmp_path),
        Sampling(temperature=temperature, seed=1, max_tokens=80),
    )
    assert mapping(target, copy).relation is Relation.NEARLY
    original, moved = (
        Engine(target, drafters=f"model:{each}", draft_tokens=3).generate("Hello", sampling).metrics
        for each in (draft, copy)
    )
    assert 0 < 0.95 * original.accepted <= moved.accepted < moved.drafted


def test_an_added_token_that_the_draft_lacks_is_read_as_text(target, folder):
    tokenizer = tiny.byte_level_tokenizer()
    tokenizer.add_tokens(["<think>"])
    tokenizer.add_special_tokens(["<|reserved|>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    pair = mapping(folder, target)
    assert pair.relation is Relation.NEARLY
    draft_tokens = SameTokens(Text([0, 320, 321, 1], 4), tiny.VOCAB, pair)
    assert draft_tokens.tokens == [0, *pair.draft.encode(b"<think>"), 1]


def test_text_that_the_draft_would_normalise_is_read_as_it_is(target, folder):
    tokenizer = tiny.byte_level_tokenizer()
    tokenizer.normalizer = tokenizers.normalizers.Lowercase()
    tokenizer.save(str(folder / "tokenizer.json"))
    vocabulary = mapping(target, folder).draft
    assert b"".join(map(vocabulary.piece, vocabulary.encode(b"The Type"))) == b"The Type"


def test_the_planner_settles_on_the_variant_that_pays():
    rig = Rig(prose(600))
    poor, good = (
        Oracle(rig.answers, lambda at: at % 3 > 0),
        Oracle(rig.answers, lambda at: at % 5 == 0),
    )
    poor.name, good.name, poor.family, good.family = "poor", "good", 1, 1
    accepted = rig.run([poor, good]).metrics.accepted_by_drafter
    assert accepted["good"] > 10 * accepted.get("poor", 0)
    assert 0 < poor.asks < good.asks / 5


def test_the_map_is_freed_with_its_engine(target, stranger):
    engine = Engine(target, drafters=f"model:{stranger}")
    first, second = drafters_of(engine)
    assert first._map is second._map
    held = weakref.ref(first._map)
    engine.close()
    del first, second
    gc.collect()
    assert held() is None


@pytest.mark.parametrize("fault", ["has no tokenizer.json", "no token in common", "no causal"])
def test_a_draft_that_cannot_draft_is_refused_by_name(target, folder, fault):
    if fault == "no causal":
        tiny.edit_json(folder / "config.json", architectures=["LlamaForSequenceClassification"])
    elif fault == "no token in common":
        tokenizers.Tokenizer(tokenizers.models.BPE({"漢漢": 0}, [])).save(
            str(folder / "tokenizer.json")
        )
    else:
        (folder / "tokenizer.json").unlink()
    with pytest.raises(OutriderError, match=f"{folder.name}.*{fault}"):
        Engine(target, drafters=f"model:{folder}")
