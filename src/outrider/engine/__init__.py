"""The engine: requests in, one loop over all of them, chunks of text out."""
