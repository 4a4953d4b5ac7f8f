"""The other engines, each with its modes, behind the interface of `outrider.bench.comparison`."""

import time

import numpy as np

from outrider.bench.comparison import Answer, Mode


def llama_cpp_modes(
    target: str, draft: str, weights: str, threads: int, max_tokens: int, adapter=None
):
    """llama-cpp-python with flash attention: plain, prompt lookup and a draft model."""
    import llama_cpp
    from llama_cpp.llama_speculative import LlamaPromptLookupDecoding

    from benchmarks.gguf_files import gguf_file

    settings = {"n_ctx": 2048, "n_threads": threads, "n_threads_batch": threads}
    settings |= {"flash_attn": True, "verbose": False}
    large = llama_cpp.Llama(str(gguf_file(target, weights)), logits_all=True, **settings)
    small = llama_cpp.Llama(str(gguf_file(draft, "q8")), **settings)

    def draft_model(history: np.ndarray) -> np.ndarray:
        """Up to 4 greedy guesses, ending before one that is less than 60% likely."""
        tokens, guesses = history.tolist(), []
        known = small.input_ids[: small.n_tokens].tolist()
        small.n_tokens = llama_cpp.Llama.longest_token_prefix(known, tokens[:-1])
        unread = tokens[small.n_tokens :]
        while len(guesses) < 4:
            small.eval(unread)
            row = llama_cpp.llama_get_logits_ith(small.ctx, -1)
            logits = np.ctypeslib.as_array(row, (small.n_vocab(),))
            if 1 / np.exp(logits - logits.max()).sum() < 0.6:
                break
            unread = [int(logits.argmax())]
            guesses += unread
        return np.array(guesses, np.intc)

    def mode(guesser) -> Mode:
        def answer(prompt: list[int]) -> Answer:
            # One copy of the model serves all modes. Only guessing needs every row's logits.
            large.draft_model, large._logits_all = guesser, guesser is not None
            small.reset()
            if adapter:
                adapter.speculator.forget()
            if guesser is None:
                large.reset()  # the other modes keep its prompt, which shortens the race by a third
            tokens, times = [], [time.perf_counter()]
            for token in large.generate(prompt, temp=0, repeat_penalty=1):
                tokens.append(token)
                times.append(time.perf_counter())
                if token == large.token_eos() or len(tokens) == max_tokens:
                    break
            return Answer(tokens, None if guesser else times[1] - times[0], times[-1] - times[1])

        return answer

    return {
        "llama-cpp-python plain": mode(None),
        "llama-cpp-python lookup": mode(LlamaPromptLookupDecoding(3, 3)),
        "llama-cpp-python draft": mode(draft_model),
    } | ({"llama-cpp-python adapter": mode(adapter)} if adapter else {})


class _Stopwatch:
    """A `transformers` streamer. It is handed the prompt first, and then each step's tokens."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, _) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def transformers_modes(large, draft: str, threads: int, max_tokens: int):
    """`transformers`: plain, prompt lookup and an assistant model."""
    import torch
    from transformers import AutoModelForCausalLM

    torch.set_num_threads(threads)
    small = AutoModelForCausalLM.from_pretrained(draft, dtype=large.dtype)

    def mode(**options) -> Mode:
        def answer(prompt: list[int]) -> Answer:
            ids, watch = torch.tensor([prompt]), _Stopwatch()
            output = large.generate(
                ids,
                attention_mask=torch.ones_like(ids),
                do_sample=False,
                max_new_tokens=max_tokens,
                streamer=watch,
                **options,
            )
            # Guesses that ride along with the prompt count as free, which favours the peer.
            start, first, last = watch.times[0], watch.times[1], watch.times[-1]
            return Answer(output[0, len(prompt) :].tolist(), first - start, last - first)

        return answer

    return {
        "transformers plain": mode(),
        "transformers lookup": mode(prompt_lookup_num_tokens=3, max_matching_ngram_size=3),
        "transformers assistant": mode(assistant_model=small),
    }
