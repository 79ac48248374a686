"""The cross-entropy of a linear head, a block of logits at a time."""
