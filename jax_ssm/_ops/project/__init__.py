"""Private: a layer's projections of a few rows, as one launch."""
