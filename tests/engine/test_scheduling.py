import asyncio
import gc
import sqlite3
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest

from benchmarks.simulator.rig import Rig, prose
from outrider import Drafter, Engine, OutriderError, Sampling
from outrider.runners.cpu.state import PagedState
from tests.engine.test_same_output import PAGE_BYTES
from tests.guessers import Dice, Oracle
from tests.inside import budget_of, drafters_of, runner_of, worker_of


def exactly(count, **options):
    return Sampling(max_tokens=count, min_tokens=count, **options)


class Gate(Drafter):
    """Holds up the first step, so that a test can act while a request is running."""

    def __init__(self):
        self.reached, self.open = threading.Event(), threading.Event()

    def guess(self, text, path):
        self.reached.set()
        assert self.open.wait(30)
        return []


def test_a_long_prompt_does_not_stall_a_running_stream():
    rig = Rig(prose(1100), prefill_chunk=50)
    running = rig.submit([], max_tokens=100)
    rig.scheduler.step()
    late = rig.submit([], prompt_length=1001)
    while not late.written:
        rig.scheduler.step()
    assert running.written == 21
    assert max(rig.passes) == 52


@pytest.mark.parametrize(
    ("options", "count", "largest"), [({}, 1, 192), ({}, 2, 48), ({"prefill_chunk": 20}, 1, 20)]
)
def test_a_request_that_is_alone_reads_its_prompt_in_larger_chunks(target, options, count, largest):
    engine, passes = Engine(target, drafters="none", threads=2, **options), []
    forward = runner_of(engine).forward
    runner_of(engine).forward = lambda feeds: (
        passes.append(sum(len(feed.tokens) - feed.outputs for feed in feeds)) or forward(feeds)
    )
    engine.generate_many([[7 + n] * 210 for n in range(count)], exactly(20))
    assert max(passes) == largest


def test_a_cancelled_prefill_ends_before_the_next_pass():
    rig = Rig(prose(1100))
    request = rig.submit([], prompt_length=1000)
    rig.scheduler.step()
    request.mailbox.cancel()
    rig.scheduler.step()
    assert rig.passes == [48]
    assert not rig.scheduler.busy


def test_rows_go_to_the_sequence_that_gains_most():
    rig = Rig(prose(900))
    right, wrong = Oracle(rig.answers), Oracle(rig.answers, errs=lambda position: position % 4 > 0)
    wrong.name = "mostly wrong"
    lucky, unlucky = rig.submit([right]), rig.submit([wrong])
    while lucky.written < 300:
        rig.scheduler.step()
    assert lucky.metrics.drafted > 5 * unlucky.metrics.drafted


def test_a_sequence_that_will_end_first_does_not_hold_up_the_last():
    def seconds(drafters):
        rig = Rig(prose(200), cost=lambda rows: 0.06 + 0.02 * max(0, rows - 2))
        lucky = rig.submit(drafters(rig))
        rig.submit([])
        while rig.scheduler.busy:
            rig.scheduler.step()
        return rig.now, lucky.metrics.accepted

    (guessing, accepted), (plain, _) = seconds(lambda r: [Oracle(r.answers)]), seconds(lambda r: [])
    assert accepted > 0
    assert plain / guessing > 0.97


def test_threads_and_coroutines_share_one_engine(target, plain):
    engine, prompts = Engine(target, max_sequences=3), [f"Number {n}" for n in range(8)]
    expected = [plain.generate(prompt, exactly(30)).text for prompt in prompts]

    async def read(prompt):
        return "".join([chunk.text async for chunk in engine.stream(prompt, exactly(30))])

    async def gather():
        return await asyncio.gather(*map(read, prompts))

    with ThreadPoolExecutor(8) as pool:
        threaded = pool.map(lambda prompt: engine.generate(prompt, exactly(30)).text, prompts)
        assert asyncio.run(gather()) == list(threaded) == expected


def test_a_batch_with_more_rows_than_the_core_takes_at_once_still_runs(target, plain):
    engine = Engine(target, drafters=Dice(), draft_tokens=64, max_sequences=130, prefill_chunk=999)
    drafters_of(engine)[0].guess = lambda text, path: [(token, 0.1) for token in range(8)]
    results = engine.generate_many(["a"] * 130, exactly(4))
    assert {tuple(r.tokens) for r in results} == {tuple(plain.generate("a", exactly(4)).tokens)}
    assert engine.metrics.drafted >= 130 * 64


def test_no_more_than_max_sequences_share_a_pass(target):
    engine, sizes = Engine(target, drafters="none", max_sequences=3), []
    score = runner_of(engine).forward
    runner_of(engine).forward = lambda feeds: sizes.append(len(feeds)) or score(feeds)
    engine.generate_many(["a"] * 7, exactly(5))
    assert sizes == [3] * 10 + [1] * 5


@pytest.mark.parametrize("ending", ["close", "drop", "aclose", "cancel the task"])
def test_a_stream_that_is_given_up_frees_its_pages(target, ending):
    gate = Gate()
    engine = Engine(target, drafters=gate, draft_tokens=1)
    streams = [engine.stream("Hello", exactly(200))]
    mailbox = streams[0]._mailbox
    assert gate.reached.wait(30)

    async def impatient():
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(0.01):
                [chunk async for chunk in streams[0]]

    if ending == "close":
        threading.Timer(0.2, gate.open.set).start()
        streams[0].close()
        assert mailbox.ended.is_set()
    elif ending == "aclose":
        threading.Timer(0.2, gate.open.set).start()
        asyncio.run(streams[0].aclose())
        assert mailbox.ended.is_set()
    elif ending == "drop":
        streams.clear()
    else:
        asyncio.run(impatient())
    gate.open.set()
    engine.forget()
    assert mailbox.ended.wait(30)
    assert engine.metrics.output_tokens == 2
    engine.forget()
    assert budget_of(engine).used == 0


def test_a_second_turn_reads_only_what_is_new(target, draft, plain):
    engine = Engine(target, drafters=f"model:{draft}", draft_tokens=4)
    first = list(range(2, 80))
    answer = engine.generate(first, exactly(21))
    second = first + answer.tokens + [7, 8, 9]
    result = engine.generate(second, exactly(20, logprobs=1))
    assert result.metrics.cached_tokens == 78 + 20
    assert result.logprobs == plain.generate(second, exactly(20, logprobs=1)).logprobs
    assert 0 < result.metrics.accepted < result.metrics.drafted
    draft_state = drafters_of(engine)[0]._runner.open(second)
    assert len(draft_state.tokens) >= len(second) - 1


def test_rejected_guesses_never_reach_the_prefix_cache(target, plain):
    prompt = list(range(2, 20))
    truth = plain.generate(prompt, exactly(3)).tokens
    wrong = Oracle([(prompt, truth)], errs=lambda position: True)
    engine = Engine(target, drafters=wrong, draft_tokens=1)
    assert engine.generate(prompt, exactly(3)).metrics.drafted == 1
    later = [*prompt, truth[0], truth[1] ^ 1, 5]
    result = engine.generate(later, exactly(5, logprobs=1), drafters="none")
    assert result.metrics.cached_tokens == len(prompt) + 1
    assert result.logprobs == plain.generate(later, exactly(5, logprobs=1)).logprobs


def test_the_least_recently_used_prefix_goes_first(target):
    engine = Engine(target, drafters="none", kv_memory=5 * PAGE_BYTES)

    def cached(first_token):
        return engine.generate([first_token] * 60, exactly(1)).metrics.cached_tokens

    assert [cached(token) for token in (10, 11, 10, 12, 10)] == [0, 0, 59, 0, 59]
    assert cached(11) < 59


def test_requests_that_do_not_fit_together_are_recomputed(target, plain):
    engine = Engine(target, drafters="none", kv_memory=4 * PAGE_BYTES)
    prompts, sampling = [[n] * 20 for n in range(5, 9)], exactly(109, logprobs=0)
    results = engine.generate_many(prompts, sampling)
    assert [r.logprobs for r in results] == [plain.generate(p, sampling).logprobs for p in prompts]


def test_a_request_that_could_never_fit_is_refused_at_once(target):
    engine = Engine(target, kv_memory=2 * PAGE_BYTES)
    with pytest.raises(OutriderError, match="65 tokens, but kv_memory holds 64"):
        engine.stream([5] * 20, exactly(46))
    result = engine.generate([5] * 20, Sampling(logit_bias={1: -100}))
    assert (len(result.tokens), result.finish_reason) == (45, "length")


@pytest.mark.full
def test_two_thousand_requests_leave_memory_flat(target, draft):
    engine = Engine(
        target,
        drafters=f"lookup(memory=2000),model:{draft}",
        draft_tokens=2,
        threads=1,
        kv_memory=100 * PAGE_BYTES,
    )

    def serve(numbers):
        for start in numbers:
            engine.generate_many([f"{start + n} is" for n in range(20)], exactly(3))
        gc.collect()
        return tracemalloc.get_traced_memory()[0], budget_of(engine).used

    serve(range(0, 1400, 20))
    tracemalloc.start()
    try:
        before, after = serve(range(1400, 1600, 20)), serve(range(1600, 2000, 20))
    finally:
        tracemalloc.stop()
    assert engine.metrics.requests == 2000
    assert after[0] - before[0] < 20_000  # 50 bytes a request
    assert after[1] == before[1] == 100 * PAGE_BYTES


def test_a_short_prompt_passes_a_long_one_which_still_moves():
    rig = Rig(prose(3000))
    long = rig.submit([], prompt_length=2001)
    rig.scheduler.step()
    for number in range(20):
        short = rig.submit([], prompt_length=60, max_tokens=1, salt=str(number))
        for _ in range(2):
            rig.scheduler.step()
        assert short.written
    assert not long.written and long.read >= 48 + 40 * 12


@pytest.mark.parametrize("failing", ["forward", "open", "close"])
def test_a_failure_ends_only_the_requests_that_met_it(target, plain, failing, monkeypatch):
    engine, calls = Engine(target, drafters="none", max_sequences=2), []
    owner = PagedState if failing == "close" else runner_of(engine)
    original = getattr(owner, failing)

    def fails_once(*arguments):
        calls.append(result := original(*arguments))
        if len(calls) == 2:
            raise RuntimeError("broken")
        return result

    expected, gate = plain.generate("a", exactly(5)).tokens, threading.Event()
    monkeypatch.setattr(owner, failing, fails_once)
    worker_of(engine).submit(gate.wait)
    streams, outcomes = [engine.stream("a", exactly(5)) for _ in range(5)], ""
    gate.set()
    for stream in streams:
        try:
            assert stream.result().tokens == expected
            outcomes += "."
        except RuntimeError:
            outcomes += "x"
    assert outcomes == {"forward": "xx...", "open": ".x...", "close": "....."}[failing]


def test_the_work_of_a_step_does_not_grow_with_the_queue():
    def lines_run(queued):
        rig, lines = Rig(prose(4)), []
        requests = [rig.submit([]) for _ in range(queued)]
        requests[-1].mailbox.cancel()

        def trace(frame, event, argument):
            lines.append(event)
            return trace

        sys.settrace(trace)
        try:
            for _ in range(4):
                rig.scheduler.step()
        finally:
            sys.settrace(None)
        assert requests[0].finished and requests[-1].mailbox.ended.is_set()
        return len(lines)

    assert lines_run(3000) < 1.02 * lines_run(300)


def test_a_drafter_is_loaded_on_the_thread_that_calls_it(target):
    class Bound(Drafter):
        def load(self, target):
            self.database = sqlite3.connect(":memory:")  # which refuses every other thread

        def guess(self, text, path):
            return [(*self.database.execute("SELECT 5").fetchone(), 0.5)]

    engine = Engine(target, drafters=Bound(), draft_tokens=1)
    for drafters in (None, None, Bound()):
        assert engine.generate("a", exactly(6), drafters=drafters).metrics.drafted == 4


def test_a_short_prompt_is_not_held_up_by_the_long_one_whose_prefix_it_waits_for():
    rig = Rig(prose(3000))
    rig.submit([], prompt_length=2000, salt="another")
    rig.submit([], prompt_length=2500)
    short = rig.submit([], prompt_length=40)
    for _ in range(4):
        rig.scheduler.step()
    assert short.written
