"""Paddle's programs as pure IR."""
