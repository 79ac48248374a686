"""A masked softmax, and the slopes of ALiBi."""
