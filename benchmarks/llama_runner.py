"""Our llama.cpp runner against bare loops on the same library: greedy, and interleaved.

The loops guess chains of a fixed length, by the binding's own prompt lookup or by a draft model.
"""

import ctypes
import functools
import subprocess
import sys
import time
from os.path import getsize

import numpy as np
from llama_cpp.llama_speculative import LlamaPromptLookupDecoding

from benchmarks.gguf_files import gguf_file
from benchmarks.setting import DRAFT, encoded_prompts, parser
from outrider import Engine, Sampling
from outrider.bench.comparison import Answer, Comparison, engine_mode, interleave
from outrider.convert.random_model import LLAMA_8B, random_model
from outrider.models.gguf.llama_library import gpus, library, load_model
from outrider.models.model import cache_folder
from outrider.tables import markdown
from outrider.tokens import shared_length

LOOKUP_LENGTHS, DRAFT_LENGTHS = (1, 3, 7), (1, 3, 7)
LEAST_CHANCE = 0.6  # of a draft's token, for it to be guessed


class Bare:
    def __init__(self, path, threads):
        self.llama, self.held = library(), []
        model = load_model([path], gpus())
        params = self.llama.llama_context_default_params()
        params.n_ctx, params.n_threads, params.n_threads_batch = 2048, threads, threads
        self.context = self.llama.llama_init_from_model(model, params)
        self.batch = self.llama.llama_batch_ext_init(self.context)
        self.vocab = self.llama.llama_vocab_n_tokens(self.llama.llama_model_get_vocab(model))

    def logits(self, tokens, outputs=1):
        """Read what it lacks of these tokens, and return the logits after the last ones."""
        llama, start = self.llama, shared_length(self.held, tokens[:-outputs])
        llama.llama_memory_seq_rm(llama.llama_get_memory(self.context), 0, start, -1)
        llama.llama_batch_ext_clear(self.batch)
        for position in range(start, len(tokens)):
            row = llama.llama_batch_ext_add_token(self.batch, 0, tokens[position])
            llama.llama_batch_ext_set_pos(self.batch, row, ctypes.byref(ctypes.c_int32(position)))
            llama.llama_batch_ext_set_output_logits(
                self.batch, row, position >= len(tokens) - outputs
            )
        assert not llama.llama_process(self.context, llama.LLAMA_PROCESS_TYPE_DECODE, self.batch)
        self.held = tokens
        return np.ctypeslib.as_array(llama.llama_get_logits(self.context), (outputs, self.vocab))

    def guesses(self, length, tokens):
        found = []
        while len(found) < length:
            (logits,) = self.logits(tokens + found)
            if 1 / np.exp(logits - logits.max()).sum() < LEAST_CHANCE:
                break
            found.append(int(logits.argmax()))
        return found


def bare_mode(target, guess, ends, max_tokens):
    """Neither model's reading of the prompt is timed, which favours these loops."""

    def answer(prompt):
        tokens = [*prompt, int(target.logits(prompt).argmax())]
        guess(tokens)
        start, stop = time.perf_counter(), len(prompt) + max_tokens
        while len(tokens) < stop and tokens[-1] not in ends:
            guesses = guess(tokens)[: stop - len(tokens) - 1]
            picks = target.logits(tokens + guesses, len(guesses) + 1).argmax(axis=1).tolist()
            for token in picks[: shared_length(picks, guesses) + 1]:
                tokens = tokens if tokens[-1] in ends else [*tokens, token]
        return Answer(tokens[len(prompt) :], None, time.perf_counter() - start)

    return answer


def looked_up(length, tokens):
    return LlamaPromptLookupDecoding(3, length)(np.array(tokens, np.intc)).tolist()


class Stopwatch:
    """Adds up the time inside llama.cpp's passes, and inside those of our own kernels."""

    def __init__(self):
        from outrider.runners.cpu.programs import Programs

        self.inside = 0.0
        for name in ("llama_process", "llama_synchronize"):
            setattr(library(), name, self._timed(getattr(library(), name)))
        Programs.run = self._timed(Programs.run)

    def _timed(self, call):
        def timed(*arguments, **options):
            start = time.perf_counter()
            result = call(*arguments, **options)
            self.inside += time.perf_counter() - start
            return result

        return timed

    def step_outside(self, engine, drafters, prompt, sampling):
        stream = engine.stream(prompt, sampling, drafters=drafters)
        next(stream)
        next(stream)  # in which drafters read the prompt
        start, inside, steps = time.perf_counter(), self.inside, sum(1 for _ in stream)
        return (time.perf_counter() - start - (self.inside - inside)) / max(1, steps)


_PEAK = """
import sys, outrider, psutil, resource
answer = outrider.Engine(sys.argv[1], backend="llama.cpp", drafters="lookup").generate(
    "Say hello.", outrider.Sampling(max_tokens=8)
)
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if psutil.MACOS else 1024))
"""


def show_memory():
    """The whole process's peak, with a random file in the shape of Llama-3.1-8B."""
    folder = cache_folder(None) / "benchmarks" / "IQ3_XXS"
    path = random_model(folder, LLAMA_8B, lambda *_: "IQ3_XXS").name
    peak, size = int(subprocess.check_output([sys.executable, "-c", _PEAK, path])), getsize(path)
    print(f"A file of {size / 1e9:.2f} GB takes {peak / 1e9:.2f} GB: {peak / size:.3f} times.")


def main():
    flags = parser(__doc__, prompts=True)
    flags.add_argument("--weights", default="Q4_K_M")
    flags.add_argument("--drafters", default="auto")
    flags.add_argument("--memory", action="store_true", help="measure an IQ3 file's instead")
    args = flags.parse_args()
    if args.memory:
        return show_memory()
    path, sampling = (
        gguf_file(args.model, args.weights),
        Sampling(temperature=0, max_tokens=args.max_tokens),
    )
    engine = Engine(path, backend="llama.cpp", threads=args.threads, drafters=args.drafters)
    target, draft = Bare(path, args.threads), Bare(gguf_file(DRAFT, "q8"), args.threads)
    guessers = {"bare plain": lambda _: []}
    guessers |= {f"bare lookup {n}": functools.partial(looked_up, n) for n in LOOKUP_LENGTHS}
    guessers |= {f"bare draft {n}": functools.partial(draft.guesses, n) for n in DRAFT_LENGTHS}
    modes = {
        "auto": engine_mode(engine, args.drafters, sampling),
        "none": engine_mode(engine, "none", sampling, cold=False),
    }
    for name, guess in guessers.items():
        modes[name] = bare_mode(target, guess, engine.end_tokens, args.max_tokens)
    for mode in modes.values():
        mode(engine.encode([{"role": "user", "content": "Say hello."}]))
    prompts = encoded_prompts(engine, args)
    comparison = Comparison(list(interleave(modes, prompts)))
    speed, tasks = comparison.speed, comparison.tasks
    rows = [[m, f"{speed(m):.1f}", *(f"{speed(m, t):.1f}" for t in tasks)] for m in modes]
    print(markdown([["tokens/s", "all", *tasks], *rows]))
    best = max(guessers, key=speed)
    print(f"none against bare plain: {speed('none') / speed('bare plain'):.2f}")
    print(f"auto against {best}: {speed('auto') / speed(best):.2f}")
    watch = Stopwatch()
    for drafters in ("none", args.drafters):
        seconds = [watch.step_outside(engine, drafters, p, sampling) for _, p in prompts[:3]]
        print(f"{drafters}: {1000 * np.mean(seconds):.2f} ms of a step outside the passes")


if __name__ == "__main__":
    main()
