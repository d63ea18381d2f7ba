"""The inputs of the checks, and what the reference made of them."""
