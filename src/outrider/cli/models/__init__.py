"""The commands that fetch, list and remove models."""
