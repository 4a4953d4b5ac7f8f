"""Outrider against other engines: greedy, interleaved prompt by prompt."""

import colorsys
import contextlib
import inspect
import json
import sys
from pathlib import Path

from benchmarks.gguf_files import PEER_FORMAT, gguf_file, our_model
from benchmarks.ollama_peer import ollama_mode
from benchmarks.other_commit import OtherCommit
from benchmarks.peer_server import PeerServer
from benchmarks.peers import llama_cpp_modes, transformers_modes
from benchmarks.setting import DRAFT, encoded_prompts, parser
from outrider import Engine, Sampling, Speculator
from outrider.adapters.llama_cpp import LlamaDraft
from outrider.bench.comparison import Comparison, engine_mode, interleave
from outrider.bench.plot import save_plot
from outrider.tables import markdown

AUTO, NONE = "Outrider auto", "Outrider none"
PEERS = ["llama-cpp-python", "transformers"]
# On which the server's settings are searched: one answer that copies much, and one that cannot.
SEARCH_PROMPTS = [
    f"Repeat this code, with `r` renamed to `red`:\n\n{inspect.getsource(colorsys.rgb_to_yiq)}",
    "Explain why the sky is blue.",
]
SEARCH_TOKENS = 40


def race(args, weights: str, running: contextlib.ExitStack) -> Comparison:
    if "transformers" in args.peers:
        from transformers import AutoModelForCausalLM

        loaded = AutoModelForCausalLM.from_pretrained(args.model, dtype=args.dtype)
    model = loaded if weights == "torch" else our_model(args.model, weights)
    engine = running.enter_context(Engine(model, threads=args.threads))
    sampling, prompts = (
        Sampling(temperature=0, max_tokens=args.max_tokens),
        encoded_prompts(engine, args),
    )
    modes = {
        AUTO: engine_mode(engine, "auto", sampling),
        NONE: engine_mode(engine, "none", sampling, cold=False),
    }
    if args.commit:
        given = {"target": model.name, "weights": model.weights, "threads": args.threads}
        other = running.enter_context(OtherCommit(args.commit, **given))
        modes[f"{args.commit} auto"] = other.mode("auto", args.max_tokens)
    if args.peer_server:
        modes |= running.enter_context(server_modes(args, weights, engine, prompts))
    # Ollama reads the same file, and also the type that it downloads by default.
    for kind in dict.fromkeys([PEER_FORMAT[weights], "Q4_K_M"]) if args.ollama else ():
        context = max(len(tokens) for _, tokens in prompts) + args.max_tokens + 256
        given = (
            args.ollama,
            gguf_file(args.model, kind),
            engine.tokenizer,
            args.threads,
        )
        peer = ollama_mode(*given, context, args.max_tokens)
        modes[f"Ollama-{kind} plain"] = running.enter_context(peer)
    if "llama-cpp-python" in args.peers:
        adapter = LlamaDraft(Speculator(args.model, threads=args.threads)) if args.adapter else None
        modes |= llama_cpp_modes(args.model, DRAFT, weights, args.threads, args.max_tokens, adapter)
    if "transformers" in args.peers:
        own = transformers_modes(loaded, DRAFT, args.threads, args.max_tokens)
        modes |= {name: mode for name, mode in own.items() if not args.plain or "plain" in name}

    warm_up = engine.encode([{"role": "user", "content": "Say hello."}])
    for mode in modes.values():
        mode(warm_up)
    runs = []
    for run in interleave(modes, prompts):
        runs.append(run)
        speed = (len(run.answer.tokens) - 1) / (run.answer.decode_seconds or 1)
        print(weights, run.prompt + 1, run.task, run.mode, f"{speed:.1f}", file=sys.stderr)
    return Comparison(runs)


def server_modes(args, weights: str, engine: Engine, prompts: list[tuple[str, list[int]]]):
    """The best settings are kept beside the report, so that a second race need not search again."""
    files = gguf_file(args.model, weights), gguf_file(DRAFT, "q8")
    context = max(len(tokens) for _, tokens in prompts) + args.max_tokens + 256
    peer = PeerServer(args.peer_server, *files, args.threads, context)
    stored = Path(f"{args.output}-flags.json")
    known = json.loads(stored.read_text()) if stored.exists() else {}
    if (key := f"{args.peer_server} {files[0].name} {args.threads}") not in known:
        sample = [
            engine.encode(
                [{"role": "user", "content": text}], chat_template_kwargs={"enable_thinking": False}
            )
            for text in SEARCH_PROMPTS
        ]
        known[key] = peer.best_flags(sample, SEARCH_TOKENS)
        stored.write_text(json.dumps(known, indent=1))
    flags = {
        name: each for name, each in known[key].items() if name in (args.server_modes or [name])
    }
    for name, each in flags.items():
        print(f"server {name}: {' '.join(Path(flag).name for flag in each) or 'no flags'}")
    return peer.modes(flags, args.max_tokens, engine.tokenizer.encode)


def plain_of(mode: str) -> str:
    engine = mode.split()[0]
    return (
        f"{engine} plain"
        if engine in (*PEERS, "server") or engine.startswith("Ollama")
        else NONE
        if engine == "Outrider"
        else mode
    )


def ratios(comparison: Comparison) -> dict[str, float]:
    speed, first = comparison.speed, comparison.seconds_to_first_token
    found = {
        "auto against none": speed(AUTO) / speed(NONE),
        "auto against none, worst task": min(
            speed(AUTO, t) / speed(NONE, t) for t in comparison.tasks
        ),
    }
    for peer in dict.fromkeys(mode.split()[0] for mode in comparison.modes[2:]):
        own = [mode for mode in comparison.modes if mode.startswith(peer) and "adapter" not in mode]
        found[f"decoding, against {peer}'s fastest mode"] = speed(AUTO) / max(map(speed, own))
        whole = max(comparison.whole_speed(mode, own[0]) for mode in own)
        found[f"whole requests, against {peer}'s fastest mode"] = (
            comparison.whole_speed(AUTO) / whole
        )
        if own[0].endswith("plain"):
            found[f"none against {own[0]}"] = speed(NONE) / speed(own[0])
        found[f"time to first token against {peer}'s"] = first(AUTO) / first(own[0])
    return found


def main() -> None:
    flags = parser(__doc__, prompts=True)
    flags.add_argument(
        "--weights",
        nargs="+",
        default=["q8", "q4"],
        help="also Q8_0, Q4_K_M, or torch for that backend",
    )
    flags.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS)
    flags.add_argument("--peer-server", type=Path, help="also this built llama.cpp-style server")
    flags.add_argument("--server-modes", nargs="+", help="of plain, n-gram, draft and both")
    flags.add_argument("--ollama", type=Path, help="also this Ollama program")
    flags.add_argument("--commit", help="also this commit of Outrider, on the native backend")
    flags.add_argument("--adapter", action="store_true", help="also llama-cpp-python with ours")
    flags.add_argument("--plain", action="store_true", help="of transformers, only its plain mode")
    flags.add_argument("--dtype", default="float32", help="of transformers' weights")
    flags.add_argument("--output", default="build/race", help="write OUTPUT.json and OUTPUT.svg")
    args = flags.parse_args()

    panels = {}
    Path(args.output).parent.mkdir(parents=True, exist_ok=True)
    for weights in args.weights:
        title = f"{Path(args.model).name} at {weights}, {args.threads} threads"
        with contextlib.ExitStack() as running:
            comparison = panels[title] = race(args, weights, running)
        print(f"\n{title}\n\n{markdown(comparison.table(plain_of))}\n")
        for name, ratio in ratios(comparison).items():
            print(f"{name}: {ratio:.2f}x", flush=True)
        save_plot(Path(f"{args.output}.svg"), panels, lambda mode: mode in (AUTO, NONE))
        report = {title: comparison.as_dict() for title, comparison in panels.items()}
        Path(f"{args.output}.json").write_text(json.dumps(report))


if __name__ == "__main__":
    main()
