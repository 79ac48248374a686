"""Private: the decoding step of a Gated DeltaNet layer, with or without its projections."""
