"""Sharding rules under Paddle's names and calls."""
