"""Each API's fields and replies. All translate to the engine's `Request`."""
