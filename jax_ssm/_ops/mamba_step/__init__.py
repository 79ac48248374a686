"""Private: one token of a Mamba-1 layer, as one custom call."""
