"""Weights as the fused kernels read them."""
