"""GGUF files, presented as the checkpoint that they were made from."""
