"""Long prompts: prefill beside llama.cpp's, and a plain pass at 1,000 tokens beside one at 100."""

import statistics
import time

import llama_cpp

from benchmarks.gguf_files import gguf_file, our_model
from benchmarks.setting import load_backend, parser, prefilled
from outrider.speculation.runner import Feed

LONG, SHORT = 1000, 100


def timed(work, *arguments):
    start = time.perf_counter()
    return work(*arguments), time.perf_counter() - start


def measure(args, weights: str) -> None:
    backend, threads = load_backend(our_model(args.model, weights), args.threads), args.threads
    settings = {"n_threads": threads, "n_threads_batch": threads, "flash_attn": True}
    peer = llama_cpp.Llama(
        str(gguf_file(args.model, weights)), n_ctx=2048, verbose=False, **settings
    )
    short = prefilled(backend, SHORT)
    peer.eval(range(32))
    peer.reset()
    long, ours = timed(prefilled, backend, LONG)
    _, theirs = timed(peer.eval, range(LONG))

    def plain_pass(state) -> None:
        backend.forward([Feed.chain(state, [1], outputs=1)])
        state.commit([])

    ratios = [timed(plain_pass, long)[1] / timed(plain_pass, short)[1] for _ in range(30)]
    speeds = f"{LONG / ours:.1f} | {LONG / theirs:.1f} | {theirs / ours:.2f}x"
    print(f"| {weights} | {speeds} | {statistics.median(ratios):.2f}x |", flush=True)


if __name__ == "__main__":
    flags = parser(__doc__)
    flags.add_argument("--weights", nargs="+", default=["q8", "q4"])
    print("| | Prefill | llama.cpp's | Ratio | A pass, long against short |\n" + "|---" * 5 + "|")
    for each in (arguments := flags.parse_args()).weights:
        measure(arguments, each)
