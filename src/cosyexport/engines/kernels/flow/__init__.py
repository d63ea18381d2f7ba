"""The DiT, on sequences that lie end to end with no padding between them."""
