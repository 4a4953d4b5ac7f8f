"""The torch backend on a GPU, in bfloat16, with Llama-3.1-8B's shape and made-up weights."""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import torch
import transformers

from benchmarks.large import SHAPE
from benchmarks.random_files import write_tokenizer
from outrider import Engine, Model, Sampling
from outrider.speculation.runner import Feed

STRETCH = 32  # tokens; in turn, one stretch of the answer is in the prompt and the next is not


def counting_model(shape: dict[str, int], device: str):
    """Its layers do all their work, but add so little that token n is always followed by n + 1."""
    config = transformers.LlamaConfig(**shape, max_position_embeddings=8192, eos_token_id=None)
    with torch.device(device), torch.no_grad():
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        embeddings = model.get_input_embeddings().weight.normal_(0, 30)
        model.lm_head.weight.copy_(embeddings.roll(1, 0) / 3000)
    return model


def timed(work) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    work()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def pass_seconds(runner, prompt: list[int], rounds: int) -> dict[int, float]:
    """The device's own time for a binary tree of each size: passes are queued without waiting."""
    state = runner.open([])
    runner.forward([Feed.chain(state, prompt)])
    state.commit(range(len(prompt)))

    def passes(rows: int) -> None:
        for _ in range(20):
            runner.forward([Feed(state, range(rows), [(n - 1) // 2 for n in range(rows)], rows)])
            state.commit([])

    times = {rows: [] for rows in (1, 8, 16, 32, 64)}
    for _ in range(rounds + 1):
        for rows, found in times.items():
            found.append(timed(lambda rows=rows: passes(rows)) / 20)
    state.close(share=False)
    return {rows: statistics.median(found[1:]) for rows, found in times.items()}


def main() -> None:
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("--tokens", type=int, default=256)
    flags.add_argument("--rounds", type=int, default=5)
    flags.add_argument("--no-peer", action="store_true", help="it takes minutes to compile")
    args = flags.parse_args()
    model, expected = counting_model(SHAPE, "cuda"), list(range(1001, 1001 + args.tokens))
    prompt = [t for n, t in enumerate(expected) if n // STRETCH % 2] + [1000]
    with tempfile.TemporaryDirectory() as folder:
        write_tokenizer(Path(folder))
        engine = Engine(Model(model, tokenizer=folder, cache_dir=folder), offline=True)
        runner = engine._parts.runner

        def ours(drafters: str, **options) -> float:
            engine.forget()
            sampling = Sampling(max_tokens=args.tokens, **{"temperature": 0} | options)
            result = engine.generate(prompt, sampling, drafters=drafters)
            assert result.tokens == expected
            return result.metrics.decode_seconds / (args.tokens - 1)

        def peer() -> float:
            def generate(count: int) -> None:
                ids = torch.tensor([prompt], device="cuda")
                options = {"cache_implementation": "static", "max_cache_len": 512}
                found = model.generate(ids, do_sample=False, max_new_tokens=count, **options)
                assert found[0, len(prompt) :].tolist() == expected[:count]

            whole, first = timed(lambda: generate(args.tokens)), timed(lambda: generate(1))
            return (whole - first) / (args.tokens - 1)

        fixed, runner.fixed_step = runner.fixed_step, None
        print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
        print(f"none, launched from Python: {1 / ours('none'):.1f} tokens/s")
        runner.fixed_step = fixed
        print(f"none, captured but not compiled: {1 / min(ours('none'), ours('none')):.1f}")
        print(f"Compiling took {timed(fixed.compile):.0f} s.", flush=True)

        modes = {"none": lambda: ours("none"), "auto": lambda: ours("auto")}
        modes["none, sampled"] = lambda: ours("none", temperature=0.7, top_p=0.9)
        modes |= {} if args.no_peer else {"transformers, compiled": peer}
        rounds = [{name: mode() for name, mode in modes.items()} for _ in range(args.rounds + 1)]
        seconds = {name: statistics.median(each[name] for each in rounds[1:]) for name in modes}
        for name, each in seconds.items():
            print(f"{name}: {1 / each:.1f} tokens/s, {seconds['none'] / each:.2f}x none")
        passes = pass_seconds(runner, prompt + expected[: args.tokens // 2], args.rounds)
        for rows, each in passes.items():
            print(f"{rows} rows: {1000 * each:.2f} ms, {each / passes[1]:.2f}x")
        print(f"Outside the device: {1 - passes[1] / seconds['none']:.1%} of a plain step")
        engine.close()


if __name__ == "__main__":
    main()
