"""Optimizers, loss scaling and quantization."""
