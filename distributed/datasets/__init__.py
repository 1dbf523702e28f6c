"""Datasets in Paddle's slot format."""
