"""Why lowering added a collective.

A reason rides on the op's location, which passes hand on to what they make of the op, and which is never printed.
"""

from collections.abc import Sequence
from typing import NamedTuple

from xdsl.ir import Operation, SSAValue

from ...dialects.dist.placement import Placement
from ...dialects.ir.xdsl_internals import with_notes


class Reason(NamedTuple):
    """`value` and `op` belong to the program as it was before lowering."""

    value: SSAValue
    """Of the program, or of the body of `op`."""
    source: Placement
    target: Placement
    op: Operation
    """The op that was being lowered: the value's reader, or its producer if a sum is finished at once."""
    is_fallback: bool
    """The reader cannot take the value split."""


def reasons_of(op: Operation) -> Sequence[Reason]:
    """A bucket has one for each tensor in it."""
    return getattr(op.location, "reasons", ())


def set_reasons(op: Operation, reasons: Sequence[Reason]) -> None:
    if reasons or reasons_of(op):
        op.location = with_notes(op.location, reasons=reasons)
