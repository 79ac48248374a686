"""The causal, depthwise convolution in front of both scans."""
