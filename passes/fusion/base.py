"""What the fusion passes share."""

from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.dialects import func

from ..base import Form, Pass, PatternPass, Phase, Report
from .idle import remove_idle_ops


@dataclass(frozen=True)
class GraphFusion(PatternPass):
    """In a plan it runs twice: lowering opens fused ops that need a collective inside, and their parts may fuse."""

    folds = False  # a plan names the parameters that these patterns pack

    def parts(self) -> Sequence[Pass]:
        fields = {"phase": Phase.LOCAL, "needs": Form.LOCAL, "is_repeat": True, "__module__": __name__}
        return [self, type(type(self).__name__, (type(self),), fields)(**vars(self))]


@dataclass(frozen=True)
class TransformerFusion(GraphFusion):
    """Model code is full of casts and reshapes that change nothing. They go first, so that no pattern spells them."""

    def run(self, function: func.FuncOp, report: Report) -> None:
        remove_idle_ops(function.body.block)
        applied = sum(report.applied.values())
        super().run(function, report)
        if sum(report.applied.values()) > applied:
            remove_idle_ops(function.body.block)
