"""Finding and reading checkpoints and tokenizers."""
