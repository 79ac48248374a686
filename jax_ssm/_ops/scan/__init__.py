"""The scan of Mamba-1."""
