"""Where decoding's time goes, with a timer around each call of the core."""

import time
from collections import Counter

from benchmarks.gguf_files import our_model
from benchmarks.setting import encoded_prompts, parser
from outrider import Engine, Metrics, Sampling
from outrider.runners.cpu.runner import CpuRunner


def profile(args, weights: str) -> None:
    engine, run = Engine(our_model(args.model, weights), threads=args.threads), CpuRunner._run
    seconds, calls, rows, total = Counter(), Counter(), Counter(), Metrics()

    def timed(backend, work, *others):
        start, results = time.perf_counter(), run(backend, work, *others)
        count = sum(len(slots) for _, slots in work)
        part = "draft passes" if len(results[-1]) else "the draft reading the prompt"
        part = "target passes" if backend is engine._parts.runner else part
        if part != "target passes" or len(work[0][0].tokens) >= len(prompt):
            seconds[part] += time.perf_counter() - start
            calls[part], rows[part] = calls[part] + 1, rows[part] + count
        return results

    for _, prompt in encoded_prompts(engine, args):
        CpuRunner._run = timed
        engine.forget()
        total += engine.generate(
            prompt, Sampling(temperature=0, max_tokens=args.max_tokens)
        ).metrics
        CpuRunner._run = run
    print(f"{weights}: {total.tokens_per_step:.2f} tokens per step, {total.estimated_speedup:.2f}x")
    for part, spent in seconds.items():
        print(
            f"  {part}: {spent / total.decode_seconds:.1%}; "
            f"{calls[part] / total.steps:.2f} a step, "
            f"of {rows[part] / calls[part]:.1f} rows and {1000 * spent / calls[part]:.1f} ms"
        )
    print(f"  planning and sampling: {1 - seconds.total() / total.decode_seconds:.1%}", flush=True)


if __name__ == "__main__":
    flags = parser(__doc__, prompts=True)
    flags.add_argument("--weights", nargs="+", default=["q8", "q4"])
    for each in (arguments := flags.parse_args()).weights:
        profile(arguments, each)
