"""From recordings and files to voices."""
