"""The checkpoint's own prompt encoders, made ready for an engine."""
