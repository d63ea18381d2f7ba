"""Find where a failed check went wrong."""
