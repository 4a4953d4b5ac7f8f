"""A `Speculator` inside other engines."""
