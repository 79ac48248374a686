"""The scan of Mamba-3 over many tokens."""
