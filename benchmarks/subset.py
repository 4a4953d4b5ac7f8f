"""How often the subset that a learned drafter scores holds the target's next token."""

import numpy as np

from benchmarks.setting import DATE, SECOND_TARGET, parser
from outrider import Drafter, Engine, Sampling
from outrider.chat.template import pinned
from outrider.drafters.learned.subset import SubsetHead

PROMPTS = {
    "English": [
        "Why did the Hanseatic League decline?",
        "Write the opening of a story about a lighthouse keeper's daughter.",
        "Explain how vaccines train the immune system.",
        "Plan three days in Lisbon for someone who loves architecture.",
        "Write a polite letter that asks a landlord to repair the heating.",
    ],
    "Chinese": [
        "请介绍一下唐朝的丝绸之路。",
        "写一个关于老渔夫和大海的故事的开头。",
        "请解释光合作用是怎样进行的。",
        "我想去成都玩三天。请帮我安排行程。",
        "请写一封向老师请假的信。",
    ],
    "code": [
        "Write a Python class for an LRU cache. Give only the code.",
        "Write a Rust function that parses a CSV line with quotes. Give only the code.",
        "Write a React component for a login form. Give only the code.",
        "Write SQL for the top three customers by revenue in each region. Give only the code.",
        "Write a thread pool in C++. Give only the code.",
    ],
}


class Coverage(Drafter):
    """Guesses nothing. Each text has a subset of its own, which starts knowing nothing."""

    def load(self, target):
        self.host, self.held = target.host_for(self), {}

    def open_sequence(self, text):
        runner = self.host.runner
        head = SubsetHead([runner.output_head()], None, runner.vocab_size, self.host.runtime)
        self.size = head.size
        return head

    def guess(self, text, path):
        (head := self.sequence_state(text)).follow([text])
        (scores,) = head.scores(None, np.zeros((1, self.host.runner.hidden_size), np.float32))
        self.held.setdefault(text, {})[len(text.tokens)] = scores.ids
        return []

    def review(self, text, review):
        self.sequence_state(text).review(text, review)


def main() -> None:
    flags = parser(__doc__)
    flags.add_argument("--max-tokens", type=int, default=160)
    flags.add_argument("--temperature", type=float, default=0.6)
    flags.set_defaults(model=SECOND_TARGET)
    args = flags.parse_args()
    engine = Engine(args.model, drafters=(seen := Coverage()), draft_tokens=1, threads=args.threads)
    sampling = Sampling(temperature=args.temperature, seed=0, max_tokens=args.max_tokens)
    variables, vocab_size = {"enable_thinking": False, **pinned(DATE)}, seen.host.runner.vocab_size
    for language, questions in PROMPTS.items():
        seen.held.clear()
        chats = ([{"role": "user", "content": question}] for question in questions)
        engine.generate_many(
            [engine.encode(c, chat_template_kwargs=variables) for c in chats], sampling
        )
        pairs = [(t.tokens[at], ids) for t, held in seen.held.items() for at, ids in held.items()]
        hits = np.mean([token in ids for token, ids in pairs])
        fixed = np.mean([token < seen.size for token, _ in pairs])
        print(
            f"{language}: {hits:.1%} of {len(pairs):,} tokens, with {seen.size / vocab_size:.1%} "
            f"of the vocabulary; as many of the lowest ids hold {fixed:.1%}",
            flush=True,
        )


if __name__ == "__main__":
    main()
