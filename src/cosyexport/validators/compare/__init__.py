"""Compare each kind of artifact with the reference."""
