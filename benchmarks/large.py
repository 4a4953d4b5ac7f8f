"""Memory and the cost curve of a model with Llama-3.1-8B's shape and random q4 weights."""

import multiprocessing
import resource
import tempfile
from pathlib import Path

from benchmarks.passes import measure, print_curves
from benchmarks.setting import parser
from outrider import Model
from outrider.convert.random_model import LLAMA_8B, random_model


def large_model(folder: Path) -> Model:
    return random_model(
        folder, LLAMA_8B, lambda name, inputs, sensitive: "Q8_0" if sensitive else "Q4_0"
    )


if __name__ == "__main__":
    args = parser(__doc__).parse_args()
    with tempfile.TemporaryDirectory() as folder:
        # Another process writes the file, so that this one's peak memory is the engine's.
        writing = multiprocessing.Process(target=large_model, args=[Path(folder)])
        writing.start()
        writing.join()
        model = large_model(Path(folder))
        print_curves({"q4": measure(model, args.threads, 48, [0, 1, 2, 3, 4, 6, 8, 12, 16], 5)})
        peak, size = (
            1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss,
            model.source.stat().st_size,
        )
        print(f"Weights {size / 1e9:.2f} GB; peak memory {peak / 1e9:.2f} GB, {peak / size:.2f}x.")
