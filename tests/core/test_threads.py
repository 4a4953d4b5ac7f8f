"""Work that is large enough to be split among threads. CI runs this under ThreadSanitizer too."""

import os
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from outrider import _core
from tests.core.test_kernels import matrix

WIDTH, HEADS, KV_HEADS, ROWS = 512, 8, 4, 40  # enough for products and rows to be shared
SHAPE = _core.PageShape(1, KV_HEADS, WIDTH // HEADS)


@pytest.fixture(scope="module", params=["q8", "q4", "bf16"])
def weights(request):
    random = np.random.default_rng(0)
    return matrix(random.normal(size=(ROWS, WIDTH)))[0], matrix(
        random.normal(size=(2 * WIDTH, WIDTH)) / 20, request.param
    )[0]


def layer(pool, weights):
    program = _core.Program(_core.kernel_sets()[0], pool, [SHAPE], HEADS)
    x, qkv = program.buffer(WIDTH), program.buffer(2 * WIDTH)
    program.embed(weights[0], x)
    for _ in range(3):
        program.rms_norm(x, [1] * WIDTH, 1e-5, x)
        program.multiply(x, [weights[1]], qkv)
        program.attend(qkv, 0, _core.AttentionRule([1, 0.1], 1, 0.1, 0, 0), x)
    pages = [_core.Page(SHAPE), _core.Page(SHAPE)]
    segment = _core.Segment([pages], 0, range(-1, ROWS - 1), range(ROWS), range(ROWS), ROWS)
    return program.run([segment], [0], [], [(0, x)])[0]


@pytest.mark.parametrize("threads", [2, 3, 7])
def test_callers_that_share_a_pool_get_the_bits_of_one_thread(weights, threads):
    expected, pool = layer(_core.Pool(1), weights), _core.Pool(threads)
    with ThreadPoolExecutor(3) as callers:
        for found in callers.map(lambda _: layer(pool, weights), range(6)):
            np.testing.assert_array_equal(found, expected)


def test_a_pool_that_is_stopped_under_its_callers_still_does_all_the_work(weights):
    expected, pool = layer(_core.Pool(1), weights), _core.Pool(3)
    with ThreadPoolExecutor(2) as callers:
        results = callers.map(lambda _: layer(pool, weights), range(4))
        pool.stop()
        for found in results:
            np.testing.assert_array_equal(found, expected)


def test_from_1_to_64_threads_give_the_same_bits(weights):
    expected = layer(_core.Pool(1), weights)
    for threads in range(2, 65):
        pool = _core.Pool(threads)
        if threads % 16:  # the work is still divided for that many, which is what could differ
            pool.stop()
        assert np.array_equal(layer(pool, weights), expected), threads


def test_memory_nodes_that_the_system_refuses_change_nothing(weights):
    nodes = [_core.MemoryNode(0, [0]), _core.MemoryNode(999, [-1, 1000, 10**6])]
    expected = layer(_core.Pool(1), weights)
    np.testing.assert_array_equal(layer(_core.Pool(4, nodes), weights), expected)


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="Linux")
@pytest.mark.parametrize("sizes", [(2, 2), (1, 3), (3, 1)])
def test_workers_are_pinned_to_memory_nodes_by_their_number_of_processors(sizes):
    cpus, before = sorted(os.sched_getaffinity(0)), set(os.listdir("/proc/self/task"))
    first, second = cpus[:1] * sizes[0], cpus[-1:] * sizes[1]
    pool = _core.Pool(4, [_core.MemoryNode(0, first), _core.MemoryNode(0, second)])
    workers = sorted(map(int, set(os.listdir("/proc/self/task")) - before))
    expected, deadline = [{cpu} for cpu in (first + second)[1:]], time.monotonic() + 10
    while list(map(os.sched_getaffinity, workers)) != expected:
        assert time.monotonic() < deadline
        time.sleep(0.001)
    pool.stop()


def test_a_recording_times_every_task_and_changes_no_bit(weights):
    pool, start = _core.Pool(8), time.monotonic()
    pool.record()
    np.testing.assert_array_equal(layer(pool, weights), layer(_core.Pool(1), weights))
    times = [at for each in pool.take_recordings() for at in (each.start, *each.ends)]
    assert len(times) > 100 and [start, *times] == sorted([start, *times])
    assert not pool.take_recordings()


@pytest.mark.parametrize("temperature", [0, 0.8])
def test_threads_rank_logits_as_one_does_with_ties_to_the_lowest_token(temperature):
    logits = np.random.default_rng(0).integers(0, 9, 50_001).astype(np.float32)
    logits[[50_000, 20_000]], logits[:9000] = 30, -np.inf
    expected = _core.rank(logits, 20, temperature, 3, 5)
    assert _core.rank(logits, 20, temperature, 3, 5, None, _core.Pool(7)) == expected
    assert {token for token, _ in expected[:2]} == {20_000, 50_000}


def test_logits_that_are_handed_over_are_never_written_again():
    program = _core.Program("portable", _core.Pool(1), [SHAPE], HEADS)
    logits = program.buffer(20_000)
    program.scale(logits, 2)
    segment = _core.Segment([[_core.Page(SHAPE)]], 0, [-1], [0], [0], 1)

    def run(value):
        given = [(logits, np.full((1, 20_000), value, np.float32))]
        return program.run([segment], [0], given, [(0, logits)])[0]

    kept = [run(value)[0, -5:] for value in range(5)]
    assert [each[0] for each in kept] == [0, 2, 4, 6, 8]
    assert len({run(9).ctypes.data for _ in range(6)}) == 1  # one that is let go is used again
