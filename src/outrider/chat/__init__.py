"""Chat templates, and encoding a conversation."""
