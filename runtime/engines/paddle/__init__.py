"""Ranks on Paddle's executor."""
