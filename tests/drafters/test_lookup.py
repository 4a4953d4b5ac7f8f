import stat
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st

from outrider import Engine, OutriderError, Sampling
from outrider.drafters import Lookup, Text
from outrider.drafters.lookup.memory_file import read_memory
from outrider.drafters.lookup.ngrams import NgramIndex
from tests import tiny
from tests.inside import target_of

SAMPLING = Sampling(max_tokens=80, min_tokens=80, temperature=1, seed=4)


def guesses(tokens, lookup=None, path=(), salt=None):
    return (lookup or Lookup()).guess(Text(tokens, len(tokens), salt=salt), path)


def test_the_longest_match_wins_and_counts_break_ties():
    assert guesses([1, 2, 3, 7, 9, 2, 3, 8, 1, 2, 3])[0].token == 7
    assert [guess.token for guess in guesses([5, 6, 1, 5, 6, 2, 5, 7, 3, 5])] == [6, 7]
    assert guesses([1, 2, 3]) == []


def test_lookup_goes_on_from_any_path():
    assert guesses([1, 2, 3, 4, 9], path=(1, 2))[0].token == 3


@given(st.lists(st.integers(0, 3), max_size=120), st.integers(1, 64))
def test_every_match_is_real_and_within_the_capacity(tokens, capacity):
    index, tail = NgramIndex(capacity, (4, 2, 1)), tuple(tokens[-6:])
    index.extend(tokens)
    held = tokens[-capacity:]
    for token, length in index.matches(tail):
        assert bytes([*tail[-length:], token]) in bytes(held)


def test_memory_evicts_the_oldest_and_keeps_texts_apart():
    lookup = Lookup(memory=100)
    for start in (0, 100, 200):
        lookup.observe(range(start, start + 45))
    assert guesses([2, 3, 4], lookup) == []
    assert guesses([102, 103, 104], lookup)[0].token == 105
    assert guesses([142, 143, 144], lookup) == []


@pytest.mark.parametrize("memory", [7, 1000])  # in a small one, all owners' chains run together
def test_each_salt_has_its_own_memory_and_observed_text_serves_all(memory):
    lookup, salts = Lookup(memory), [None, *map(str, range(40))]
    for number, salt in enumerate(salts):
        assert guesses([1, 2], lookup, salt=salt) == []
        lookup.observe_privately([1, 2, number], salt) if salt else lookup.observe([1, 2, number])
        assert [guess.token for guess in guesses([1, 2], lookup, salt=salt)] == [number]
    assert memory == 7 or guesses([1, 2], lookup, salt="0")[0].token == 1
    lookup.observe_for_all([5, 6, 7])
    assert {guesses([5, 6], lookup, salt=salt)[0].token for salt in salts} == {7}


@pytest.mark.parametrize(
    "edit",
    [
        lambda lines: [*lines[:10], [900, 901, 902, 0], *lines[10:]],
        lambda lines: lines[:10] + lines[13:],
        lambda lines: lines[:5] + lines[25:],
        lambda lines: [*lines[:10], [1, 2, 900, 901, 0], *lines[11:]],
    ],
    ids=["insertion", "deletion", "long deletion", "change"],
)
def test_a_prediction_is_found_again_after_an_edit(edit):
    lines = [[1, 2, 3, 4, 100 + number, 5, 6, 7, 8, 0] for number in range(30)]  # alike but for one
    expected, actual = (np.concatenate(part).tolist() for part in (lines, edit(lines)))
    lookup, text, misses = Lookup(), Text([999, actual[0]], 1, prediction=expected), 0
    for token in actual[1:]:
        misses += [guess.token for guess in lookup.guess(text, ())[:1]] != [token]
        text.tokens.append(token)
    assert misses <= 8


@pytest.fixture
def engine(target):
    return Engine(target, drafters="lookup", draft_tokens=6)


@pytest.fixture
def expected(plain):
    return plain.generate("Hello", SAMPLING).tokens


def accepted(engine, expected, **hints):
    result = engine.generate("Hello", SAMPLING, **hints)
    assert result.tokens == expected
    return result.metrics.accepted


def test_earlier_answers_are_drawn_on_until_they_are_forgotten(engine, expected):
    assert accepted(engine, expected) < 10
    assert accepted(engine, expected) > 55
    engine.forget()
    assert accepted(engine, expected) < 10


def test_memory_can_be_switched_off(target, expected):
    engine = Engine(target, drafters="lookup(memory=0)", draft_tokens=6)
    engine.observe(expected)
    assert accepted(engine, expected) < 10
    assert accepted(engine, expected) < 10


def test_a_prediction_with_mistakes_is_partly_accepted(engine, expected):
    assert accepted(engine, expected, prediction=[*expected[:30], 9, 9, *expected[35:]]) > 50
    assert engine.metrics.accepted < engine.metrics.drafted


def test_later_requests_look_up_their_prompts_as_well_as_the_first(target):
    engine = Engine(target, drafters="lookup(memory=0)", draft_tokens=1)
    cycle = Sampling(max_tokens=20, logit_bias={9: 100})
    assert [engine.generate([9] * n, cycle).metrics.accepted for n in (30, 5, 30)] == [9, 9, 9]


def test_observed_text_survives_in_a_file(engine, target, expected, tmp_path):
    engine.observe("an unrelated text")
    engine.observe(expected)
    engine.save_memory(tmp_path / "memory")
    later = Engine(target, drafters="lookup", draft_tokens=6)
    later.load_memory(tmp_path / "memory")
    assert accepted(later, expected) > 55


def saved(engine, file):
    engine.save_memory(file)
    return [text.tokens for text in read_memory(file, target_of(engine)).texts]


@pytest.fixture
def sharing(target, tmp_path):
    """Two engines that have loaded one file, which holds the text [5, 6]."""
    engines, file = [Engine(target, drafters="lookup") for _ in range(3)], tmp_path / "memory"
    engines[0].observe([5, 6])
    engines[0].save_memory(file)
    for engine in engines[1:]:
        engine.load_memory(file)
    return *engines[1:], file


def test_a_save_keeps_what_another_process_has_saved(sharing):
    one, other, file = sharing
    one.observe([7, 8])
    other.observe([9, 10])
    assert saved(one, file) == [[5, 6], [7, 8]]
    assert saved(other, file) == saved(one, file) == [[5, 6], [7, 8], [9, 10]]


def test_saves_at_the_same_moment_lose_nothing(sharing):
    *engines, file = sharing

    def learn(number):
        for token in range(20):
            engines[number].observe([number, token])
            engines[number].save_memory(file)

    with ThreadPoolExecutor() as pool:
        list(pool.map(learn, range(2)))
    assert len(saved(engines[0], file)) == 41


@pytest.mark.parametrize("forgets_first", [True, False])
def test_what_one_process_forgets_no_other_brings_back(sharing, forgets_first):
    forgetful, other, file = sharing
    forgetful.observe([7, 8])
    forgetful.save_memory(file)
    forgetful.forget()
    other.observe([9, 10])
    for engine in (forgetful, other) if forgets_first else (other, forgetful):
        engine.save_memory(file)
    assert saved(other, file) == saved(forgetful, file) == [[9, 10]]
    forgetful.observe([7, 8])
    assert saved(forgetful, file) == saved(forgetful, file) == [[9, 10], [7, 8]]


def test_a_small_memory_does_not_cut_the_file_down_but_forgets_all_of_it(engine, target, tmp_path):
    for token in range(10):
        engine.observe([token] * 9)
    engine.save_memory(file := tmp_path / "memory")
    small = Engine(target, drafters="lookup(memory=15)")
    small.load_memory(file)
    for token in range(10, 13):
        small.observe([token] * 9)
        assert saved(small, file) == [[each] * 9 for each in range(token + 1)]
    small.forget()
    assert saved(small, file) == []


def test_the_file_is_its_owners_alone_and_replaces_no_other_file(sharing):
    engine, _, file = sharing
    for use in (engine.load_memory, engine.save_memory):
        file.chmod(0o644)
        use(file)
        assert stat.S_IMODE(file.stat().st_mode) == 0o600
    file.write_text("A letter to a friend")
    with pytest.raises(OutriderError, match="not a lookup memory"):
        engine.save_memory(file)
    assert file.read_text() == "A letter to a friend"
    file.write_text("")  # as `mktemp` leaves it
    assert saved(engine, file) == [[5, 6]]


def test_version_1_of_the_memory_file_stays_readable(folder, tmp_path):
    vocabulary = {"a": 0, "b": 1, "c": 2}
    tiny.tokenizers.Tokenizer(tiny.models.BPE(vocabulary, [])).save(str(folder / "tokenizer.json"))
    metadata = {"format": "outrider-lookup-memory", "version": "1"}
    metadata |= {"tokenizer": "d33b202c020cbde1c4a7bb26d0b02e66", "checksum": "3050719b460b03e1"}
    safetensors.numpy.save_file({"tokens": np.int32([0, 1, -1, 2])}, tmp_path / "memory", metadata)
    engine = Engine(folder)
    engine.load_memory(tmp_path / "memory")
    assert saved(engine, tmp_path / "memory") == saved(engine, tmp_path / "new") == [[0, 1], [2]]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "damaged"),
        (lambda data: data[:-3], "damaged"),
        (lambda data: data[:-1] + b"\1", "checksum"),
        (lambda data: data.replace(b'"version":"2"', b'"version":"3"'), "version '3'"),
        (lambda data: data.replace(b"outrider", b"stranger"), "another format"),
    ],
)
def test_a_damaged_memory_file_is_refused(engine, expected, tmp_path, damage, message):
    engine.observe("some text")
    engine.save_memory(file := tmp_path / "memory")
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(OutriderError, match=message):
        engine.load_memory(file)
    assert accepted(engine, expected) < 10


def test_a_memory_made_with_another_tokenizer_is_refused(engine, tmp_path):
    other = tiny.save(tiny.random_llama(), tmp_path, tiny.byte_level_tokenizer("debugger"))
    Engine(other).save_memory(tmp_path / "memory")
    with pytest.raises(OutriderError, match="another tokenizer"):
        engine.load_memory(tmp_path / "memory")


def test_a_memory_that_outgrows_its_first_index_keeps_each_owners_texts():
    lookup = Lookup(memory=40_000)
    lookup.observe_privately([1, 2, 3, 4], "ann")
    lookup.observe_privately([1, 2, 3, 5], "bob")
    lookup.observe(range(100, 20_100))
    found = [guesses([1, 2, 3], lookup, salt=salt) for salt in ("ann", "bob", None)]
    assert [[guess.token for guess in each] for each in found] == [[4], [5], []]
    assert guesses([100, 101, 102], lookup)[0].token == 103
    lookup.observe(range(30_000, 55_000))
    assert guesses([1, 2, 3], lookup, salt="ann") == []
