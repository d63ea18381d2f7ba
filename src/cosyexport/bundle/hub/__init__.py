"""Bundles on the Hugging Face Hub."""
