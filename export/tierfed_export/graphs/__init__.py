"""Tracing a network's functions, and writing them as ONNX graphs."""
