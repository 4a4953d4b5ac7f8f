"""Prefill and plain decoding by the length of the context, optionally beside another commit."""

import contextlib
import statistics

from benchmarks.gguf_files import our_model
from benchmarks.other_commit import OtherCommit
from benchmarks.setting import parser, real_text
from outrider import Engine, Sampling

STRETCH = 500  # tokens that are read, at the end of the context
ANSWER = {"temperature": 0, "max_tokens": 9, "min_tokens": 9}


def measure(args, weights: str, running: contextlib.ExitStack) -> None:
    model = our_model(args.model, weights)
    engine = running.enter_context(Engine(model, threads=args.threads, drafters="none"))

    def here(prompt: list[int]) -> list[float]:
        metrics = engine.generate(prompt, Sampling(**ANSWER)).metrics
        return [metrics.seconds_to_first_token, metrics.decode_seconds]

    sides = {weights: here}
    if args.commit:
        given = {"target": model.name, "weights": model.weights, "threads": args.threads}
        other = running.enter_context(OtherCommit(args.commit, drafters="none", **given))
        sides[args.commit] = lambda prompt: other.generate(prompt, ANSWER, "none", cold=False)[2:]
    text = engine.encode(real_text()[:20_000]) * 10
    for length in args.contexts:
        cached, times = text[: length - STRETCH], {name: [] for name in sides}
        for side in sides.values():
            side(text[: length - STRETCH + 8])
        for turn in range(args.rounds):
            # Its first token differs from round to round, so that none of it is cached.
            prompt = [*cached, 1000 + turn, *text[: STRETCH - 1]]
            for name in list(sides)[:: -1 if turn % 2 else 1]:
                times[name].append(sides[name](prompt))
        for name, rounds in times.items():
            reading, decoding = map(statistics.fmean, zip(*rounds, strict=True))
            speeds = f"{STRETCH / reading:.1f} | {(ANSWER['max_tokens'] - 1) / decoding:.1f}"
            print(f"| {name} | {length:,} | {speeds} |", flush=True)


if __name__ == "__main__":
    flags = parser(__doc__)
    flags.add_argument("--commit")
    flags.add_argument("--weights", nargs="+", default=["q8", "Q4_K_M"])
    flags.add_argument("--contexts", type=int, nargs="+", default=[500, 6000])
    flags.add_argument("--rounds", type=int, default=3)
    arguments = flags.parse_args()
    print("| Tokens per second | Context | Prefill | Decoding |\n" + "|---" * 4 + "|")
    for each in arguments.weights:
        with contextlib.ExitStack() as stack:
            measure(arguments, each, stack)
