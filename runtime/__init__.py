"""Run programs on NumPy, on one rank or many, and check that rewrites keep their results."""

from typing import TYPE_CHECKING

from ..dialects.exports import on_first_use

if TYPE_CHECKING:
    from .checker import Checker, CheckFailed, NotChecked
    from .proof import Disproved, prove
    from .runner import Result, bytes_sent, run

__all__ = ["CheckFailed", "Checker", "Disproved", "NotChecked", "Result", "bytes_sent", "prove", "run"]
__getattr__ = on_first_use(
    __name__,
    {
        "Checker": "checker",
        "CheckFailed": "checker",
        "NotChecked": "checker",
        "Disproved": "proof",
        "prove": "proof",
        "Result": "runner",
        "bytes_sent": "runner",
        "run": "runner",
    },
)
