"""Check on a real model that guesses leave tokens and logprobs unchanged.

Prompt n gets `draft_tokens=n`, and the drafters and threads rotate. `--all` crosses them all.
"""

import itertools

from benchmarks.gguf_files import our_model
from benchmarks.setting import DRAFT, encoded_prompts, parser
from outrider import Engine, Sampling

DRAFTERS = ("auto", "lookup(memory=0)", f"model:{DRAFT}")


def main() -> None:
    flags = parser(__doc__, prompts=True)
    flags.add_argument("--weights", default="q8")
    flags.add_argument("--all", action="store_true")
    args = flags.parse_args()
    model = our_model(args.model, args.weights)
    equal = runs = accepted = drafted = 0
    for n, (_, prompt) in enumerate(encoded_prompts(Engine(model), args)):
        settings = [(n % 16 + 1, DRAFTERS[n % 3], 2 - n % 2)]
        if args.all:
            settings = itertools.product([None, *range(1, 17)], DRAFTERS, (1, 2))
        for draft_tokens, drafters, threads in settings:
            options = {"drafters": drafters, "draft_tokens": draft_tokens, "threads": threads}
            engine = Engine(model, **options)
            for temperature in (0, 0.8):
                sampling = Sampling(
                    temperature=temperature, seed=n, max_tokens=args.max_tokens, logprobs=1
                )
                result = engine.generate(prompt, sampling)
                equal += (
                    result.logprobs == engine.generate(prompt, sampling, drafters="none").logprobs
                )
                runs += 1
            accepted, drafted = accepted + engine.metrics.accepted, drafted + engine.metrics.drafted
    print(f"{equal} of {runs} runs equal plain decoding; {accepted} of {drafted} guesses accepted")
    raise SystemExit(equal != runs)


if __name__ == "__main__":
    main()
