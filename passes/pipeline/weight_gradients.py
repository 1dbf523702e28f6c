"""Separate the weights' gradients from the rest of the backward pass, as zero-bubble schedules need.

The previous stage waits only for the gradients of activations. Those of weights feed nothing but the accumulation over
micro-batches, so they can be put off to W jobs.
"""

from collections.abc import Sequence

from xdsl.ir import Operation, OpResult

from ...analysis.dataflow import producers
from ...analysis.training_step import is_grad_op
from ...dialects.define.definition import pd
from ...dialects.dist.pipeline import is_accumulation
from ...dialects.ir.operation import DefinedOp, is_op
from ...dialects.types import ABSENT
from .backward import Chunks
from .dataflow import Dataflow


def separate_weight_gradients(
    backward: Sequence[Operation], chunks: Chunks, flow: Dataflow
) -> dict[Operation, Operation]:
    """The ops for W jobs, each with the op of `backward` that it is or was split from.

    A grad op that gives both kinds of gradient becomes two.
    """
    deferred: dict[Operation, Operation] = {}
    can_wait: Chunks = {}

    def is_deferrable(result: OpResult) -> bool:
        """No W job waits for another, so a schedule may run them in any order."""
        readers = [use.operation for use in result.uses if not is_accumulation(use.operation)]
        return all(can_wait.get(op) == chunks[result.op] for op in readers) and _may_be_for_weight(result, flow)

    for op in reversed(backward):
        used = [result for result in op.results if result.first_use]
        for_weights = [result for result in used if is_deferrable(result)]
        if not for_weights:
            continue
        if len(for_weights) == len(used):
            can_wait[op] = chunks[op]
        else:
            twin = _split_off(op, for_weights)
            flow.varying.add(twin)
            can_wait[twin] = chunks[op]
            deferred[twin] = op

    # An op that only passes a gradient on is put off only if that gradient is.
    for op in backward:
        if op in can_wait and (is_grad_op(op) or any(producer in deferred for producer in producers(op))):
            deferred[op] = op
    return deferred


def unread_factor(op: Operation) -> int | None:
    """The position of a product's factor if the other's gradient is not wanted: its own does not depend on it."""
    if not is_op(op, pd.matmul_grad, pd.linear_v2_grad, pd.fused_gemm_epilogue_grad, pd.conv2d_grad):
        return None
    wanted = [index for index in (0, 1) if op.results[index].first_use]
    return wanted[0] if len(wanted) == 1 else None


def _may_be_for_weight(result: OpResult, flow: Dataflow) -> bool:
    """A grad op's result `w_grad` is if its operand `w` is the same for all micro-batches. Other ops pass on any."""
    op = result.op
    if not isinstance(op, DefinedOp) or op.DEFINITION.forward is None:
        return not is_grad_op(op)
    result_names = [spec.name for spec, count in zip(op.DEFINITION.results, op.result_sizes) for _ in range(count)]
    operand_name = result_names[result.index].removesuffix("_grad")
    operand = op.call.named(op.operands).get(operand_name)
    if isinstance(operand, list):
        operand = operand[0]
    return operand is None or operand.owner not in flow.varying


def _split_off(op: Operation, moved: Sequence[OpResult]) -> Operation:
    """Add a copy of the op that makes the moved results; the op's own are then unused."""
    twin = op.create(
        operands=op.operands,
        result_types=[result.type if result in moved else ABSENT for result in op.results],
        properties=op.properties,
        attributes=op.attributes,
        location=op.location,
    )
    assert op.parent is not None
    op.parent.insert_op_after(twin, op)
    for result in moved:
        result.replace_all_uses_with(twin.results[result.index])
    return twin
