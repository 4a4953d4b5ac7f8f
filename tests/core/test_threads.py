"""Work that is large enough to be split among threads. CI runs this under ThreadSanitizer too."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from outrider import _core
from tests.core.test_kernels import matrix

WIDTH, HEADS, KV_HEADS, ROWS = 512, 8, 4, 40  # a product is 16 tasks, and the rows are shared too
SHAPE = _core.PageShape(1, KV_HEADS, WIDTH // HEADS)


@pytest.fixture(scope="module", params=["q8", "q4", "bf16"])
def weights(request):
    random = np.random.default_rng(0)
    return matrix(random.normal(size=(ROWS, WIDTH)))[0], matrix(
        random.normal(size=(2 * WIDTH, WIDTH)) / 20, request.param
    )[0]


def layer(pool, weights):
    program = _core.Program(_core.kernel_sets()[0], pool, SHAPE, HEADS)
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
