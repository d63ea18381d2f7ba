"""Repositories on the Hugging Face Hub and on ModelScope."""
