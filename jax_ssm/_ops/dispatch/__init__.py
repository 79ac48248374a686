"""Copies tokens to their experts' rows, and adds those rows back up. Private: `nn.Experts` calls it."""
