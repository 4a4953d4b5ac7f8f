"""Draft models with other tokenizers: what translating loses, and what it costs."""

import statistics
import tempfile
import time
from pathlib import Path

import torch
import transformers

from benchmarks.setting import DRAFT, encoded_prompts, parser, real_text
from outrider import Engine, Sampling
from outrider.drafters import DraftModel, Text
from outrider.drafters.model.retokenising import RetokenisedText
from tests import tiny

GPT2 = "openai-community/gpt2"
GUESSES = 4


def accepted_per_step(args, drafter: str) -> float:
    engine = Engine(args.model, drafters=drafter, draft_tokens=GUESSES, threads=args.threads)
    prompts = [tokens for _, tokens in encoded_prompts(engine, args)]
    engine.generate_many(prompts, Sampling(temperature=0, max_tokens=args.max_tokens))
    return engine.metrics.tokens_per_step - 1


def shuffled(args) -> None:
    original = accepted_per_step(args, f"model:{DRAFT}")
    with tempfile.TemporaryDirectory() as folder:
        tiny.shuffled(DRAFT, Path(folder))
        for via in ("shared", "text"):
            moved = accepted_per_step(args, f"model:{folder}(via={via},cache_dir={folder})")
            print(f"Shuffled, via {via}: {moved:.2f} of {original:.2f}: {moved / original:.2f}x")


def assisted(args) -> None:
    """Accepted tokens per step beside transformers' universal assisted generation."""
    torch.set_num_threads(args.threads)
    load = transformers.AutoModelForCausalLM.from_pretrained
    target, draft = (load(name, dtype="float32") for name in (args.model, GPT2))
    tokenizers = [transformers.AutoTokenizer.from_pretrained(name) for name in (args.model, GPT2)]
    draft.generation_config.update(
        num_assistant_tokens=GUESSES,
        num_assistant_tokens_schedule="constant",
        assistant_confidence_threshold=0,
    )
    passes, written = [], 0
    target.register_forward_hook(lambda *_: passes.append(1))
    for _, prompt in encoded_prompts(Engine(args.model, drafters="none"), args):
        ids = torch.tensor([prompt])
        output = target.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            do_sample=False,
            max_new_tokens=args.max_tokens,
            assistant_model=draft,
            tokenizer=tokenizers[0],
            assistant_tokenizer=tokenizers[1],
        )
        written += output.shape[1] - len(prompt)
    print(f"transformers: {written / len(passes) - 1:.2f} accepted per step")
    for via in ("shared", "text"):
        print(f"Outrider via {via}: {accepted_per_step(args, f'model:{GPT2}(via={via})'):.2f}")


def translation(args) -> None:
    """The time to bring the draft's transcript up to date and spell out a path, by context."""
    drafter = DraftModel(GPT2)
    tokens, times = Engine(args.model, drafters=drafter).encode(real_text()), {400: [], 4000: []}
    for _ in range(9):
        for context in times:  # both go on with the same text
            transcript = RetokenisedText(
                Text(tokens[4000 - context : 4000], context), drafter._map, drafter._tokenizer
            )
            start = time.perf_counter()
            for at in range(4000, 4200, 2):
                transcript.extend(tokens[at : at + 2])
                for depth in range(GUESSES):
                    transcript.tail(tuple(tokens[at + 2 : at + 2 + depth]))
            times[context].append((time.perf_counter() - start) * 10)
    short, long = (statistics.median(each) for each in times.values())
    print(f"Per step: {short:.3f} ms at 400 tokens, {long:.3f} at 4,000: {long / short:.2f}x")


def main() -> None:
    parts = {part.__name__: part for part in (shuffled, assisted, translation)}
    flags = parser(__doc__, prompts=True)
    flags.set_defaults(model="HuggingFaceTB/SmolLM2-360M-Instruct", max_tokens=48)
    flags.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    args = flags.parse_args()
    for name in args.parts:
        parts[name](args)


if __name__ == "__main__":
    main()
