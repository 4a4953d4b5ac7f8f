"""`auto` against `none` where guessing has the least to gain, with the two taking turns.

The target's reading of a prompt is the same work in both. It is timed once and added to both, so
that its noise does not drown the difference. Drafters start every run with nothing remembered.
"""

import statistics
import time
from collections.abc import Callable

from benchmarks.gguf_files import our_model
from benchmarks.setting import encoded_prompts, parser
from outrider import Engine, Sampling

SHORT_ANSWER = 20


def timed(engine: Engine, prompts: list[list[int]], tokens: int, drafters: str):
    """Return the seconds that these requests take together, and their answers."""
    engine.forget(prefixes=False)
    start = time.perf_counter()
    sampling = Sampling(temperature=0, max_tokens=tokens)
    results = engine.generate_many(prompts, sampling, drafters=drafters)
    return time.perf_counter() - start, [result.tokens for result in results]


def in_turns(run: Callable, turn: int) -> tuple[float, float]:
    """Return the seconds of `none` and of `auto`. Which goes first changes with the turn."""
    found = {drafters: run(drafters) for drafters in ["none", "auto"][:: -1 if turn % 2 else 1]}
    assert found["none"][1] == found["auto"][1], "guessing changed the text"
    return found["none"][0], found["auto"][0]


def report(case: str, runs: list[tuple[float, float, float]]) -> None:
    """Each run has the seconds of the shared reading, of `none` and of `auto`."""
    reading, none, auto = map(sum, zip(*runs, strict=True))
    ratios = [(read + plain) / (read + guessing) for read, plain, guessing in runs]
    error = statistics.stdev(ratios) / len(ratios) ** 0.5
    whole = f"{(reading + none) / (reading + auto):.2f}x ± {error:.2f}"
    cached = f"{none / auto:.2f}x" if reading else ""
    print(f"| {case} | {len(runs)} | {whole} | {cached} |", flush=True)


def measure(args, weights: str) -> None:
    model = our_model(args.model, weights)
    with Engine(model, threads=args.threads) as engine:
        tasks, prompts = zip(*encoded_prompts(engine, args), strict=True)
        readings = [timed(engine, [prompt], 1, "none")[0] for prompt in prompts]

        def compare(numbers: list[int], tokens: int, turn: int) -> tuple[float, float, float]:
            group = [prompts[number] for number in numbers]
            times = in_turns(lambda drafters: timed(engine, group, tokens, drafters), turn)
            return sum(readings[number] for number in numbers), *times

        def alone(numbers: list[int], tokens: int) -> list[tuple[float, float, float]]:
            return [compare([n], tokens, n + turn) for turn in range(args.rounds) for n in numbers]

        every = list(range(len(prompts)))
        for task in args.tasks or dict.fromkeys(tasks):
            report(
                f"{weights}, {task}", alone([n for n in every if tasks[n] == task], args.max_tokens)
            )
        report(f"{weights}, {SHORT_ANSWER} tokens", alone(every, SHORT_ANSWER))
        for size in (2, 4, 8):
            turns = range(args.rounds * 8 // size // 2 + 1)
            groups = [[(turn * size + n) % len(prompts) for n in range(size)] for turn in turns]
            runs = [compare(group, args.batch_tokens, turn) for turn, group in enumerate(groups)]
            report(f"{weights}, {size} at once", runs)

    def first_request(prompt: list[int], drafters: str):
        with Engine(model, threads=args.threads, drafters=drafters) as new:
            return timed(new, [prompt], args.batch_tokens, drafters)

    shortest = sorted(prompts, key=len)[:2] * args.rounds
    runs = [
        (0, *in_turns(lambda drafters, prompt=prompt: first_request(prompt, drafters), turn // 2))
        for turn, prompt in enumerate(shortest)
    ]
    report(f"{weights}, a new engine's first request", runs)


if __name__ == "__main__":
    flags = parser(__doc__, prompts=True)
    flags.add_argument("--weights", nargs="+", default=["Q8_0", "Q4_K_M"])
    flags.add_argument("--tasks", nargs="+", help="to time alone; by default, all")
    flags.add_argument("--rounds", type=int, default=3)
    flags.add_argument("--batch-tokens", type=int, default=48, help="in batches and first requests")
    arguments = flags.parse_args()
    print("| Case | Runs | Whole time | With the prompt cached |\n" + "|---" * 4 + "|")
    for each in arguments.weights:
        measure(arguments, each)
