"""Word error rate and speaker similarity, for `eval`."""
