"""The llama.cpp runner's own logic, on a stand-in for llama.cpp's cache."""

import pytest

from outrider import Engine, OutriderError
from outrider.cache.budget import Budget
from outrider.cache.ends import AnswerEnd, Ends
from outrider.runners.llama_cpp.allocation import Allocation
from outrider.runners.llama_cpp.memory import Layout, Window
from outrider.runners.llama_cpp.runner import Passes
from outrider.speculation.runner import Feed
from tests.llama_cells import Cells, work_at_random

KINDS = {
    "attention": {},
    "sliding": {"window": 20},
    "recurrent": {"rollback": 0},
    "rolling back": {"rollback": 3},
    "sliding and recurrent": {"window": 20, "rollback": 0},
}
TEXT = list(range(100))


def passes_on(cells, limit=1 << 30):
    """A cell takes 100 bytes, or 400 where the window still has it."""
    window = Window(cells.window)
    layout = Layout(100, 300 * bool(cells.window), window, 10_000 * cells.is_recurrent)
    budget = Budget(limit)
    return Passes(Allocation(cells, layout, budget), budget)


def read(passes, tokens, salt=None, likely=(), **options):
    """Read a text as the scheduler would, and return the state and the tokens that it reused."""
    state = passes.open(tokens, salt, **options)
    reused = len(state.tokens)
    for end in sorted({*state.resume_points(len(tokens), likely), len(tokens)}):
        if chunk := tokens[len(state.tokens) : end]:
            assert state.reserve(len(chunk))
            passes.forward([Feed.chain(state, chunk)])
            state.commit(range(len(chunk)))
            state.share()
    return state, reused


def reuse(passes, tokens, salt=None, **options):
    state, reused = read(passes, tokens, salt, **options)
    state.close()
    return reused


def seen_by(passes, state, tokens, parents):
    assert state.reserve(len(tokens))
    (rows,) = passes.forward([Feed(state, tokens, parents, len(tokens))])
    return [row.values[len(state.tokens) :].tolist() for row in rows]


@pytest.mark.sweep
@pytest.mark.parametrize("limit", [1 << 30, 250_000], ids=["roomy", "tight"])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seed", [15, 18, 21])
def test_every_row_sees_its_own_text_whatever_came_before(kind, limit, seed):
    def check(text, seen):
        assert seen.tolist() == text

    passes = passes_on(Cells(**KINDS[kind]), limit)
    assert work_at_random(passes, check, seed, longest=150) > 0
    budget = passes.allocation.budget
    assert budget.used == budget.idle <= limit
    budget.evict_all()
    assert budget.used == passes.allocation.memory.size.cells == 0


@pytest.mark.parametrize("kind", ["attention", "sliding"])
def test_a_tree_takes_one_pass_and_its_commit_leaves_only_the_path(kind):
    passes = passes_on(cells := Cells(**KINDS[kind]))
    (state, _), before = read(passes, TEXT), cells.passes
    lines = seen_by(passes, state, [1, 2, 3, 4, 5], [-1, 0, 1, 0, 3])
    assert lines == [[1], [1, 2], [1, 2, 3], [1, 4], [1, 4, 5]]
    assert state.commit([0, 3]).replayed == state.to_replay == 0
    assert cells.passes == before + 1
    assert [cell.token for cell in cells.full] == [*TEXT, 1, 4]


def test_a_short_chain_is_rolled_back_and_a_long_one_restored():
    passes = passes_on(Cells(rollback=3))
    state, _ = read(passes, TEXT)
    seen_by(passes, state, [1, 2, 3, 4], range(-1, 3))
    assert state.commit([0]).checkpoints == state.to_replay == 0
    seen_by(passes, state, [1, 2, 3, 4, 5, 6], range(-1, 5))
    assert state.commit([0, 1]).checkpoints == 1 and state.to_replay == 2
    assert seen_by(passes, state, [7], [-1]) == [[7]]
    assert state.commit([0]).replayed == 2


def test_guesses_behind_replayed_tokens_get_a_snapshot_as_they_cannot_be_rolled_back():
    passes = passes_on(Cells(rollback=3))
    state, _ = read(passes, TEXT)
    seen_by(passes, state, [1] * 7, range(-1, 6))
    state.commit([0, 1])
    seen_by(passes, state, [2] * 3, range(-1, 2))
    state.commit([0])
    assert state.to_replay == 3


def test_a_window_survives_a_step_that_takes_several_passes():
    passes = passes_on(cells := Cells(window=4))
    states = [read(passes, [n, *TEXT[:30]])[0] for n in range(16)]  # which leaves no spare id
    before = cells.passes
    assert all(state.reserve(4) for state in states)
    passes.forward([Feed(state, [1, 2, 3, 4], [-1, 0, 1, 0], 4) for state in states])
    assert cells.passes > before + 1
    for state in states:
        state.commit([0])
        assert state.to_replay == 0


def test_a_window_survives_many_rejections_in_a_cache_that_it_outgrows():
    passes = passes_on(cells := Cells(window=4))
    state, _ = read(passes, TEXT)
    for _ in range(30):
        seen_by(passes, state, [1, 2], [-1, -1])
        assert state.commit([1]).replayed == 0
        assert state.reserve(30)
        passes.forward([Feed.chain(state, TEXT[:30])])
        state.commit(range(30))
    assert len(cells.sliding) < len(cells.full) == len(state.tokens)


def test_a_prefix_is_shared_in_place_and_only_under_its_salt():
    passes = passes_on(cells := Cells())
    running, _ = read(passes, TEXT)
    assert reuse(passes, [*TEXT[:70], 0]) == 70
    assert len(cells.full) == 101
    assert reuse(passes, TEXT, salt="other") == 0
    running.close()
    assert reuse(passes, [*TEXT, 0]) == 100
    passes.forget()
    assert not cells.full


@pytest.mark.parametrize("kind", ["sliding", "rolling back"])
def test_a_snapshot_lets_another_text_go_on_from_the_system_prompt(kind):
    passes = passes_on(Cells(**KINDS[kind]))
    reuse(passes, TEXT * 3, likely=[40])
    assert reuse(passes, [*TEXT[:45], 0]) == 40
    assert reuse(passes, [*TEXT * 3, 0]) == 300


def test_strangers_cannot_probe_a_prefix_token_by_token():
    passes, guess = passes_on(Cells()), [*TEXT[:50], 0]
    reuse(passes, TEXT)
    ends = Ends(len(guess), answers=frozenset([AnswerEnd(50, tuple(TEXT[32:50]))]))
    assert reuse(passes, guess, ends=ends) == 32
    reuse(passes, TEXT[:50])  # an answer that does end there
    assert reuse(passes, [*TEXT[:50], 1], ends=ends) == 50


def test_the_cache_grows_and_then_the_oldest_text_gives_way():
    passes = passes_on(cells := Cells(), limit=100 * 512)
    first, second, third = ([n, *TEXT * 2] for n in range(3))
    reuse(passes, first)
    assert cells.size.cells == 256
    reuse(passes, second)
    assert cells.size.cells == 512 == passes.allocation.capacity(10_000)
    reuse(passes, third)
    assert [reuse(passes, second), reuse(passes, first)] == [201, 0]


def test_a_sequence_waits_if_running_ones_fill_the_budget():
    passes = passes_on(Cells(), limit=100 * 256)
    running, _ = read(passes, TEXT * 2)
    waiting = passes.open([])
    assert not waiting.reserve(100)
    running.close()
    assert waiting.reserve(100)


def test_texts_that_part_inside_a_page_each_get_room_for_their_own():
    passes = passes_on(Cells())
    states = [read(passes, [*TEXT[:97], n])[0] for n in range(8)]
    assert all(len(seen_by(passes, state, TEXT[:30], range(-1, 29))) == 30 for state in states)


def test_reading_ahead_evicts_nothing_that_was_used_since():
    passes = passes_on(Cells(), limit=100 * 256)
    reuse(passes, TEXT * 2)
    with passes.allocation.budget.sparing(0):
        assert not passes.open([]).reserve(100)
    assert passes.open([]).reserve(100)


def test_reading_ahead_goes_on_from_where_it_paused_and_never_owns_the_whole_cache():
    passes, leftovers = passes_on(Cells()), []
    budget = passes.allocation.budget
    with budget.sparing(0), budget.noting_cached(leftovers):
        reuse(passes, TEXT)
        assert [reuse(passes, [*TEXT[:95], 0]), reuse(passes, TEXT * 2)] == [95, 100]
    assert not leftovers


def test_a_long_text_takes_the_memory_of_spare_ids():
    passes = passes_on(cells := Cells(rollback=3), limit=100 * 512 + 15_000)
    others = [read(passes, [n])[0] for n in range(2)]
    state, _ = read(passes, TEXT)
    for each in others:
        each.close()
    assert cells.size.ids == 4 and state.reserve(400) and cells.size == (512, 1)
    assert seen_by(passes, state, [7], [-1]) == [[7]]


def test_more_sequences_than_ids_add_ids():
    passes = passes_on(cells := Cells(rollback=0))
    states = [read(passes, [n])[0] for n in range(7)]
    assert cells.size.ids == 7
    assert [seen_by(passes, state, [9], [-1]) for state in states] == [[[9]]] * 7


def test_without_the_extra_the_error_says_how_to_install_it_for_each_gpu(target):
    with pytest.raises(OutriderError, match=r"Metal.*outrider\[llama\].*CUDA.*VULKAN.*HIP"):
        Engine(target, backend="llama.cpp")
