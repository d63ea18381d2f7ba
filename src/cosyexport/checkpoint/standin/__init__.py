"""Stand-in checkpoints, with seeded weights."""
