"""Guesses from heads that were trained on the target's hidden states.

Each has a network in `architectures/drafters/`, which lists its operations for the core as a target
does, and a drafter here, which feeds it. Training and GPUs run that same list in torch, so no
family's layer is written twice.
"""
