"""Attention over whole sequences, without a cache."""
