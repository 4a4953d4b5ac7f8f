"""Training Medusa and EAGLE-3 heads on the target's own answers."""
