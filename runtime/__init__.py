"""Run programs on NumPy, on one rank or many, and check that rewrites keep their results."""

from .checker import Checker, CheckFailed, NotChecked
from .proof import Disproved, prove
from .runner import Result, bytes_sent, run

__all__ = ["CheckFailed", "Checker", "Disproved", "NotChecked", "Result", "bytes_sent", "prove", "run"]
