"""The vocoder's decoder."""
