"""Prompts that the target makes up.

A chat model that is shown its template up to where the user speaks goes on to write a likely
question (Xu et al., arXiv 2406.08464). An opening word or two widens the range.
"""

import random

from outrider.engine.engine import Engine
from outrider.sampling.options import Sampling

_MARK = "\x00question\x00"
_LONGEST = 96  # tokens
_OPENINGS = (
    *("What", "Why", "How", "Who", "When", "Where", "Which", "Can you", "I", "I'm", "My", "A"),
    *("Write", "Write a function", "Explain", "Describe", "List", "Compare", "Give", "Tell me"),
    *("Summarize", "Rewrite", "Translate", "Fix", "Create", "Implement", "Solve", "If"),
)


def made_up_prompt(engine: Engine, seed: int) -> list[int]:
    choices = random.Random(seed)
    opening = choices.choice(_OPENINGS)
    if not engine.chat_template:
        return engine.encode(opening)  # the answer is the whole text
    opening = choices.choice([opening, opening, ""])
    before = engine.render([{"role": "user", "content": _MARK}]).partition(_MARK)[0]
    most = min(_LONGEST, engine.max_context // 4)
    sampling = Sampling(
        temperature=1, top_k=0, top_p=0.97, seed=seed, max_tokens=most, min_tokens=4
    )
    question = opening + engine.generate(before + opening, sampling, drafters="none").text
    tokens = engine.encode([{"role": "user", "content": question.strip()}])
    return tokens[-engine.max_context // 2 :]
