"""Meshes, annotations and ZeRO, with Paddle's calls."""
