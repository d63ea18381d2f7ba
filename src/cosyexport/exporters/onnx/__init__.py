"""The runtime's graphs as ONNX."""
