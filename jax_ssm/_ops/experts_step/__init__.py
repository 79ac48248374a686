"""A whole mixture of experts on a few tokens, as one custom call. Private: `nn.Experts` calls it."""
