"""Reads and writes checkpoints in the form of `transformers`."""
