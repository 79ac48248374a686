"""Private: the convolution and the scan of a Mamba-2 layer as one op, for decoding."""
