"""Paddle's JSON and printed text."""
