"""Rewrite rules in Paddle's spelling."""
