"""The gated RMS norm behind the scan of Mamba-2. Private: `nn.GatedRMSNorm` calls it."""
