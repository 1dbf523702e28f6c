"""Ops that make, move, pick or write elements."""
