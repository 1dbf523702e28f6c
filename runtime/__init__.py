"""Run programs on NumPy, on one rank or many, and check that rewrites keep their results."""

from typing import TYPE_CHECKING

from ..dialects.exports import on_first_use

if TYPE_CHECKING:
    from ..analysis.cost.traffic import bytes_sent
    from ..verify.checker import Checker, CheckFailed, NotChecked
    from ..verify.patterns import Disproved, prove
    from .runner import Result, run
    from .trainer import Trainer

__all__ = ["CheckFailed", "Checker", "Disproved", "NotChecked", "Result", "Trainer", "bytes_sent", "prove", "run"]
__getattr__ = on_first_use(
    __name__,
    {
        "Checker": "..verify.checker",
        "CheckFailed": "..verify.checker",
        "NotChecked": "..verify.checker",
        "Disproved": "..verify.patterns",
        "prove": "..verify.patterns",
        "Result": ".runner",
        "Trainer": ".trainer",
        "bytes_sent": "..analysis.cost.traffic",
        "run": ".runner",
    },
)
