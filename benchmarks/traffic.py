"""Many requests, long conversations and known text: batches, the prefix cache and lookup."""

import inspect
import statistics
import time
import tracemalloc

import numpy as np

from benchmarks.setting import encoded_prompts, parser, real_text
from outrider import Engine, Sampling
from outrider.drafters import Lookup, Text
from outrider.engine import mailbox
from outrider.sampling.sampler import Sampler


def user(content: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": content}]


def batches(engine: Engine, args) -> None:
    """Plain decoding's total speed, with the prompts cached so that prefill does not count."""
    prompts = [tokens for _, tokens in encoded_prompts(engine, args)][:8]
    sampling = Sampling(temperature=0, max_tokens=args.batch_tokens, min_tokens=args.batch_tokens)
    engine.generate_many(prompts, Sampling(max_tokens=1), drafters="none")
    seconds = {"together": 0.0, "alone": 0.0}
    for _ in range(args.rounds):
        answers = []
        for way, groups in {"together": [prompts], "alone": [[p] for p in prompts]}.items():
            start = time.perf_counter()
            results = [engine.generate_many(group, sampling, drafters="none") for group in groups]
            seconds[way] += time.perf_counter() - start
            answers.append([result.tokens for group in results for result in group])
        assert answers[0] == answers[1], "the batch changed the text"
    ratio = seconds["alone"] / seconds["together"]
    print(f"{len(prompts)} at once, against one at a time: {ratio:.2f}x")


def rewrite(engine: Engine, args) -> None:
    """A small change to a file of about 60 lines, which is also given as the prediction."""
    source = inspect.getsource(mailbox)
    task = "Rename `_wake` to `_waker`. Reply with the whole file."
    prompt = user(f"```python\n{source}```\n\n{task}")
    sampling, results = Sampling(temperature=0, max_tokens=len(engine.encode(source))), []
    for drafters in ("auto", "none", "auto"):  # auto on both sides, as the machine's speed drifts
        engine._lookup().forget()
        results.append(engine.generate(prompt, sampling, prediction=source, drafters=drafters))
    assert results[0].tokens == results[1].tokens == results[2].tokens
    before, none, after = (result.metrics.decode_tokens_per_second for result in results)
    print(
        f"Rewriting {source.count(chr(10))} lines in {len(results[0].tokens)} tokens: auto "
        f"{before:.1f} and {after:.1f}, none {none:.1f}: {(before * after) ** 0.5 / none:.2f}x, "
        f"{results[0].metrics.tokens_per_step:.1f} tokens per step"
    )


def second_turn(engine: Engine, args) -> None:
    context, sampling = (
        engine.context(user(f"Summarise:\n{real_text()[:4300]}")),
        Sampling(max_tokens=32),
    )
    first = context.generate(sampling)
    context.append(user("Now say it in one sentence."))
    warm = engine.generate(context.tokens, Sampling(max_tokens=1)).metrics.seconds_to_first_token
    engine.forget()
    cold = engine.generate(context.tokens, Sampling(max_tokens=1)).metrics.seconds_to_first_token
    print(
        f"First token after a turn of {first.metrics.prompt_tokens} tokens: {warm:.2f} s, "
        f"cold {cold:.2f} s: {warm / cold:.3f}x"
    )


def lookup(*_) -> None:
    """Time per guess by what memory holds. Tokens follow Zipf's law, as words do."""
    tokens = (np.random.default_rng(0).zipf(1.2, 1_000_000) % 50_000).tolist()
    memories, times = {}, {}
    for size in (100_000, 1_000_000):
        tracemalloc.start()
        memories[size] = Lookup()
        memories[size].observe(tokens[:1])  # takes all the memory that it will ever need
        allocated = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        memories[size].observe(tokens[:size])
    for turn in range(20):
        for size, memory in memories.items():
            at, text = size // 21 * turn, Text([0], 1)
            start = time.perf_counter()
            for token in tokens[at : at + 500]:
                text.tokens.append(token)
                memory.guess(text, ())
            times.setdefault(size, []).append((time.perf_counter() - start) / 500 * 1e6)
    small, large = (statistics.median(each) for each in times.values())
    print(
        f"A guess: {small:.1f} us, and {large:.1f} us with 10 times as much: {large / small:.2f}x"
    )
    print(f"Memory: {allocated / 1e6:.0f} MB")


def sampling(*_) -> None:
    logits = np.random.default_rng(0).normal(0, 3, 150_000).astype(np.float32)
    everything = Sampling(temperature=0.7, top_k=50, top_p=0.9, min_p=0.05, repetition_penalty=1.1)
    for name, options in {
        "greedy": Sampling(),
        "temperature": Sampling(temperature=0.7),
        "top_p": Sampling(temperature=0.7, top_p=0.9),
        "top_k, top_p, min_p and a penalty": everything,
    }.items():
        sampler, start = Sampler(options, 0, range(1000), []), time.perf_counter()
        for _ in range(200):
            sampler.pick(logits)
        print(f"A row of 150,000 logits, {name}: {(time.perf_counter() - start) * 5:.2f} ms")


def main() -> None:
    parts = {part.__name__: part for part in (batches, rewrite, second_turn, lookup, sampling)}
    flags = parser(__doc__, prompts=True)
    flags.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    flags.add_argument("--rounds", type=int, default=3)
    flags.add_argument("--batch-tokens", type=int, default=48, help="of each answer in a batch")
    args = flags.parse_args()
    engine = Engine(args.model, threads=args.threads)
    for name in args.parts:
        engine.forget()
        parts[name](engine, args)


if __name__ == "__main__":
    main()
