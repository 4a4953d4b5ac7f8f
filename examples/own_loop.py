"""A `Speculator` in a decoding loop of your own. The model here only recites a rhyme."""

from outrider import Speculator

RHYME = list(b"this little piggy went to market, this little piggy stayed home, " * 3)

tokens, speculator = RHYME[:5], Speculator(draft_tokens=8)
speculator.begin(tokens)
while len(tokens) < len(RHYME):
    guesses = speculator.draft(tokens, limit=len(RHYME) - len(tokens) - 1)
    picks = RHYME[len(tokens) :][: len(guesses) + 1]  # a real model finds these in one pass
    right = next((n for n, guess in enumerate(guesses) if guess != picks[n]), len(guesses))
    speculator.accept(right)
    tokens += picks[: right + 1]
print(bytes(tokens).decode())
print(speculator.stats.accepted, "guesses accepted")
