"""From prompts to speech tokens."""
