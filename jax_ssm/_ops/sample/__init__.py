"""Private: picks the next token of each row of logits, for the serving engine."""
