"""Finding and reading checkpoints, tokenizers and chat templates."""
