"""Passes that trade a training step's memory: ZeRO, recompute and gradient merge."""
