"""Convolution and Gated DeltaNet against numpy, and the same bits in any tree."""

import numpy as np
import pytest
from scipy import special

from outrider import _core

KEY_HEADS, HEADS, KEY, VALUE, TAPS = 2, 4, 24, 32, 4
CHANNELS = 2 * KEY_HEADS * KEY + HEADS * VALUE
RANDOM = np.random.default_rng(0)
WEIGHTS, LOG_RATES, BIASES = RANDOM.normal(0, 0.1, (TAPS, CHANNELS)), [-4, -1, 0, 5], [1, 0, -1, 9]
PROMPT = 20
PARENTS = [
    *range(-1, PROMPT - 1),
    *(int(RANDOM.integers(max(PROMPT, n - 4) - 1, n)) for n in range(PROMPT, 60)),
]
X, GATES = (RANDOM.normal(size=(60, width)).astype(np.float32) for width in (CHANNELS, 2 * HEADS))


class Layer:
    def __init__(self, tiled, kernels="portable", threads=1):
        shape = _core.RecurrentShape(2, CHANNELS, TAPS, KEY_HEADS, HEADS, KEY, VALUE, tiled)
        self.state, self.kernels, self.pool = (
            _core.RecurrentState(shape),
            kernels,
            _core.Pool(threads),
        )
        self.program = program = _core.Program(kernels, self.pool, [], 1, shape)
        self.x, qkv, self.gates, self.out = map(
            program.buffer, (CHANNELS, CHANNELS, 2 * HEADS, HEADS * VALUE)
        )
        program.convolve(self.x, 1, WEIGHTS.ravel(), qkv)
        program.delta_rule(qkv, self.gates, 1, _core.DecayRule(LOG_RATES, BIASES), self.out)

    def run(self, rows, parents, nodes, settled=0):
        segment = _core.Segment(
            [], 0, parents, nodes, [0] * len(rows), len(rows), self.state, settled
        )
        given = [(self.x, X[rows]), (self.gates, GATES[rows])]
        return self.program.run([segment], [0], given, [(0, self.out)])[0]

    def commit(self, records):
        self.state.commit(records, self.kernels, self.pool)


def line_to(node):
    return [*line_to(PARENTS[node]), node] if node >= 0 else []


def exact(line, tiled):
    padded, states = (
        np.vstack([np.zeros((TAPS - 1, CHANNELS)), X[line]]),
        np.zeros((HEADS, KEY, VALUE)),
    )
    key_head = np.arange(HEADS) % KEY_HEADS if tiled else np.arange(HEADS) // (HEADS // KEY_HEADS)
    for position, node in enumerate(line):
        mixed = (padded[position : position + TAPS] * WEIGHTS).sum(0)
        q, k = mixed[: 2 * KEY_HEADS * KEY].reshape(2, KEY_HEADS, KEY)[:, key_head]
        v, (b, a) = (
            mixed[2 * KEY_HEADS * KEY :].reshape(HEADS, VALUE),
            GATES[node].reshape(2, HEADS),
        )
        states *= np.exp(-np.exp(LOG_RATES) * np.logaddexp(0, a + BIASES))[:, None, None]
        update = special.expit(b)[:, None] * (v - np.einsum("hkv,hk->hv", states, k))
        states += k[:, :, None] * update[:, None, :]
    return np.einsum("hkv,hk->hv", states, q).ravel()


@pytest.mark.parametrize("tiled", [False, True])
def test_each_node_follows_its_ancestors_with_the_same_bits_everywhere(tiled):
    every = list(range(60))
    expected = Layer(tiled).run(every, PARENTS, every)
    for node in (0, 2, *range(PROMPT, 60, 3)):
        np.testing.assert_allclose(expected[node], exact(line_to(node), tiled), atol=2e-6)

    deepest = max(map(line_to, every), key=len)
    for kernels in _core.kernel_sets():
        layer = Layer(tiled, kernels, threads=3)
        for rows in (every[:35], every[35:]):  # a prompt and a tree, which a second pass grows
            found = layer.run(rows, PARENTS[: rows[-1] + 1], rows, settled=PROMPT)
            np.testing.assert_array_equal(found, expected[rows])
        layer.commit([node - PROMPT for node in deepest[PROMPT:-5]])
        for node in deepest[-5:]:  # as plain decoding would
            np.testing.assert_array_equal(layer.run([node], [-1], [0])[0], expected[node])
            layer.commit([0])
