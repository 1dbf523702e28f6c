"""Sharding: rules, propagation, resharding and lowering."""

from .annotation import annotate

__all__ = ["annotate"]
