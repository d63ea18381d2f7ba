"""What training leaves behind, read as one of the original's networks: LoRA adapters and Hugging Face talkers."""
