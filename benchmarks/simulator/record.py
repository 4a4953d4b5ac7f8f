"""Record what `auto`'s drafters guess at every position of a real model's answers."""

import json
from pathlib import Path

from benchmarks.setting import DRAFT, encoded_prompts, parser
from outrider import Drafter, Engine, Sampling
from outrider.drafters import parse_drafter
from outrider.speculation.drafter import ReviewsLogits, ability_of


class Listener(Drafter):
    """Notes other drafters' guesses and offers none, so that no position is stepped over."""

    def __init__(self, drafters: dict[str, Drafter]):
        self.drafters, self.heard = drafters, []

    def load(self, target):
        for each in self.drafters.values():
            each.load(target)

    def guess_many(self, asks):
        for name, each in self.drafters.items():
            for (text, _), guesses in zip(asks, each.guess_many(asks), strict=True):
                self.heard.append((name, text, len(text.tokens), list(guesses)))
        return [[] for _ in asks]

    def review(self, text, review):
        for each in self.drafters.values():
            if ability_of(each, ReviewsLogits):
                each.review(text, review)

    def release(self, text):
        for each in self.drafters.values():
            each.release(text)

    def outcomes(self, name: str) -> list[tuple[list[float], int]]:
        """Return each position's confidences and the place of the right guess, text after text."""
        by_text = {}
        for drafter, text, position, guesses in self.heard:
            if drafter == name:
                tokens, truth = [guess.token for guess in guesses], text.tokens[position]
                right = tokens.index(truth) if truth in tokens else -1
                by_text.setdefault(text, []).append(([g.confidence for g in guesses], right))
        return [outcome for outcomes in by_text.values() for outcome in outcomes]


def listen(args, forms: dict[str, str]) -> Listener:
    listener = Listener({name: parse_drafter(form) for name, form in forms.items()})
    engine = Engine(args.model, drafters=listener, draft_tokens=1, threads=args.threads)
    prompts = [tokens for _, tokens in encoded_prompts(engine, args)]
    engine.generate_many(prompts, Sampling(temperature=0, max_tokens=args.max_tokens))
    return listener


if __name__ == "__main__":
    flags = parser(__doc__, prompts=True)
    flags.add_argument("output", type=Path)
    args = flags.parse_args()
    heard = listen(args, {"lookup": "lookup", "model": f"model:{DRAFT}(weights=q5)"})
    args.output.write_text(json.dumps({name: heard.outcomes(name) for name in heard.drafters}))
