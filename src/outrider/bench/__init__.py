"""Timing ways of decoding against each other."""
