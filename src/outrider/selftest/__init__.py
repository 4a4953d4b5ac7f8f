"""`outrider selftest`: checks and timings on random weights, for a machine that we do not have."""
