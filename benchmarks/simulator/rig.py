"""The real scheduler, step and planner, over a target that follows a script and a clock of ours."""

import numpy as np

from outrider import Sampling
from outrider.cache.budget import Budget
from outrider.engine.answer.text import AnswerText
from outrider.engine.request import Request
from outrider.engine.scheduling.reading_ahead import ReadingAhead
from outrider.engine.scheduling.scheduler import Scheduler
from outrider.engine.scheduling.sequence import RequestSequence
from outrider.runners.limits import PassLimits
from outrider.sampling.sampler import Sampler
from outrider.speculation.drafter import Text
from outrider.speculation.planner.planner import Planner

END = 0
_ONE_HOT = np.eye(256, dtype=np.float32)  # row n has the logits that make n the next token


def knee(rows):
    """Seconds of a pass that waits for memory up to 4 rows, and for arithmetic beyond."""
    return max(0.060 + 0.001 * rows, 0.016 * rows)


class ScriptedState:
    to_replay, longest = 0, 1 << 30

    def __init__(self):
        self.tokens, self.nodes = [], []

    def reserve(self, nodes, at_once=None, prompt_rows=0):
        return True

    def commit(self, path):
        self.tokens += [self.nodes[node] for node in path]

    def share(self):
        pass

    def resume_points(self, length, likely):
        return set()

    def close(self, share):
        pass


class Rig:
    """Tokens are bytes, and the target writes `script`, whose first token is the prompt."""

    pads_first_word = False

    def __init__(self, script, cost=knee, draft_tokens=None, prefill_chunk=48, estimates=None):
        self.script, self.cost = list(script), cost
        self.now, self.passes, self.deepest, self.states = 0.0, [], 0, []
        self.planner = Planner(256, self.clock, draft_tokens, estimates=estimates)
        ahead = ReadingAhead(self, self.planner, Budget(0))
        self.scheduler = Scheduler(self, self.planner, ahead, 64, prefill_chunk, prefill_chunk)

    @property
    def answers(self):
        return [(self.script[:1], self.script[1:])]

    def clock(self):
        return self.now

    def before_each_plan(self, work):
        """Let the planner take time, in each step in which it weighs guesses."""
        selection = self.planner._selection
        self.planner._selection = lambda batch: (work(), selection(batch))[1]

    def is_special(self, token):
        return False

    def bytes_of(self, token):
        return bytes([token])

    def pass_limits(self, sequences, prefill_rows):
        return PassLimits(sequences, prefill_rows)

    def open(self, tokens, salt, most, ends):
        self.states.append(ScriptedState())
        return self.states[-1]

    def forward(self, feeds):
        self.passes.append(sum(len(feed.tokens) for feed in feeds))
        self.now += self.cost(self.passes[-1])
        return [self._logits(feed) for feed in feeds]

    def _logits(self, feed):
        feed.state.nodes, positions = list(feed.tokens), []
        for parent in feed.parents:
            positions.append(positions[parent] + 1 if parent >= 0 else len(feed.state.tokens))
        self.deepest = max(self.deepest, *positions)
        following = [self.script[min(p + 1, len(self.script) - 1)] for p in positions]
        return _ONE_HOT[following[len(following) - feed.outputs :]]

    def submit(self, drafters, prompt_length=1, salt=None, **options):
        sampling, prompt = Sampling(**options), self.script[:prompt_length]
        request = RequestSequence(
            Request(prompt, sampling),
            Text(prompt, prompt_length, salt=salt),
            drafters,
            Sampler(sampling, 0, prompt, {END}),
            AnswerText(self, sampling, is_chat=False, splitting=None),
            limit=sampling.max_tokens or len(self.script) - prompt_length,
            now=self.now,
        )
        self.scheduler.add([request])
        return request

    def run(self, drafters, batch=1, **options):
        requests = [self.submit(drafters, **options) for _ in range(batch)]
        while self.scheduler.busy:
            self.scheduler.step()
        self.chunks = list(iter(requests[0].mailbox.take, None))
        return requests[0].result()


def prose(length, seed=0):
    return np.random.default_rng(seed).integers(2, 256, length).tolist()
