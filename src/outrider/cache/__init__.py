"""What models have computed for a text, kept within one memory budget."""
