"""Record where an op could not take a split operand, so that the user can be told what is gathered."""

from dataclasses import dataclass

from xdsl.ir import Operation, SSAValue

from ...analysis.cost.sizes import assumed_bytes
from ...dialects.dist.placement import Placement
from ...dialects.ir.operation import DefinedOp

_RECENT = 8
"""The op that is being lowered has the newest entries, so look-ups need not go far back."""


@dataclass(frozen=True)
class Fallback:
    """An op needed a split tensor whole along some dimension."""

    op: Operation
    operand: int
    bytes: int


class FallbackLog:
    def __init__(self) -> None:
        self.entries: list[Fallback] = []

    def note(self, op: Operation, operand: int, dim: int, have: Placement | None, need: Placement | None) -> None:
        """The op cannot take this dimension split. That is a fallback if going from `have` to `need` gathers it."""
        if have is None or need is None or not have.dims[dim] or need.dims[dim]:
            return
        splits_another_dim = not set(have.dims[dim]).isdisjoint(need.axes)
        reads_only_shape = isinstance(op, DefinedOp) and operand in op.call.shape_only
        if splits_another_dim or reads_only_shape:
            return
        fallback = Fallback(op, operand, assumed_bytes(op.operands[operand]))
        if fallback not in self.entries[-_RECENT:]:
            self.entries.append(fallback)

    def was_just_noted(self, value: SSAValue) -> bool:
        return any(entry.op.operands[entry.operand] is value for entry in self.entries[-_RECENT:])
