"""Qwen3.5 and Gemma 4 in their real shapes, on random weights at Q4_K_M."""

import argparse
import contextlib
import statistics
import time
from pathlib import Path

import numpy as np

from benchmarks.passes import measure, print_curves
from benchmarks.peer_server import PeerServer
from benchmarks.setting import load_backend
from outrider import Engine, Model, Sampling
from outrider.bench.comparison import engine_mode
from outrider.convert.random_model import LLAMA_8B, random_model
from outrider.selftest.passes import ARITHMETIC, READ, prefilled
from outrider.speculation.runner import Feed

_GEMMA = {"model_type": "gemma4_text", "final_logit_softcapping": 30.0}
SHAPES = {
    "qwen3.5-9b": {"model_type": "qwen3_5_text", "vocab_size": 248_320, "hidden_size": 4096}
    | {"num_hidden_layers": 32, "mtp_num_hidden_layers": 1},
    "gemma4-e4b": _GEMMA
    | {"hidden_size": 2560, "num_hidden_layers": 42, "intermediate_size": 10_240}
    | {"num_key_value_heads": 2, "num_kv_shared_layers": 18},
    "gemma4-26b-cut": _GEMMA  # 12 of its 30 layers
    | {"hidden_size": 2816, "num_hidden_layers": 12, "intermediate_size": 2112}
    | {"num_attention_heads": 16, "num_key_value_heads": 8, "num_global_key_value_heads": 2}
    | {"sliding_window": 1024, "attention_k_eq_v": True, "hidden_size_per_layer_input": 0}
    | {"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8}
    | {"moe_intermediate_size": 704},
}
# A pass of it multiplies by as many weights as one of qwen3.5-9b: 7.9 billion.
LLAMA = LLAMA_8B | {"num_hidden_layers": 34}
TREE = [-1, 0, 1, 2, 0, 4, 1, 0]  # each node's parent
PROMPT, ANSWER, LONG_PROMPT, LONG_CONTEXT = 96, 12, 2000, 16_000


def passes(model: Model, args) -> None:
    sizes = [READ, ARITHMETIC, 1, 8]
    print_curves({"Q4_K_M": measure(model, args.threads, 32, sizes, 2 * args.rounds + 1)})


def tree(model: Model, args) -> None:
    if not model.source.parent.name.startswith("qwen"):
        return
    models = model, random_model(args.folder / "llama", LLAMA)
    backends, times = [load_backend(each, args.threads) for each in models], ([], [])
    states = [prefilled(backend, 32) for backend in backends]
    for _ in range(5 * args.rounds):
        for backend, state, seconds in zip(backends, states, times, strict=True):
            time.sleep(0.005)  # until the other pool's threads have stopped spinning
            start = time.perf_counter()
            backend.forward([Feed(state, range(len(TREE)), TREE, len(TREE))])
            state.commit([0, 1, 2])
            seconds.append(time.perf_counter() - start)
    print(f"A tree and its commit, against a Llama's: {statistics.median(np.divide(*times)):.2f}x")


def peers(model: Model, args) -> None:
    with contextlib.ExitStack() as running:
        engine = running.enter_context(Engine(model, threads=args.threads, drafters="none"))
        modes = {
            "Outrider": engine_mode(engine, "none", Sampling(temperature=0, max_tokens=ANSWER))
        }
        if args.peer_server:
            letter = [[40, 100]]  # or it picks random bytes, and fails as they are not UTF-8
            server = PeerServer(
                args.peer_server, model.source, model.source, args.threads, 512, logit_bias=letter
            )
            flags = {each or "plain": each.split() for each in args.server_flags or [""]}
            modes |= running.enter_context(server.modes(flags, ANSWER, lambda text: []))
        random, answers = np.random.default_rng(0), {name: [] for name in modes}
        for length in [2, *[PROMPT] * args.rounds]:
            prompt = random.integers(0, 256, length).tolist()
            for name, mode in modes.items():
                answers[name].append(mode(prompt))
    for name, (_, *timed) in answers.items():
        prefill = PROMPT / statistics.median(each.seconds_to_first_token for each in timed)
        decoding = statistics.median((len(each.tokens) - 1) / each.decode_seconds for each in timed)
        print(f"{name}: prefill {prefill:.1f}, decoding {decoding:.2f} tokens a second")


def second_turn(model: Model, args) -> None:
    """The client sends back another answer than the one that it got."""
    chat, sampling = (
        [{"role": "user", "content": "ab" * (LONG_PROMPT // 2)}],
        Sampling(max_tokens=4),
    )
    with Engine(model, threads=args.threads, drafters="none") as engine:
        cold = engine.generate(chat, sampling).metrics.seconds_to_first_token
        chat += [{"role": "assistant", "content": "Yes."}, {"role": "user", "content": "Why?"}]
        warm = engine.generate(chat, sampling).metrics.seconds_to_first_token
    print(f"First token: {cold:.1f} s, and {warm:.2f} s in the second turn: {warm / cold:.3f}x")


def cache(model: Model, args) -> None:
    """Pages are taken and freed as in a prefill, but nothing is computed."""
    backend, peak = load_backend(model, args.threads), 0
    state, budget, chunk = backend.open([]), backend._runtime.budget, backend.lone_chunk
    while unread := LONG_CONTEXT - len(state.tokens):
        state.reserve(unread, chunk)
        peak = max(peak, budget.used)
        state.commit(range(len(state.place(Feed.chain(state, [0] * min(chunk, unread))))))
    tables = backend.architecture.caches.tables.items()
    needed = sum(
        4 * layers * heads * size * (window or LONG_CONTEXT)
        for (heads, size, window), layers in tables
    )
    held = f"{budget.used / 1e6:.0f} MB, {budget.used / needed:.2f}x the need"
    print(f"Cache: {held}; {peak / needed:.2f}x at most")


if __name__ == "__main__":
    measures = {each.__name__: each for each in (passes, tree, peers, second_turn, cache)}
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("folder", type=Path, help="where to keep the files: up to 15 GB a shape")
    flags.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    flags.add_argument("--measures", nargs="+", choices=measures, default=list(measures))
    flags.add_argument("--peer-server", type=Path, help="also this built llama.cpp-style server")
    flags.add_argument("--server-flags", action="append", help="one mode, as --server-flags=-rtr")
    flags.add_argument("--threads", type=int, default=2)
    flags.add_argument("--rounds", type=int, default=3)
    arguments = flags.parse_args()
    for shape in arguments.shapes:
        print(f"\n{shape}", flush=True)
        for name in arguments.measures:
            measures[name](random_model(arguments.folder / shape, SHAPES[shape]), arguments)
