"""Outrider's guessing inside llama-cpp-python. Run it with the path of a GGUF file."""

import sys

from llama_cpp import Llama

from outrider import Speculator
from outrider.adapters.llama_cpp import LlamaDraft

speculator = Speculator(sys.argv[1])  # reads the file's tokenizer, and finds a draft model for it
llama = Llama(sys.argv[1], draft_model=LlamaDraft(speculator), logits_all=True, verbose=False)
answer = llama("One red fish, two red fish, three red fish,", max_tokens=24, temperature=0)
print(answer["choices"][0]["text"])
print(speculator.stats.accepted, "guesses accepted")
