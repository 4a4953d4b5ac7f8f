"""Each kernel against a slow reference, and every kernel set against the portable one."""

import gguf
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats

from outrider import _core

SHAPE = _core.PageShape(1, 1, 8)
PEER_TYPE = {"q8": gguf.GGMLQuantizationType.Q8_0, "q4": gguf.GGMLQuantizationType.Q4_0}


def matrix(values, format="q8"):
    values, format = np.asarray(values, np.float32), _core.Format[format]
    packed = _core.Matrix(format, *values.shape, _core.pack(format, values))
    return packed, np.array([packed.row(i) for i in range(len(values))], np.float64)


def product(kernels, threads, inputs, weights, width, outputs, rows):
    program = _core.Program(kernels, _core.Pool(threads), SHAPE, 1)
    x, y = program.buffer(width), program.buffer(outputs)
    program.embed(inputs, x)
    program.multiply(x, [weights], y)
    count = len(rows)
    segment = _core.Segment([[_core.Page(SHAPE)]], 0, [-1] * count, range(count), rows, count)
    return program.run([segment], [0], [], [(0, y)])[0]


@pytest.mark.parametrize("format", PEER_TYPE)
def test_weights_take_the_values_that_gguf_gives_them(format):
    values = np.random.default_rng(0).standard_t(3, (21, 96)).astype(np.float32)
    values[3], values[4] = 0, values[4] * 1e-4  # the second has subnormal scales
    expected = gguf.dequantize(gguf.quantize(values, PEER_TYPE[format]), PEER_TYPE[format])
    np.testing.assert_array_equal(matrix(values, format)[1], expected)


@given(
    st.sampled_from(["q8", "q4", "bf16"]),
    st.integers(1, 20),
    st.integers(1, 300),
    st.integers(1, 700),
)
def test_a_product_has_the_same_bits_however_it_is_computed(format, rows, width, outputs):
    random = np.random.default_rng(rows)
    inputs, x = matrix(random.normal(size=(rows, width)))
    weights, w = matrix(random.normal(size=(outputs, width)), format)
    expected = product("portable", 1, inputs, weights, width, outputs, range(rows))
    np.testing.assert_allclose(expected, x @ w.T, atol=0.05 * width**0.5)
    for kernels in _core.kernel_sets():
        together = product(kernels, 3, inputs, weights, width, outputs, range(rows))
        alone = product(kernels, 1, inputs, weights, width, outputs, [rows - 1])
        np.testing.assert_array_equal(together, expected)
        np.testing.assert_array_equal(alone[0], expected[-1])


@pytest.mark.parametrize("name", sorted(_core.GGUF_FORMATS.keys() - {"BF16"}))
def test_gguf_blocks_keep_their_values_and_multiply_alike_everywhere(name):
    kind, format = gguf.GGMLQuantizationType[name], _core.GGUF_FORMATS[name]
    random, (values, size) = np.random.default_rng(0), gguf.GGML_QUANT_SIZES[kind]
    blocks = random.integers(0, 256, (77, 512 // values, size), np.uint8)
    blocks[blocks == 128] = 127
    blocks[..., [-1] if format == "q6k" else [1, 3] if "k" in format else [1]] &= (
        0x9F  # small scales
    )
    blocks = blocks.reshape(77, -1)
    packed = _core.repack(_core.Format[format], 512, blocks)
    weights = _core.Matrix(_core.Format[format], 77, 512, packed)
    expected = gguf.dequantize(blocks, kind)
    np.testing.assert_array_equal([weights.row(i) for i in range(77)], expected)
    for rows in range(1, 10):
        x = random.normal(size=(rows, 512)).astype(np.float32)
        found = [_core.multiply(k, _core.Pool(2), x, weights) for k in _core.kernel_sets()]
        np.testing.assert_allclose(found[0], x @ expected.T, atol=0.03 * (x @ expected.T).std() * 3)
        assert all(np.array_equal(each, found[-1]) for each in found)


@pytest.mark.parametrize("kernels", _core.kernel_sets())
@pytest.mark.parametrize("format", PEER_TYPE)
def test_the_largest_values_do_not_overflow_16_bit_sums(kernels, format):
    signs = np.random.default_rng(0).choice([-1, 1], (4, 64))
    sparse = np.tile([1, 0], 32) * np.ones((1, 1))
    inputs, x = matrix(np.vstack([signs, np.ones((1, 64)), sparse]))
    weights, w = matrix(np.vstack([signs, -signs, np.ones((1, 64)), [[-1] + [1] * 63]]), format)
    found = product(kernels, 1, inputs, weights, 64, 10, range(6))
    np.testing.assert_allclose(found, x @ w.T, atol=1e-3)


@pytest.mark.parametrize("kernels", _core.kernel_sets())
@pytest.mark.parametrize(("heads", "kv_heads", "size"), [(2, 2, 8), (9, 3, 64), (7, 1, 40)])
@pytest.mark.parametrize(("window", "cap"), [(0, 0), (2, 0), (37, 1.5)])
def test_each_node_attends_to_its_ancestors_only(kernels, heads, kv_heads, size, window, cap):
    random, shape = np.random.default_rng(0), _core.PageShape(1, kv_heads, size)
    parents = [*range(-1, 59), *(int(random.integers(57, node)) for node in range(60, 75))]
    table, qkv = matrix(random.normal(size=(75, (heads + 2 * kv_heads) * size)))
    frequencies = 100.0 ** -np.linspace(0, 1, size // 2)
    program = _core.Program(kernels, _core.Pool(2), shape, heads)
    x, y = program.buffer(qkv.shape[1]), program.buffer(heads * size)
    program.embed(table, x)
    program.attend(x, 0, _core.AttentionRule(frequencies, 1, size**-0.5, window, cap), y)
    pages = [_core.Page(shape) for _ in range(3)]
    segment = _core.Segment([pages], 0, parents, range(75), range(75), 75)
    (found,) = program.run([segment], [0], [], [(0, y)])

    lines = []
    for node, parent in enumerate(parents):
        lines.append([*(lines[parent] if parent >= 0 else []), node])
        q, k, v = np.split(
            qkv[lines[-1]].reshape(-1, heads + 2 * kv_heads, size), [heads, -kv_heads], 1
        )
        turns = np.exp(1j * np.outer(range(len(q)), frequencies))[:, None]
        q, k = ((a[..., : size // 2] + 1j * a[..., size // 2 :]) * turns for a in (q, k))
        k, v = (np.repeat(a, heads // kv_heads, axis=1) for a in (k, v))
        scores, v = (q[-1] * k.conj()).real.sum(-1)[-window:] / size**0.5, v[-window:]
        weights = special.softmax(cap * np.tanh(scores / cap) if cap else scores, axis=0)
        np.testing.assert_allclose(found[node], (weights[..., None] * v).sum(0).ravel(), atol=4e-3)


@pytest.mark.parametrize("kernels", _core.kernel_sets())
def test_norm_and_gate_match_numpy(kernels):
    random = np.random.default_rng(0)
    table, x = matrix(random.normal(size=(3, 80)))
    gain = random.normal(size=80) * np.geomspace(0.1, 200, 80)[::-1]
    program = _core.Program(kernels, _core.Pool(1), SHAPE, 1)
    wide, narrow = program.buffer(80), program.buffer(40)
    program.embed(table, wide)
    program.rms_norm(wide, gain, 0.01, wide)
    program.swiglu(wide, narrow)
    segment = _core.Segment([[_core.Page(SHAPE)]], 0, [-1] * 3, range(3), range(3), 3)
    (found,) = program.run([segment], [0], [], [(0, narrow)])
    gate, up = np.split(x / np.sqrt((x**2).mean(1, keepdims=True) + 0.01) * gain, 2, axis=1)
    np.testing.assert_allclose(found, gate * special.expit(gate) * up, rtol=1e-4, atol=1e-20)


def test_exponentiate_matches_scipy():
    logits = np.random.default_rng(0).normal(0, 5, 1003).astype(np.float32)
    weights, log_total = _core.exponentiate(logits, 0.5)
    np.testing.assert_allclose(weights, np.exp((logits - logits.max()) * 0.5), rtol=2e-6)
    assert log_total == pytest.approx(special.logsumexp(logits.astype(float) * 0.5), abs=1e-5)


def test_noise_is_gumbel_and_ranking_skips_no_winner():
    logits = np.zeros(3000, np.float32)
    everything = _core.rank(logits, 3000, 1.0, 7, 11)
    assert stats.kstest([score for _, score in everything], stats.gumbel_r.cdf).pvalue > 0.01
    assert _core.rank(logits, 5, 1.0, 7, 11) == everything[:5]


def test_noise_follows_its_definition_so_that_a_seed_keeps_its_text():
    def mix(x):
        x %= 2**64
        x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
        return x ^ x >> 31

    golden = 0x9E3779B97F4A7C15
    stream = mix(mix(5 + golden) + 9 * golden)
    for token, score in _core.rank(np.zeros(50, np.float32), 50, 1.0, 5, 9):
        uniform = ((mix(stream + token * golden) >> 24) + 0.5) / 2**40
        assert score == pytest.approx(-np.log(-np.log(uniform)), abs=1e-9)
