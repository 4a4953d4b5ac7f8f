"""Outrider's guessing inside `transformers`' own generate."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from outrider import Speculator
from outrider.adapters.transformers import speculate

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"

model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
tokenizer = AutoTokenizer.from_pretrained(NAME)
inputs = tokenizer("One red fish, two red fish, three red fish,", return_tensors="pt")
speculator = Speculator(NAME)
output = model.generate(
    **inputs, max_new_tokens=24, custom_generate=speculate, speculator=speculator
)
print(tokenizer.decode(output[0]))
print(speculator.stats.accepted, "guesses accepted")
