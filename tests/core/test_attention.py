"""Attention against numpy, and the same bits however its work is laid out or divided."""

import itertools

import numpy as np
import pytest
from scipy import special

from outrider import _core

SHAPES = [(2, 2, 8), (9, 3, 64), (7, 1, 40)]  # heads, KV heads and their size
RULES = [(0, 0), (2, 0), (300, 1.5)]  # window and cap
CHAIN = 508  # so that the tree's branches cross from one span of positions into the next


class Layer:
    def __init__(self, shape, rule, kernels="portable", threads=1, bits=16):
        (heads, kv_heads, size), (window, cap) = shape, rule
        page = _core.PageShape(1, kv_heads, size, bits)
        self.frequencies = 100.0 ** -np.linspace(0, 1, size // 2)
        self.program = _core.Program(kernels, _core.Pool(threads), [page], heads)
        self.x = self.program.buffer((heads + 2 * kv_heads) * size)
        self.y = self.program.buffer(heads * size)
        turning = _core.AttentionRule(self.frequencies, 1, size**-0.5, window, cap)
        self.program.attend(self.x, 0, turning, self.y)
        self.pages = [_core.Page(page) for _ in range(18)]

    def run(self, qkv, committed, parents):
        rows = len(parents)
        segment = _core.Segment([self.pages], committed, parents, range(rows), [0] * rows, rows)
        return self.program.run([segment], [0], [(self.x, qkv)], [(0, self.y)])[0]


def random_tree(shape):
    """Return each node's vectors and parent, and the line of nodes that leads to it."""
    random = np.random.default_rng(0)
    branches = (int(random.integers(node - 4, node)) for node in range(CHAIN, CHAIN + 45))
    parents, lines = [*range(-1, CHAIN - 1), *branches], []
    for node, parent in enumerate(parents):
        lines.append([*(lines[parent] if parent >= 0 else []), node])
    width = (shape[0] + 2 * shape[1]) * shape[2]
    return random.normal(size=(len(parents), width)).astype(np.float32), parents, lines


def exact(qkv, shape, rule, frequencies):
    (heads, kv_heads, size), (window, cap) = shape, rule
    q, k, v = np.split(qkv.reshape(len(qkv), -1, size), [heads, -kv_heads], 1)
    turns = np.exp(1j * np.outer(range(len(q)), frequencies))[:, None]
    q, k = ((a[..., : size // 2] + 1j * a[..., size // 2 :]) * turns for a in (q, k))
    k, v = (np.repeat(a, heads // kv_heads, axis=1) for a in (k, v))
    scores, v = (q[-1] * k.conj()).real.sum(-1)[-window:] / size**0.5, v[-window:]
    weights = special.softmax(cap * np.tanh(scores / cap) if cap else scores, axis=0)
    return (weights[..., None] * v).sum(0).ravel()


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("shape", "rule", "bits"),
    [*itertools.product(SHAPES, RULES, [16]), *zip(SHAPES, RULES[::-1], [8] * 3, strict=True)],
)
def test_each_node_attends_to_its_ancestors_only_with_the_same_bits_everywhere(shape, rule, bits):
    (qkv, parents, lines), layer = random_tree(shape), Layer(shape, rule, bits=bits)
    expected = layer.run(qkv, 0, parents)
    for node in [0, 1, 255, 256, 400, *range(CHAIN, len(qkv), 4)]:
        wanted = exact(qkv[lines[node]], shape, rule, layer.frequencies)
        np.testing.assert_allclose(expected[node], wanted, atol=2e-3 if bits == 16 else 0.04)

    first, deepest = CHAIN - 5, max(lines, key=len)
    assert len(deepest) > 512
    for kernels in _core.kernel_sets():
        for threads in (1, 16)[: 1 if kernels == "portable" else 2]:
            layer = Layer(shape, rule, kernels, threads, bits)
            np.testing.assert_array_equal(
                layer.run(qkv[:first], 0, parents[:first]), expected[:first]
            )
            tree = [parent - first for parent in parents[first:]]
            np.testing.assert_array_equal(layer.run(qkv[first:], first, tree), expected[first:])
            for position in range(first, len(deepest)):  # as plain decoding would
                node = deepest[position]
                alone = layer.run(qkv[node : node + 1], position, [-1])
                np.testing.assert_array_equal(alone[0], expected[node])


@pytest.mark.parametrize("kernels", _core.kernel_sets())
def test_equal_keys_and_the_largest_values_do_not_overflow(kernels):
    qkv = np.zeros((300, 3, 64), np.float32)
    qkv[:, :, 31] = 1e4
    found = Layer((1, 1, 64), (0, 0), kernels).run(qkv.reshape(300, -1) / 1e4, 0, range(-1, 299))
    np.testing.assert_allclose(found, qkv[:, 2] / 1e4, atol=1e-3)


def test_what_an_earlier_sequence_left_in_the_pages_changes_nothing():
    shape, chain = SHAPES[1], range(-1, 20)
    qkv = random_tree(shape)[0][:21]
    for kernels in _core.kernel_sets():
        layer = Layer(shape, (0, 0), kernels)
        expected = layer.run(qkv, 0, chain)
        layer.run(np.full((64, qkv.shape[1]), np.inf, np.float32), 0, range(-1, 63))
        np.testing.assert_array_equal(layer.run(qkv, 0, chain), expected)


def test_stored_keys_serve_a_block_in_which_every_row_sees_all_the_others():
    """As in DFlash. A block's row is then what it would be as the last of a chain, but for RoPE."""
    heads, kv_heads, size = shape = SHAPES[1]
    qkv, context = random_tree(shape)[0][:260], 252
    for kernels in _core.kernel_sets():
        page = _core.PageShape(1, kv_heads, size)
        program = _core.Program(kernels, _core.Pool(2), [page], heads)
        kv, x, y = (program.buffer(n * size) for n in (2 * kv_heads, heads + 2 * kv_heads, heads))
        rule = _core.AttentionRule([], 1, size**-0.5, 0, 0, causal=False)
        program.store_keys(kv, 0, rule, 0)
        program.stage()
        program.attend(x, 0, rule, y)
        pages = [_core.Page(page) for _ in range(9)]

        def chain(committed, rows, pages=pages):
            parents = range(-1, rows - 1)
            return [_core.Segment([pages], committed, parents, range(rows), [0] * rows, rows)]

        stored = np.ascontiguousarray(qkv[:context, heads * size :])
        program.run(chain(0, context), [0], [(kv, stored)], [])
        (found,) = program.run(chain(context, 8), [1], [(x, qkv[context:])], [(1, y)])
        for row in range(8):
            as_last = np.vstack([np.delete(qkv, context + row, 0), qkv[context + row]])
            wanted = exact(as_last, shape, (0, 0), np.zeros(size // 2))
            np.testing.assert_allclose(found[row], wanted, atol=2e-3)
