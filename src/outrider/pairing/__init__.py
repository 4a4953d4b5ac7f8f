"""Which draft model goes with which target."""
