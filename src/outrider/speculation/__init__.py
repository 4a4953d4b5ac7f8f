"""The step: draft, verify, accept, commit."""
