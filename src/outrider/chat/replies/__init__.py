"""Thinking and tool calls: how each family of models writes them, and how we read them."""
