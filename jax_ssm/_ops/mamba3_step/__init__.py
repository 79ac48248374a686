"""All that Mamba-3 does between its projections, for a few tokens."""
