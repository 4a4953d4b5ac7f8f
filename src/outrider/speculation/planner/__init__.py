"""Deciding what to guess. `planner.py` is the place to start.

It keeps three estimates:
    costs.py        what a pass or a drafter's call costs
    calibration.py  how likely a guess is to be right
    gain.py         what one more call of a drafter will add

It makes three decisions with them:
    expansion.py    which drafter to call, at which nodes
    selection.py    which guesses get a row in the verify pass
    extra_rows.py   whether rows that are no guesses join the pass
"""
