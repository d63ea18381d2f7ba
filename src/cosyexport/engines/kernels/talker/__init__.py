"""The talker in fused kernels, and its sampler."""
