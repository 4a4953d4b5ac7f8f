"""Qwen3.5 and Gemma 4 in their real shapes, on random weights at Q4_K_M."""

import argparse
import contextlib
import statistics
from pathlib import Path

import numpy as np

from benchmarks.passes import measure, print_curves
from benchmarks.peer_server import PeerServer
from outrider import Engine, Model, Sampling
from outrider.bench.comparison import engine_mode
from outrider.convert.random_model import random_model
from outrider.selftest.passes import ARITHMETIC, READ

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
PROMPT, ANSWER = 96, 12


def passes(model: Model, args) -> None:
    sizes = [READ, ARITHMETIC, 1, 8]
    print_curves({"Q4_K_M": measure(model, args.threads, 32, sizes, 2 * args.rounds + 1)})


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


if __name__ == "__main__":
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("folder", type=Path, help="where to keep the files: up to 15 GB a shape")
    flags.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    flags.add_argument("--peer-server", type=Path, help="also this built llama.cpp-style server")
    flags.add_argument("--server-flags", action="append", help="one mode, as --server-flags=-rtr")
    flags.add_argument("--threads", type=int, default=2)
    flags.add_argument("--rounds", type=int, default=3)
    arguments = flags.parse_args()
    for shape in arguments.shapes:
        print(f"\n{shape}", flush=True)
        made = random_model(arguments.folder / shape, SHAPES[shape])
        passes(made, arguments)
        peers(made, arguments)
