"""What is built, checked and recorded."""
