"""The networks of learned drafters: their settings, tensors and operations."""
