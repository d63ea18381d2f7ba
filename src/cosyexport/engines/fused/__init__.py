"""Triton kernels: the talker's decode step with its sampler, and the vocoder."""
