"""Check a pattern by itself: rewrite seeded instances of its source graph, and run both sides."""

from .proof import Disproved, Proof, prove

__all__ = ["Disproved", "Proof", "prove"]
