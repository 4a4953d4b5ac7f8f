"""A question about an image, beside llama.cpp's own loop on the same two GGUF files.

Each round has a new image, so that no cache has it. Nothing guesses, as an answer that is held to
a fixed length repeats itself, which would flatter the drafters.
"""

import argparse
import ctypes
import statistics
import time

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from benchmarks.llama_runner import Bare
from outrider import Engine, Sampling
from outrider.models.gguf import llama_library
from outrider.tables import markdown

QUESTION, TOKENS = "Describe this picture in detail.", 64


def picture(number: int) -> Image.Image:
    image = Image.new("RGB", (640, 160), "white")
    ImageDraw.Draw(image).text((30, 30), f"HARBOUR {number}", "black", ImageFont.load_default(80))
    return image


def ours(engine):
    def run(image):
        chat, start = (
            [{"role": "user", "content": QUESTION, "images": [image]}],
            time.perf_counter(),
        )
        sampling = Sampling(temperature=0, max_tokens=TOKENS, min_tokens=TOKENS)
        stream = engine.stream(chat, sampling, read_ahead=False)
        next(iter(stream))
        first = time.perf_counter()
        stream.result()
        return first - start, (TOKENS - 1) / (time.perf_counter() - first)

    return run


def theirs(path, projector, threads, engine):
    mtmd, bare = llama_library.mtmd(), Bare(path, threads)
    llama, params = bare.llama, mtmd.mtmd_context_params_default()
    params.n_threads = threads
    model = llama.llama_get_model(bare.context)
    context = mtmd.mtmd_init_from_file(projector.encode(), model, params)
    marked = mtmd.mtmd_default_marker().decode() + QUESTION
    prompt = engine.render([{"role": "user", "content": marked}]).encode()

    def run(image):
        llama.llama_memory_clear(llama.llama_get_memory(bare.context), True)
        start, chunks, read = time.perf_counter(), mtmd.mtmd_input_chunks_init(), ctypes.c_int32()
        pixels = np.array(image).ctypes.data_as(ctypes.POINTER(ctypes.c_uint8))
        bitmaps = (mtmd.mtmd_bitmap_p_ctypes * 1)(mtmd.mtmd_bitmap_init(*image.size, pixels))
        text = ctypes.byref(mtmd.mtmd_input_text(prompt, len(prompt), False, True))
        assert not mtmd.mtmd_tokenize(context, chunks, text, bitmaps, 1)
        arguments = context, bare.context, chunks, 0, 0, 512, True, ctypes.byref(read)
        assert not mtmd.mtmd_helper_eval_chunks(*arguments)
        logits = np.ctypeslib.as_array(llama.llama_get_logits_ith(bare.context, -1), (bare.vocab,))
        bare.held = [0] * read.value
        tokens, first = [*bare.held, int(logits.argmax())], time.perf_counter()
        for _ in range(TOKENS - 1):
            tokens = [*tokens, int(bare.logits(tokens).argmax())]
        return first - start, (TOKENS - 1) / (time.perf_counter() - first)

    return run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("file", help="SmolVLM, as llama.cpp's converter writes it")
    parser.add_argument("mmproj", help="Its encoder, in the same folder")
    parser.add_argument("--checkpoint", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()
    engine = Engine(args.file, drafters="none", threads=args.threads)
    modes = {
        "llama.cpp": theirs(args.file, args.mmproj, args.threads, engine),
        "Outrider, the same files": ours(engine),
        "Outrider, the checkpoint": ours(
            Engine(args.checkpoint, drafters="none", threads=args.threads)
        ),
    }
    warm_up, *rounds = (
        {n: run(picture(r)) for n, run in modes.items()} for r in range(args.rounds + 1)
    )
    medians = {
        n: map(statistics.median, zip(*(r[n] for r in rounds), strict=True)) for n in warm_up
    }
    rows = [[name, *(f"{value:.1f}" for value in values)] for name, values in medians.items()]
    print(markdown([["", "Seconds to the first token", "Tokens a second"], *rows]))


if __name__ == "__main__":
    main()
