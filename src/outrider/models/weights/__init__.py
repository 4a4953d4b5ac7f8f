"""Reading tensors from the files that they are published in."""
