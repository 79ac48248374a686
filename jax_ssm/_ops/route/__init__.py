"""Chooses each token's experts, and sorts the choices by expert. Private: `nn.Experts` calls it."""
