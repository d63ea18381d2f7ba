"""TensorRT-LLM, in an environment of its own."""
