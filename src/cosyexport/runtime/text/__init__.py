"""From written text to the talker's prompts."""
