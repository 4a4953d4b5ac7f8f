"""Prefill and plain decoding by the length of the context, beside another commit of ours."""

import statistics

from benchmarks.gguf_files import our_model
from benchmarks.other_commit import OtherCommit
from benchmarks.setting import parser, real_text
from outrider import Engine, Sampling

STRETCH = 500  # tokens that are read, at the end of the context
ANSWER = {"temperature": 0, "max_tokens": 9, "min_tokens": 9}


def measure(args, weights: str) -> None:
    model = our_model(args.model, weights)
    engine = Engine(model, threads=args.threads, drafters="none")
    given = {"target": model.name, "weights": model.weights, "threads": args.threads}

    def here(prompt: list[int]) -> list[float]:
        metrics = engine.generate(prompt, Sampling(**ANSWER)).metrics
        return [metrics.seconds_to_first_token, metrics.decode_seconds]

    with OtherCommit(args.commit, drafters="none", **given) as other:
        sides = [here, lambda prompt: other.generate(prompt, ANSWER, "none", cold=False)[2:]]
        text = engine.encode(real_text()[:20_000]) * 10
        for length in args.contexts:
            cached, times = text[: length - STRETCH], [[], []]
            for side in sides:
                side(text[: length - STRETCH + 8])
            for turn in range(args.rounds):
                # Its first token differs from round to round, so that none of it is cached.
                prompt = [*cached, 1000 + turn, *text[: STRETCH - 1]]
                for number in (0, 1)[:: -1 if turn % 2 else 1]:
                    times[number].append(sides[number](prompt))
            cells = [weights, f"{length:,}"]
            for column, tokens in enumerate([STRETCH, ANSWER["max_tokens"] - 1]):
                ours, theirs = (statistics.fmean(t[column] for t in side) for side in times)
                cells += [f"{tokens / ours:.1f}", f"{tokens / theirs:.1f}", f"{theirs / ours:.2f}x"]
            print("|", " | ".join(cells), "|", flush=True)
    engine.close()


if __name__ == "__main__":
    flags = parser(__doc__)
    flags.add_argument("commit")
    flags.add_argument("--weights", nargs="+", default=["q8", "Q4_K_M"])
    flags.add_argument("--contexts", type=int, nargs="+", default=[500, 6000])
    flags.add_argument("--rounds", type=int, default=3)
    arguments = flags.parse_args()
    print("| | Context | Prefill | There | Ratio | Decoding | There | Ratio |\n" + "|---" * 8 + "|")
    for each in arguments.weights:
        measure(arguments, each)
