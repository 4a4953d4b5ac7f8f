"""How often trained heads' first guess is right, at every place of the target's answers."""

from collections import Counter

from benchmarks.setting import encoded_prompts, parser
from outrider import Drafter, Engine, Sampling
from outrider.drafters import parse_drafter


def main() -> None:
    flags = parser(__doc__, prompts=True)
    flags.add_argument("heads", nargs="+", help="such as eagle:PATH")
    args = flags.parse_args()
    heads, guesses = list(map(parse_drafter, args.heads)), []

    class Listener(Drafter):
        """Notes the heads' guesses and offers none, so that no place is stepped over."""

        def load(self, target):
            for each in heads:
                each.load(target)

        def guess_many(self, asks):
            for each in heads:
                for ask, found in zip(asks, each.guess_many(asks), strict=True):
                    guesses.append((each.name, ask.text, len(ask.text.tokens), found[0].token))
            return [[] for _ in asks]

        def release(self, text):
            for each in heads:
                each.release(text)

    engine = Engine(args.model, drafters=Listener(), draft_tokens=1, threads=args.threads)
    prompts = [tokens for _, tokens in encoded_prompts(engine, args)]
    engine.generate_many(prompts, Sampling(temperature=0, max_tokens=args.max_tokens))
    asked = Counter(name for name, *_ in guesses)
    right = Counter(name for name, text, place, token in guesses if text.tokens[place] == token)
    for name, count in asked.items():
        print(f"{name}: {right[name] / count:.1%} of {count:,} first guesses")


if __name__ == "__main__":
    main()
