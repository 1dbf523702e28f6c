"""Refuse a `dist_attr` that would change a result. Lowering trusts none: a user or a later pass may have edited it."""

from collections.abc import Iterable, Sequence

from xdsl.ir import Operation

from ...dialects.dist.placement import Mesh, OpPlacement, Placement
from ...dialects.errors import ShapeError
from ...dialects.ir.control_flow import IfOp, WhileOp, YieldOp
from ..propagation.placements import Placements
from ..propagation.rule import Rule

PROPAGATE_AGAIN = "run spmd-propagate again"


def expect_placed(placement: Placement | None) -> Placement:
    """For a value that is a tensor."""
    if placement is None:
        raise ShapeError("its dist_attr has no placement for a tensor")
    return placement


def expect_replicated(placements: Iterable[Placement | None]) -> None:
    if not all(at is None or at.is_replicated for at in placements):
        raise ShapeError("it has no sharding rule, so its dist_attr must be replicated")


def check_against_rule(rule: Rule, mesh: Mesh, placement: OpPlacement) -> None:
    for at in (*placement.operands, *placement.results):
        if at is not None:
            at.check(mesh, len(at.dims))
    if not rule.is_sound(mesh, placement):
        raise ShapeError(f"its dist_attr {placement} would change its result; {PROPAGATE_AGAIN}")


def check_pinned(rule: Rule, placement: OpPlacement, made: Sequence[Placement | None]) -> None:
    """`made` is where the operands were made."""
    for index, dim in rule.pinned:
        if expect_placed(made[index]).dims[dim] != expect_placed(placement.operands[index]).dims[dim]:
            raise ShapeError(f"its dist_attr {placement} moves rows that each rank has routed; {PROPAGATE_AGAIN}")


def check_without_rule(op: Operation, placements: Placements) -> None:
    """Control flow may hand on split values. Any other op without a rule is replicated."""
    if isinstance(op, IfOp | WhileOp):
        _check_control_flow(op, placements)
    elif not (isinstance(op, YieldOp) and isinstance(op.parent_op(), IfOp | WhileOp)):
        expect_replicated((*placements[op].operands, *placements[op].results))


def _check_control_flow(op: IfOp | WhileOp, placements: Placements) -> None:
    """Conditions are replicated, and whatever becomes a result is placed as that result is."""
    placement = placements[op]
    yields = [placements[region.block.last_op].operands for region in op.regions if region.block.last_op]
    if isinstance(op, WhileOp):
        # A loop's operands, like what its body yields, are the condition and then the carried values.
        entries = [placement.operands, *yields]
        conditions = [entry[0] for entry in entries]
        handed_on = [entry[1:] for entry in entries]
    else:
        conditions = [placement.operands[0]]
        handed_on = yields
    expect_replicated(conditions)
    if any(values != placement.results for values in handed_on):
        raise ShapeError(f"its regions yield other placements than its results have; {PROPAGATE_AGAIN}")
