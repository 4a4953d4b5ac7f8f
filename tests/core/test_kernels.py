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
    program = _core.Program(kernels, _core.Pool(threads), [SHAPE], 1)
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


QUANTISED = sorted(_core.GGUF_FORMATS.keys() - {"BF16"})


def gguf_matrix(name, outputs, inputs, fill=None):
    """Random blocks of a GGUF type, or blocks whose bytes are all `fill`, with small scales."""
    kind, format = gguf.GGMLQuantizationType[name], _core.Format[_core.GGUF_FORMATS[name]]
    values, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = np.random.default_rng(0).integers(0, 256, (outputs, inputs // values, size), np.uint8)
    if fill is not None:
        blocks[...] = fill
    blocks[blocks == 128] = 127
    if name == "MXFP4":
        blocks[..., 0] = blocks[..., 0] % 8 + 115
    else:  # the high byte of each 16-bit scale
        with_minimum = [1, 3] if name in ("Q4_K", "Q5_K", "Q4_1", "Q5_1") else [1]
        scales = {"Q6_K": [-1], "Q3_K": [-1], "Q2_K": [-3, -1]}.get(name, with_minimum)
        blocks[..., scales] = blocks[..., scales] & 0x9F | 0x04
    blocks = blocks.reshape(outputs, -1)
    weights = _core.Matrix(format, outputs, inputs, _core.repack(format, inputs, blocks))
    return weights, gguf.dequantize(blocks, kind)


@pytest.mark.parametrize("name", QUANTISED)
def test_gguf_blocks_keep_their_values(name):
    weights, expected = gguf_matrix(name, 77, 512)
    np.testing.assert_array_equal([weights.row(i) for i in range(77)], expected)
    values, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]]
    packed = _core.packed_bytes(_core.Format[_core.GGUF_FORMATS[name]], 16, 512)
    assert packed <= 1.04 * 16 * 512 / values * size
    x = np.random.default_rng(0).normal(size=(9, 512)).astype(np.float32)
    found, exact = _core.multiply("portable", _core.Pool(1), x, [weights]), x @ expected.T
    assert (found - exact).std() < 0.01 * exact.std()


@pytest.mark.parametrize("name", [*QUANTISED, "BF16"])
def test_every_kernel_set_gives_the_portable_bits_at_every_row_count(name):
    random = np.random.default_rng(0)
    inputs = 512 if "K" in name or name == "IQ4_XS" else 352
    bf16 = name == "BF16" and matrix(random.normal(size=(107, inputs)), "bf16")
    weights, _ = bf16 or gguf_matrix(name, 107, inputs)
    x = random.standard_t(3, (530, inputs)).astype(np.float32)
    pools = [_core.Pool(1), _core.Pool(2)]
    expected = _core.multiply("portable", pools[0], x, [weights])
    for kernels in _core.kernel_sets()[:-1]:
        for rows in [*range(1, 201), 256, 257, 530]:
            found = _core.multiply(kernels, pools[rows // 2 % 2], x[:rows], [weights])
            assert np.array_equal(found, expected[:rows]), (kernels, rows)


@pytest.mark.parametrize(
    "name", ["Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "Q5_0", "Q5_1", "IQ4_NL", "IQ4_XS", "MXFP4"]
)
@pytest.mark.parametrize("fill", [0xFF, 0x77, [0] * 192 + [0x81] * 18])
def test_the_largest_values_of_gguf_blocks_do_not_overflow_16_bit_sums(name, fill):
    size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]][1]
    weights, w = gguf_matrix(name, 16, 256, np.resize(fill, size))
    patterns = [[1], [-1], [1, 1, 0, 0], [0, 0, -1, -1], [1] * 16 + [0] * 240]
    x = np.array([np.resize(pattern, 256) for pattern in patterns] * 9, np.float32)
    for kernels in _core.kernel_sets():
        for rows in (5, 45):
            found = _core.multiply(kernels, _core.Pool(1), x[:rows], [weights])
            np.testing.assert_allclose(found, x[:rows] @ w.T, atol=0.01 * np.abs(w).sum(1).max())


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
def test_norm_and_gate_match_numpy(kernels):
    random = np.random.default_rng(0)
    table, x = matrix(random.normal(size=(3, 80)))
    gain = random.normal(size=80) * np.geomspace(0.1, 200, 80)[::-1]
    program = _core.Program(kernels, _core.Pool(1), [SHAPE], 1)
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


@pytest.mark.parametrize("format", ["q8", "q5", "q4", "bf16"])
def test_rows_of_a_matrix_can_be_shared_or_copied(format):
    weights, values = matrix(np.random.default_rng(0).normal(size=(70, 72)), format)
    np.testing.assert_array_equal(weights.rows(32, 67).row(34), values[66])
    packed = np.zeros(_core.packed_bytes(_core.Format.q8, 40, 72), np.uint8)
    rows, places = np.int32([69, 0, 7]), np.int32([1, 2, 39])
    _core.copy_rows(_core.Pool(2), weights, rows, packed, places)
    copies, expected = _core.Matrix(_core.Format.q8, 40, 72, packed), np.zeros((40, 72))
    expected[places] = values[rows]
    np.testing.assert_allclose([copies.row(n) for n in range(40)], expected, atol=0.02)


def test_a_convolution_over_rows_stays_within_each_segment():
    program, random = _core.Program("portable", _core.Pool(2), [SHAPE], 1), np.random.default_rng(0)
    x, deltas, y = program.buffer(32), program.buffer(8), program.buffer(32)
    base, rows, own = (random.normal(size=s).astype(np.float32) for s in [(2, 32), (6, 32), (6, 8)])
    program.convolve_rows(x, deltas, base.ravel(), y)
    blocks = [
        _core.Segment([[_core.Page(SHAPE)]], 0, [-1, 0, 1], range(3), [0] * 3, 3) for _ in "ab"
    ]
    (found,) = program.run(blocks, [0], [(x, rows), (deltas, own)], [(0, y)])
    taps, before = base + own.reshape(6, 2, 4).repeat(8, axis=2), np.roll(rows, 1, axis=0)
    before[[0, 3]] = 0
    np.testing.assert_allclose(found, taps[:, 0] * rows + taps[:, 1] * before, atol=1e-5)
