"""Drafters with known habits: right, wrong, random or broken."""

import random

from outrider import Drafter, Guess


class Oracle(Drafter):
    """Knows each prompt's answer, and is wrong at the positions for which `errs` is true."""

    def __init__(self, answers, errs=lambda position: False, confidence=0.9):
        self.answers = {tuple(prompt): [*prompt, *answer] for prompt, answer in answers}
        self.errs = errs
        self.confidence = confidence
        self.asks = 0

    def truth(self, text, path):
        whole = self.answers[tuple(text.tokens[: text.prompt_length])]
        position = len(text.tokens) + len(path)
        return position, whole[min(position, len(whole) - 1)]

    def guess(self, text, path):
        self.asks += 1
        position, token = self.truth(text, path)
        return [Guess(token ^ 1 if self.errs(position) else token, self.confidence)]


class SecondThoughts(Oracle):
    """Its favourite is always wrong, and its second choice always right."""

    def guess(self, text, path):
        _, token = self.truth(text, path)
        return [Guess(token ^ 1, 0.6), Guess(token, 0.35)]


class Dice(Drafter):
    def __init__(self, seed=0):
        self.random = random.Random(seed)

    def load(self, target):
        self.vocab_size = target.vocab_size

    def guess(self, text, path):
        count = self.random.randrange(4)
        return [
            (self.random.randrange(self.vocab_size), self.random.random()) for _ in range(count)
        ]


class Broken(Drafter):
    def guess(self, text, path):
        raise RuntimeError("out of ideas")

    def release(self, text):
        raise RuntimeError("cannot let go")
