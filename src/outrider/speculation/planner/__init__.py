"""Which guesses are worth their cost."""
