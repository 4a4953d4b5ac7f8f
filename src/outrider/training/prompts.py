"""Prompts that the target makes up.

A chat model that is shown its template up to where the user speaks goes on to write a likely
question (Xu et al., arXiv 2406.08464). An opening word or two widens the range.
"""

import random

from outrider.engine.engine import Engine
from outrider.errors import OutriderError
from outrider.sampling.options import Sampling

_MARK = "\x00mark\x00"
_LONGEST = 96  # tokens
_OPENINGS = (
    *("What", "Why", "How", "Who", "When", "Where", "Which", "Can you", "I", "I'm", "My", "A"),
    *("Write", "Write a function", "Explain", "Describe", "List", "Compare", "Give", "Tell me"),
    *("Summarize", "Rewrite", "Translate", "Fix", "Create", "Implement", "Solve", "If"),
)
# Much of what users ask is about a text that they give. Here that text is the first answer.
_FOLLOW_UPS = (
    "Summarize that.",
    "Say that again, more briefly.",
    "Rewrite that in a more formal tone.",
    "Rewrite that for a beginner.",
    "Check that for mistakes, and write it out again.",
    "List the main points of that.",
    "Quote the most important part of that, and explain it.",
    "Explain that step by step.",
    "Give an example of that.",
    "Write a question about that text, and answer it.",
)
_FOLLOW_UPS_FOR_CODE = (
    "Add comments to that code.",
    "Write that code again, with better names.",
    "Make that code handle errors.",
    "Write tests for that code.",
    "Explain that code line by line.",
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


def follow_up(engine: Engine, answer: str, seed: int) -> list[int]:
    """Return the tokens that end an answer and ask something about it. Half of all have none."""
    choices = random.Random(f"follow-up {seed}")
    if not engine.chat_template or choices.random() < 0.5:
        return []
    question = choices.choice(_FOLLOW_UPS_FOR_CODE if "```" in answer else _FOLLOW_UPS)
    turns = [("user", "Hello"), ("assistant", _MARK), ("user", question)]
    try:
        after = engine.render([{"role": r, "content": c} for r, c in turns]).partition(_MARK)[2]
    except OutriderError:  # the template takes only one question
        return []
    return engine.encode(_MARK + after)[len(engine.encode(_MARK)) :]
