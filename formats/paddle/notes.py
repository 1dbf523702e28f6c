"""What a program loses when it is written for Paddle. Its results stay the same."""

from collections import Counter
from typing import NamedTuple

from xdsl.dialects import func
from xdsl.ir import Operation

from ...dialects.define.definition import dist, pd
from ...dialects.ir.control_flow import GroupOp
from ...dialects.ir.operation import is_op
from ...dialects.ir.program import ops_in


class ExportNote(NamedTuple):
    """Ops of one name that are written in another form, or not at all."""

    op: str
    times: int
    change: str
    reason: str

    def __str__(self) -> str:
        return f"{self.op} ({self.times}x) is {self.change}: {self.reason}"


_GROUP = (
    "inlined, so the clusters of build_cinn are dropped",
    "Paddle cannot read it from a file",
)
_DEPEND = (
    "dropped, with the order that it asks for",
    "Paddle's kernel for it fails. Paddle keeps collectives in the written order anyway, "
    "but may run recomputed ops early, which saves less memory",
)
_STARTED = (
    "written as a blocking all_reduce, so its overlap with compute is dropped",
    "Paddle's programs have no op that waits for a started collective",
)


def _loss(op: Operation) -> tuple[str, str] | None:
    if isinstance(op, GroupOp):
        return _GROUP
    if is_op(op, pd.depend):
        return _DEPEND
    if is_op(op, dist.all_reduce_start):
        return _STARTED
    return None


def dropped_effects(function: func.FuncOp) -> list[ExportNote]:
    """The work of passes that Paddle cannot take, on any target."""
    found = Counter((op.name, loss) for op in ops_in(function.body.block) if (loss := _loss(op)))
    return [ExportNote(name, times, *loss) for (name, loss), times in found.items()]
