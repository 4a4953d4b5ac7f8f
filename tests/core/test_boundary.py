"""No call from Python can crash the core. CI runs these under the sanitizers too."""

import gc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from outrider import _core

Q8, SHAPE = _core.Format.q8, _core.PageShape(1, 1, 8)
RULE = _core.AttentionRule([1, 0.1, 0.01, 0], 1, 0.3, 0, 0)
MATRIX = _core.Matrix(Q8, 8, 8, np.zeros(544, np.uint8))
RECURRENT = _core.RecurrentShape(1, 32, 3, 1, 1, 8, 16, False)
REFUSED = (ValueError, TypeError)


def small_program():
    program = _core.Program(_core.kernel_sets()[0], _core.Pool(2), [SHAPE], 1)
    qkv, out = program.buffer(24), program.buffer(8)
    program.embed(_core.Matrix(Q8, 5, 24, _core.pack(Q8, np.ones((5, 24), np.float32))), qkv)
    program.attend(qkv, 0, RULE, out)
    return program


def segment(pages=None, committed=0, parents=(-1,), tokens=(0,), outputs=1, nodes=None):
    pages = [_core.Page(SHAPE)] if pages is None else pages
    nodes = range(len(parents) - len(tokens), len(parents)) if nodes is None else nodes
    return _core.Segment([pages], committed, parents, nodes, tokens, outputs)


def mixture(stack=(MATRIX, MATRIX), chosen=1, bias=(), preferences=()):
    experts = [_core.Expert(stack, [MATRIX], bias, [], 1)] * 8
    return _core.Mixture(
        experts, _core.Routing(chosen, True, False, preferences), _core.Activation(False, 0, 0)
    )


def run(program, segments, buffer):
    return program.run(segments, [0], [], [(0, buffer)])[0]


def copy_rows(rows, places):
    packed = np.zeros(_core.packed_bytes(Q8, 16, MATRIX.inputs), np.uint8)
    _core.copy_rows(_core.Pool(1), MATRIX, np.int32(rows), packed, np.int32(places))


@pytest.mark.parametrize(
    "wrong",
    [
        {"pages": []},
        {"pages": [None]},
        {"pages": [None, _core.Page(SHAPE)], "committed": 40},
        {"pages": [_core.Page(SHAPE), None], "committed": 40},
        {"pages": [_core.Page(_core.PageShape(1, 1, 16))]},
        {"committed": -1},
        {"committed": 32},
        {"committed": 2**31 - 1},
        {"parents": [0]},
        {"parents": [-2]},
        {"parents": []},
        {"tokens": []},
        {"tokens": [5]},
        {"tokens": [-1]},
        {"nodes": [1]},
        {"nodes": [-1]},
        {"nodes": [0, 0]},
        {"outputs": 2},
        {"outputs": -1},
    ],
)
def test_a_wrong_segment_is_refused_and_the_program_stays_usable(wrong):
    program = small_program()
    with pytest.raises(REFUSED):
        run(program, [segment(**wrong)], 1)
    np.testing.assert_allclose(run(program, [segment()], 1), 1, atol=0.01)


@pytest.mark.parametrize(
    "call",
    [
        lambda p: run(p, [], 1),
        lambda p: run(p, [segment()], 2),
        lambda p: run(p, [None], 1),
        lambda p: p.buffer(0),
        lambda p: p.attend(0, 1, RULE, 1),
        lambda p: p.attend(1, 0, RULE, 0),
        lambda p: p.attend(0, 0, _core.AttentionRule([np.nan], 1, 1, 0, 0), 1),
        lambda p: p.attend(0, 0, _core.AttentionRule([0] * 5, 1, 1, 0, 0), 1),
        lambda p: p.attend(0, 0, _core.AttentionRule([], 1, 1, -1, 0), 1),
        lambda p: p.add(0, 1),
        lambda p: p.rms_norm_heads(1, 8, [1] * 16, 0),
        lambda p: p.rms_norm_heads(1, 0, [], 0),
        lambda p: p.multiply(1, [MATRIX] * 2, 0),
        lambda p: p.mix(1, 1, mixture(stack=[MATRIX]), 1, True),
        lambda p: p.mix(1, 1, mixture(chosen=9), 1, True),
        lambda p: p.mix(1, 1, mixture(bias=[0]), 1, True),
        lambda p: p.mix(1, 1, mixture(preferences=[0]), 1, True),
        lambda p: p.attend(0, 0, RULE, 1, table=1),
        lambda p: p.attend(0, 0, RULE, 1, sinks=[0, 0]),
        lambda p: p.attend(0, 0, _core.AttentionRule([], 1, 1, 0, 0, 1, 0), 1),
        lambda p: p.gather_columns(0, [24] * 8, 1),
        lambda p: p.gather_columns(1, range(8), 1),
        lambda p: p.times(0, 1),
        lambda p: p.times_sigmoid(0, 1),
        lambda p: p.convolve(0, 0, [1] * 48, p.buffer(24)),
        lambda p: _core.packed_bytes(_core.Format.q4k, 8, 32),
        lambda p: p.swiglu(0, 1),
        lambda p: p.rms_norm(0, [1] * 8, 0, 0),
        lambda p: p.layer_norm(0, [1] * 24, 0, 1),
        lambda p: p.gelu(p.buffer(12)),
        lambda p: p.add_positions(_core.Matrix(Q8, 8, 32, np.zeros(544, np.uint8)), 0),
        lambda p: p.add_bias([1], 0),
        lambda p: p.keep_output_rows([9]),
        lambda p: (p.keep_output_rows([0]), p.attend(0, 0, RULE, 1), run(p, [segment()], 1)),
        lambda p: p.run([segment()], [1], [], []),
        lambda p: p.run([segment()], [0], [], [(1, 0)]),
        lambda p: p.run([segment()], [0], [(1, np.zeros((2, 8), np.float32))], []),
        lambda p: p.run([segment()], [0], [(1, np.zeros((1, 9), np.float32))], []),
        lambda p: _core.multiply(
            "portable",
            _core.Pool(1),
            np.zeros((1, 33), np.float32),
            [_core.Matrix(Q8, 8, 32, np.zeros(544, np.uint8))],
        ),
        lambda p: p.multiply(0, [MATRIX], 1),
        lambda p: p.store_keys(1, 0, RULE, 0),
        lambda p: p.convolve_rows(0, 1, [1] * 25, p.buffer(24)),
        lambda p: MATRIX.rows(1, 2),
        lambda p: MATRIX.rows(0, 10**6),
        lambda p: copy_rows([10**6], [0]),
        lambda p: copy_rows([0], [16]),
        lambda p: copy_rows([0, 1], [3, 3]),
        lambda p: _core.Matrix(Q8, 17, 32, np.zeros(544, np.uint8)),
        lambda p: _core.Matrix(Q8, 8, 32, np.zeros(273, np.uint8)[1:]),
        lambda p: _core.Matrix(Q8, 8, 32, np.zeros(544, np.uint8)).row(8),
        lambda p: _core.pack(Q8, np.full((1, 32), np.nan, np.float32)),
        lambda p: _core.pack(Q8, np.zeros((0, 32), np.float32)),
        lambda p: _core.packed_bytes(Q8, 2**40, 1),
        lambda p: _core.repack(Q8, 32, np.zeros((8, 33), np.uint8)),
        lambda p: _core.PageShape(1, 1, 8, 4),
        lambda p: _core.RecurrentShape(1, 8, 1, 0, 0, 0, 0, False),
        lambda p: _core.RecurrentShape(1, 40, 2, 1, 1, 8, 16, False),
        lambda p: _core.RecurrentShape(1, 32, 2, 0, 1, 8, 16, False),
        lambda p: _core.RecurrentState(RECURRENT).commit([0], "portable", _core.Pool(1)),
        lambda p: run(p, [_core.Segment([], 0, [-1], [0], [0], 1)], 1),
        lambda p: _core.Pool(0),
        lambda p: _core.PageShape(1, 1, 12),
        lambda p: _core.Page(SHAPE).copy_from(_core.Page(_core.PageShape(2, 1, 8))),
        lambda p: _core.Program("portable", None, [SHAPE], 1),
        lambda p: _core.Program("abacus", _core.Pool(1), [SHAPE], 1),
        lambda p: _core.gather_slots([_core.Page(SHAPE)], [32], 0, _core.Pool(1)),
        lambda p: _core.gather_slots([_core.Page(SHAPE)], [3, 2], 0, _core.Pool(1)),
        lambda p: _core.gather_slots([None], [0], 0, _core.Pool(1)),
        lambda p: _core.rank(np.zeros(0, np.float32), 1),
        lambda p: _core.rank(np.zeros(4, np.float32), 0),
        lambda p: _core.rank(np.zeros(4, np.float32), 1, np.nan),
        lambda p: _core.exponentiate(np.zeros(0, np.float32), 1),
    ],
)
def test_a_wrong_call_raises(call):
    with pytest.raises(REFUSED):
        call(small_program())


@settings(max_examples=300)
@given(st.integers(0, 3), st.integers(-1, 97), st.lists(st.integers(-1, 2), max_size=9), st.data())
def test_a_random_segment_runs_or_is_refused(pages, committed, parents, data):
    tokens = data.draw(st.lists(st.integers(0, 4), max_size=len(parents) + 1))
    table = [_core.Page(SHAPE) for _ in range(pages)]
    valid = (
        0 < len(tokens) <= len(parents)
        and 0 <= committed <= 32 * pages - len(parents)
        and all(parent < node for node, parent in enumerate(parents))
    )
    wanted = segment(table, committed, parents, tokens, len(tokens))
    if valid:
        assert run(small_program(), [wanted], 1).shape == (len(tokens), 8)
    else:
        with pytest.raises(ValueError):
            run(small_program(), [wanted], 1)


@settings(max_examples=200)
@given(st.lists(st.integers(-1, 3), min_size=1, max_size=6), st.integers(-1, 4), st.data())
def test_a_random_recurrent_segment_runs_or_is_refused(parents, settled, data):
    nodes = data.draw(st.lists(st.integers(0, len(parents) - 1), min_size=1, max_size=6))
    program = _core.Program("portable", _core.Pool(1), [], 1, RECURRENT)
    x, qkv, gates, out = map(program.buffer, (32, 32, 2, 16))
    program.convolve(x, 0, [1] * 96, qkv)
    program.delta_rule(qkv, gates, 0, _core.DecayRule([0], [0]), out)
    state = _core.RecurrentState(RECURRENT)
    wanted = _core.Segment([], 0, parents, nodes, [0] * len(nodes), 1, state, settled)
    if 0 <= settled <= len(parents) and all(
        min(n, settled) - 1 <= p < n for n, p in enumerate(parents)
    ):
        assert run(program, [wanted], out).shape == (len(nodes), 16)
    else:
        with pytest.raises(ValueError):
            run(program, [wanted], out)
    with pytest.raises(ValueError, match="recurrent state is missing"):
        run(program, [_core.Segment([], 0, [-1], [0], [0], 1)], out)


def test_the_core_keeps_alive_what_python_has_dropped():
    program, only_owner = small_program(), segment()
    gc.collect()
    np.testing.assert_allclose(run(program, [only_owner], 1), 1, atol=0.01)
