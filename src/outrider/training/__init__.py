"""Training an MTP layer, or Medusa or EAGLE-3 heads, on the target's own answers."""
