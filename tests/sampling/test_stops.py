"""Stops and limits that fall inside one run of accepted guesses."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.simulator.rig import Rig
from outrider.sampling.stops import TextStream
from tests.guessers import Oracle


def speculate(script, draft_tokens=8, errs=lambda position: False, **options):
    rig = Rig(b">" + script, draft_tokens=draft_tokens)
    return rig, rig.run([Oracle(rig.answers, errs)], **options)


def test_nothing_after_end_of_text_reaches_text_metrics_or_cache():
    rig, result = speculate(b"abc\0defghijk")
    assert (result.text, bytes(result.tokens), result.finish_reason) == ("abc", b"abc\0", "stop")
    assert (result.metrics.steps, result.metrics.accepted, result.metrics.output_tokens) == (
        1,
        3,
        4,
    )
    assert result.metrics.drafted == 8
    assert bytes(rig.states[0].tokens) == b">abc"


@pytest.mark.parametrize(
    ("script", "max_tokens", "tokens", "reason"),
    [
        (b"ab\0cde", 5, b"ab\0", "stop"),
        (b"ab\0cde", 3, b"ab\0", "stop"),
        (b"abcde\0", 5, b"abcde", "length"),
        (b"abcdef", 2, b"ab", "length"),
    ],
)
def test_the_earlier_of_a_stop_and_the_cap_wins(script, max_tokens, tokens, reason):
    _, result = speculate(script, max_tokens=max_tokens)
    assert (bytes(result.tokens), result.finish_reason) == (tokens, reason)


@pytest.mark.parametrize("draft_tokens", [1, 2, 3, 12])
def test_text_tokens_and_logprobs_end_together_at_a_stop_string(draft_tokens):
    rig, result = speculate(b"a STir STOP and more", draft_tokens, stop=["STOP", "zz"], logprobs=0)
    assert (result.text, result.finish_reason) == ("a STir ", "stop")
    assert bytes(result.tokens) == b"a STir STOP"
    assert [entry.token for entry in result.logprobs] == result.tokens
    assert "".join(chunk.text for chunk in rig.chunks) == result.text
    assert result.metrics.accepted > 0


def test_the_start_of_a_stop_string_is_released_at_the_end():
    assert speculate(b"a STO", stop="STOP")[1].text == "a STO"


def test_a_stop_string_counts_only_from_min_tokens_on():
    assert speculate(b"a.b.c.d.", stop=".", min_tokens=5)[1].text == "a.b.c"


def test_a_rejected_end_of_text_does_not_end_the_answer():
    _, result = speculate(b"ab\1cdef", errs=lambda position: position == 3)  # guesses 1 ^ 1
    assert bytes(result.tokens) == b"ab\1cdef"
    assert 0 < result.metrics.accepted < result.metrics.drafted


def test_the_tree_is_cut_to_the_room_left():
    rig = Rig(b"x" * 4096, draft_tokens=5)
    result = rig.run([Oracle([(rig.script[:4092], rig.script[4092:])])], prompt_length=4092)
    assert (len(result.tokens), result.finish_reason) == (4, "length")
    assert (result.metrics.drafted, rig.deepest) == (2, 4094)


@given(
    st.lists(st.binary(max_size=3) | st.text("é漢😀\ufffd", max_size=2).map(str.encode)),
    st.integers(1, 4),
)
def test_pieces_join_to_the_text_wherever_tokens_split_characters(parts, size):
    data, stream = b"".join(parts), TextStream([])
    pieces = [stream.add(data[start : start + size]) for start in range(0, len(data), size)]
    assert "".join(pieces) + stream.flush() == data.decode(errors="replace")


def test_a_real_replacement_character_does_not_stall_the_stream():
    assert TextStream([]).add("\ufffd".encode()) == "\ufffd"


@given(st.text("abé", max_size=20), st.text("abé", min_size=1, max_size=4), st.integers(1, 5))
def test_the_stream_ends_exactly_before_the_first_stop_string(text, stop, size):
    data, stream, shown = text.encode(), TextStream([stop]), ""
    for start in range(0, len(data), size):
        if not stream.stopped:
            shown += stream.add(data[start : start + size])
    assert shown + stream.flush() == text.partition(stop)[0]
