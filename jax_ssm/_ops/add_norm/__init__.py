"""An addition to the residual stream, and the RMS norm after it. Private: a model's layers call it."""
