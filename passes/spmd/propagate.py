"""The propagation pass."""

from dataclasses import dataclass

from xdsl.dialects import func

from ...spmd.propagation.solver import propagate
from ..base import Form, Pass, PassType, Phase, Report


@dataclass(frozen=True)
class SpmdPropagatePass(Pass):
    """Attach a dist_attr to every op, from the annotations."""

    name = "spmd-propagate"
    phase = Phase.SHARDING
    priority = 50
    needs = Form.WHOLE
    type = PassType.PARALLEL_OPT
    tolerance = 0

    def run(self, function: func.FuncOp, report: Report) -> None:
        placements = propagate(function)
        report.count("ops placed", len(placements) - 1)  # the function's return has no dist_attr
