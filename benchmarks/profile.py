"""Where a decoding step's time goes, with a timer around each call of the core."""

import itertools
import time
from collections import Counter
from unittest import mock

from benchmarks.gguf_files import our_model
from benchmarks.setting import encoded_prompts, parser
from outrider import Engine, Metrics, Sampling, _core
from outrider.runners.cpu.programs import Programs
from outrider.tables import markdown

PARTS = ["The target's pass", "The draft's passes", "The draft reading the prompt"]


def profile(engine: Engine, prompts: list[list[int]], sampling: Sampling, drafters: str) -> list:
    seconds, in_core, total = Counter(), [], Metrics()
    run_program, run_pass = _core.Program.run, Programs.run

    def timed_program(*arguments):
        start, results = time.perf_counter(), run_program(*arguments)
        in_core.append(time.perf_counter() - start)
        return results

    def counted_pass(programs, work, *others):
        results = run_pass(programs, work, *others)
        if programs.model is not engine._parts.runner.architecture:
            seconds[PARTS[1] if len(results[-1]) else PARTS[2]] += in_core[-1]
        elif len(work[0][0].tokens) >= len(prompt):
            seconds[PARTS[0]] += in_core[-1]
        return results

    with (
        mock.patch.object(_core.Program, "run", timed_program),
        mock.patch.object(Programs, "run", counted_pass),
    ):
        for prompt in prompts:
            engine.forget(prefixes=False)
            total += engine.generate(prompt, sampling, drafters=drafters).metrics
    times = [*(seconds[part] for part in PARTS), total.decode_seconds - seconds.total()]
    counts = [total.tokens_per_step, 1 + total.drafted / total.steps]
    return [f"{cell:.2f}" for cell in [*counts, *(1000 * each / total.steps for each in times)]]


def main() -> None:
    flags = parser(__doc__, prompts=True)
    flags.add_argument("--weights", default="Q4_K_M")
    args = flags.parse_args()
    table = [["Milliseconds a step", "Tokens", "Rows", *PARTS, "Outside the core"]]
    with Engine(our_model(args.model, args.weights), threads=args.threads) as engine:
        prompts = [tokens for _, tokens in encoded_prompts(engine, args)]
        options = {"greedy": {"temperature": 0}, "sampled": {"temperature": 0.7, "top_p": 0.9}}
        for name, drafters in itertools.product(options, ["none", "auto"]):
            sampling = Sampling(max_tokens=args.max_tokens, seed=0, **options[name])
            table.append([f"`{drafters}`, {name}", *profile(engine, prompts, sampling, drafters)])
    print(markdown(table))


if __name__ == "__main__":
    main()
