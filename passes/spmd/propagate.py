"""The propagation pass."""

from dataclasses import dataclass

from xdsl.dialects import func

from ...spmd.propagation.solver import propagate
from ..base import Form, Pass, PassType, Phase, Report


@dataclass(frozen=True)
class SpmdPropagatePass(Pass):
    """Attach a dist_attr to every op, from the annotations."""

    name = "spmd-propagate"
    phase, priority, needs, type, tolerance = Phase.SHARDING, 50, Form.WHOLE, PassType.PARALLEL_OPT, 0

    def run(self, function: func.FuncOp, report: Report) -> None:
        report.count("ops placed", len(propagate(function)) - 1)
