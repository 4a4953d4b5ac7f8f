"""Outrider against llama-cpp-python and transformers: greedy, interleaved prompt by prompt."""

import json
import sys
from pathlib import Path

from benchmarks.gguf_files import our_model
from benchmarks.other_commit import OtherCommit
from benchmarks.peers import llama_cpp_modes, transformers_modes
from benchmarks.setting import DRAFT, encoded_prompts, parser
from outrider import Engine, Sampling, Speculator
from outrider.adapters.llama_cpp import LlamaDraft
from outrider.bench.comparison import Comparison, engine_mode, interleave, markdown
from outrider.bench.plot import save_plot

AUTO, NONE = "Outrider auto", "Outrider none"


def race(args, weights: str) -> Comparison:
    if "transformers" in args.peers:
        from transformers import AutoModelForCausalLM

        loaded = AutoModelForCausalLM.from_pretrained(args.model, dtype=args.dtype)
    model = loaded if weights == "torch" else our_model(args.model, weights)
    engine = Engine(model, threads=args.threads)
    sampling = Sampling(temperature=0, max_tokens=args.max_tokens)
    modes = {
        AUTO: engine_mode(engine, "auto", sampling),
        NONE: engine_mode(engine, "none", sampling, cold=False),
    }
    if args.commit:
        given = {"target": model.name, "weights": model.weights, "threads": args.threads}
        other = OtherCommit(args.commit, **given)
        modes[f"{args.commit} auto"] = other.mode("auto", args.max_tokens)
        modes[f"{args.commit} plain"] = other.mode("none", args.max_tokens, cold=False)
    if "llama-cpp-python" in args.peers:
        adapter = LlamaDraft(Speculator(args.model, threads=args.threads)) if args.adapter else None
        modes |= llama_cpp_modes(args.model, DRAFT, weights, args.threads, args.max_tokens, adapter)
    if "transformers" in args.peers:
        modes |= transformers_modes(loaded, DRAFT, args.threads, args.max_tokens)

    warm_up = engine.encode([{"role": "user", "content": "Say hello."}])
    for mode in modes.values():
        mode(warm_up)
    runs = []
    for run in interleave(modes, encoded_prompts(engine, args)):
        runs.append(run)
        speed = (len(run.answer.tokens) - 1) / (run.answer.decode_seconds or 1)
        print(weights, run.prompt + 1, run.task, run.mode, f"{speed:.1f}", file=sys.stderr)
    return Comparison(runs)


def plain_of(mode: str) -> str:
    return NONE if mode in (AUTO, NONE) else f"{mode.split()[0]} plain"


def ratios(comparison: Comparison, peers: list[str]) -> dict[str, float]:
    speed, first = comparison.speed, comparison.seconds_to_first_token
    found = {
        "auto against none": speed(AUTO) / speed(NONE),
        "auto against none, worst task": min(
            speed(AUTO, t) / speed(NONE, t) for t in comparison.tasks
        ),
    }
    for peer in peers:
        fastest = max(
            speed(mode)
            for mode in comparison.modes
            if mode.startswith(peer) and "adapter" not in mode
        )
        found[f"auto against {peer}'s fastest mode"] = speed(AUTO) / fastest
        found[f"none against {peer} plain"] = speed(NONE) / speed(f"{peer} plain")
        cold = f"{peer} auto" if f"{peer} auto" in comparison.modes else f"{peer} plain"
        found[f"time to first token against {peer}'s"] = first(AUTO) / first(cold)
    return found


def main() -> None:
    flags, peers = parser(__doc__, prompts=True), ["llama-cpp-python", "transformers"]
    flags.add_argument(
        "--weights", nargs="+", default=["q8", "q4"], help="also Q4_K_M, or torch for that backend"
    )
    flags.add_argument("--peers", nargs="*", choices=peers, default=peers)
    flags.add_argument("--commit", help="also this commit of Outrider, on the native backend")
    flags.add_argument("--adapter", action="store_true", help="also llama-cpp-python with ours")
    flags.add_argument("--dtype", default="float32", help="of transformers' weights")
    flags.add_argument("--output", default="build/race", help="write OUTPUT.json and OUTPUT.svg")
    args = flags.parse_args()

    panels = {}
    for weights in args.weights:
        title = f"{Path(args.model).name} at {weights}, {args.threads} threads"
        comparison = panels[title] = race(args, weights)
        print(f"\n{title}\n\n{markdown(comparison.table(plain_of))}\n")
        for name, ratio in ratios(comparison, [*args.peers, *filter(None, [args.commit])]).items():
            print(f"{name}: {ratio:.2f}x", flush=True)
        save_plot(Path(f"{args.output}.svg"), panels, lambda mode: mode in (AUTO, NONE))
        report = {title: comparison.as_dict() for title, comparison in panels.items()}
        Path(f"{args.output}.json").write_text(json.dumps(report))


if __name__ == "__main__":
    main()
