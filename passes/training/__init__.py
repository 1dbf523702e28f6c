"""Passes for training steps: memory, precision and communication."""
