"""A checkpoint's sizes and constants, and the files that they are read from."""
