"""Fusions, each written as patterns."""
