"""Statistics of activations over the whole batch, as in batch norm, which no micro-batch can wait for.

A size is read from the inputs instead, and a factor of the whole loss is applied late. The rest are refused, unless the
user asks for `local_statistics`: each micro-batch then takes its own.
"""

from xdsl.dialects import func
from xdsl.ir import Block, Operation, SSAValue

from ...analysis.dataflow import values_read
from ...dialects.define.definition import dist
from ...dialects.dist.pipeline import is_accumulation
from ...dialects.dist.placement import MICRO, OpPlacement
from ...dialects.errors import PirkitError
from ...dialects.ir.builder import Builder, Symbol
from ...dialects.ir.operation import DefinedOp
from ...dialects.ir.places import describe
from ...dialects.ir.program import filter_kinds, ops_in
from ...spmd.propagation.rule import rule_for
from ...spmd.propagation.solver import solve
from .batch_sizes import read_sizes_from_inputs
from .dataflow import Dataflow, describe_reader
from .late_factor import NotProportional, apply_factor_late


def refuse_batch_norms(function: func.FuncOp) -> None:
    """Before lowering, since such an op then dissolves into others and could no longer be named."""
    norms = filter_kinds(_saves_mean, ops_in(function.body.block))
    if not norms:
        return
    placements = solve(function)
    for op in norms:
        if _reduces_over_micro_batches(op, placements[op]):
            raise PirkitError(
                f"{describe(op)}: it takes statistics over the whole batch, which micro-batches cannot give; "
                "set local_statistics = true to take them over each micro-batch"
            )


def _saves_mean(op: Operation) -> bool:
    return isinstance(op, DefinedOp) and any(spec.name == "saved_mean" for spec in op.DEFINITION.results)


def _reduces_over_micro_batches(op: DefinedOp, placement: OpPlacement) -> bool:
    rule = rule_for(op.call)
    if rule is None:
        return False
    factors = rule.relation.factors
    return any(MICRO in axes and factors[index].cooperative for index, axes in rule.assignment_of(placement).items())


def _blocking_accumulations(flow: Dataflow) -> list[DefinedOp]:
    """Accumulations of activations that a micro-batch would have to wait for."""
    return [op for op in flow.accumulations if op in flow.awaited and op in flow.stateful]


def without_waiting(block: Block, flow: Dataflow, local_statistics: bool) -> Dataflow:
    """Edit the program until no micro-batch waits for the activations of others, or refuse it."""
    if blocking := _blocking_accumulations(flow):
        read_sizes_from_inputs(flow, blocking)
        flow = Dataflow(block)
    if blocking := _blocking_accumulations(flow):
        if local_statistics:
            _use_local_statistics(block, flow)
        else:
            _apply_factor_late(block, flow, blocking)
        flow = Dataflow(block)
    for op in _blocking_accumulations(flow):
        raise _refusal(op)
    return flow


def _apply_factor_late(block: Block, flow: Dataflow, blocking: list[DefinedOp]) -> None:
    try:
        apply_factor_late(block, flow, blocking)
    except NotProportional as error:
        obstacle = f"it cannot be applied to the summed gradients either, because of {describe_reader(error.op)}; "
        raise _refusal(blocking[0], obstacle) from None


def _refusal(accumulation: DefinedOp, obstacle: str = "") -> PirkitError:
    reduction = accumulation.operands[0].owner
    if accumulation.DEFINITION is not dist.all_reduce or not isinstance(reduction, Operation):
        return PirkitError(
            f"{describe_reader(accumulation)}: it needs activations of the whole batch, which micro-batches cannot "
            "give; let it work on each sample apart"
        )
    return PirkitError(
        f"{describe(reduction)}: it reduces activations of the whole batch, which no micro-batch can wait for; "
        f"{obstacle}compute it from the inputs alone, or set local_statistics = true to take it over each micro-batch"
    )


def _use_local_statistics(block: Block, flow: Dataflow) -> None:
    """Give each micro-batch its own estimate of a sum over the batch. What runs once still sees the true sum."""
    blocking = {op for op in _blocking_accumulations(flow) if op.DEFINITION is dist.all_reduce}
    estimates: dict[SSAValue, SSAValue] = {}
    for op in list(block.ops):
        if isinstance(op, DefinedOp) and op in blocking:
            estimates[op.results[0]] = _estimate(op)
        elif any(value in estimates for value in values_read(op)):
            if op in flow.varying:
                for inner in op.walk():
                    inner.operands = [estimates.get(value, value) for value in inner.operands]
            elif op in flow.awaited and not is_accumulation(op):
                # Cloning also enters the clone's results as the estimates of the op's own.
                block.insert_op_before(op.clone(estimates), op)


def _estimate(accumulation: DefinedOp) -> SSAValue:
    """Its result if all micro-batches were like this one."""
    own = accumulation.operands[0]
    if accumulation["kind"] != "sum":
        return own
    with Builder(accumulation):
        return (Symbol(own) * accumulation["over"].size).value
