"""Private: the decoding step of a Mamba-2 layer, with or without its projections."""
