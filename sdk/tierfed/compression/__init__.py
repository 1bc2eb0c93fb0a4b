"""Compressing updates and weights: sparsification, quantization and their encodings."""
