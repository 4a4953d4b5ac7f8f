"""From the tokens that were picked to the text that a reader gets."""
