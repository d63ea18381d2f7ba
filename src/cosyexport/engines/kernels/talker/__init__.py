"""The talker's decode step and its sampler."""
