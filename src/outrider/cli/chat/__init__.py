"""`outrider chat`."""
