"""The activation between the experts' two products, times the routing weight. Private: `nn.Experts` calls it."""
