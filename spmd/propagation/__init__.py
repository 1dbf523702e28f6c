"""Sharding propagation: from a few constraints to a placement for every op."""
