"""The parity report in each of its forms."""
