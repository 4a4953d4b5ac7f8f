"""Which token comes next, given the logits."""
