"""`auto` against `none` on each task, and in batches, with the two taking turns.

The target has read each prompt beforehand, as that is the same work in both. So all that guessing
costs shows in full, the draft model's reading of the prompt too. Drafters start every run with
nothing remembered.
"""

import statistics
import time

from benchmarks.gguf_files import our_model
from benchmarks.setting import encoded_prompts, parser
from outrider import Engine, Sampling
from outrider.tables import markdown

Times = list[tuple[float, float]]  # the seconds of `none` and of `auto`, for each run


def in_turns(engine: Engine, prompts: list[list[int]], sampling: Sampling, turn: int):
    """Return the seconds of `none` and of `auto`. Which goes first changes with the turn."""
    seconds, tokens = {}, {}
    for drafters in ["none", "auto"][:: -1 if turn % 2 else 1]:
        engine.forget(prefixes=False)
        start = time.perf_counter()
        results = engine.generate_many(prompts, sampling, drafters=drafters)
        seconds[drafters] = time.perf_counter() - start
        tokens[drafters] = [result.tokens for result in results]
    assert tokens["none"] == tokens["auto"], "guessing changed the text"
    return seconds["none"], seconds["auto"]


def cell(runs: Times) -> str:
    none, auto = map(sum, zip(*runs, strict=True))
    error = statistics.stdev(plain / guessing for plain, guessing in runs) / len(runs) ** 0.5
    return f"{none / auto:.2f} ± {error:.2f}"


def measure(engine: Engine, args, temperature: float) -> dict[str, Times]:
    found: dict[str, Times] = {}
    tasks, prompts = zip(*encoded_prompts(engine, args), strict=True)
    for prompt in prompts:
        engine.generate(prompt, Sampling(max_tokens=1), drafters="none")
    for turn in range(args.rounds):
        top_p = 0.9 if temperature else 1
        sampling = Sampling(
            temperature=temperature, top_p=top_p, seed=turn, max_tokens=args.max_tokens
        )
        cases = [(task, [prompt]) for task, prompt in zip(tasks, prompts, strict=True)]
        cases += [(f"{size} at once", list(prompts[:size])) for size in args.batches]
        for number, (case, group) in enumerate(cases):
            found.setdefault(case, []).append(in_turns(engine, group, sampling, turn + number))
    return found


def main() -> None:
    flags = parser(__doc__, prompts=True)
    flags.add_argument("--weights", default="Q4_K_M")
    flags.add_argument("--temperatures", type=float, nargs="+", default=[0, 0.7])
    flags.add_argument("--batches", type=int, nargs="*", default=[], help="sizes, such as 2 8")
    flags.add_argument("--rounds", type=int, default=3)
    args = flags.parse_args()
    with Engine(our_model(args.model, args.weights), threads=args.threads) as engine:
        found = {each: measure(engine, args, each) for each in args.temperatures}
    rows = [[str(each), *map(cell, times.values())] for each, times in found.items()]
    print(markdown([["Temperature", *found[args.temperatures[0]]], *rows]))


if __name__ == "__main__":
    main()
