"""Mean KL divergence from float32 `transformers` on real text: ours beside llama.cpp's."""

import llama_cpp
import numpy as np
import torch
import transformers

from benchmarks.gguf_files import gguf_file, our_model
from benchmarks.setting import load_backend, parser, real_text
from outrider.speculation.runner import Feed

WINDOW = 256  # tokens; the text is cut into windows that each start afresh


def our_logits(model: str, weights: str, threads: int, windows: list[list[int]]):
    backend = load_backend(our_model(model, weights), threads)
    for window in windows:
        state = backend.open([])
        state.reserve(len(window))
        yield backend.forward([Feed.chain(state, window, outputs=len(window))])[0]
        state.close()


def peer_logits(model: str, weights: str, threads: int, windows: list[list[int]]):
    peer = llama_cpp.Llama(
        str(gguf_file(model, weights)),
        n_ctx=WINDOW,
        n_threads=threads,
        n_threads_batch=threads,
        flash_attn=True,
        logits_all=True,
        verbose=False,
    )
    for window in windows:
        peer.reset()
        peer.eval(window)
        yield peer.scores[: len(window)].copy()


def mean_divergence(reference: list[torch.Tensor], logits) -> float:
    divergences = [
        (p.exp() * (p - torch.from_numpy(q).double().log_softmax(-1))).sum(-1).mean().item()
        for p, q in zip(reference, logits, strict=True)
    ]
    return float(np.mean(divergences))


def compare(model: str, formats: list[str], threads: int, positions: int) -> dict:
    """Return (ours, llama.cpp's) for each format."""
    tokens = transformers.AutoTokenizer.from_pretrained(model)(real_text())["input_ids"]
    windows = [tokens[start : start + WINDOW] for start in range(0, positions, WINDOW)]
    exact = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    with torch.inference_mode():
        reference = [exact(torch.tensor([w])).logits[0].double().log_softmax(-1) for w in windows]
    del exact
    return {
        weights: tuple(
            mean_divergence(reference, logits(model, weights, threads, windows))
            for logits in (our_logits, peer_logits)
        )
        for weights in formats
    }


def main() -> None:
    flags = parser(__doc__)
    flags.add_argument("--weights", nargs="+", default=["q8", "q4"])
    flags.add_argument("--positions", type=int, default=2048)
    args = flags.parse_args()
    print("| Format | Outrider | llama.cpp | Ratio |\n|---|---|---|---|")
    results = compare(args.model, args.weights, args.threads, args.positions)
    for weights, (ours, peer) in results.items():
        print(f"| {weights} | {ours:.5f} | {peer:.5f} | {ours / peer:.2f} |")


if __name__ == "__main__":
    main()
