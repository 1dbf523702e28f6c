"""A factor that is known only after all micro-batches, such as one over a count of kept tokens, is applied late.

The backward pass is linear in its seed. So the micro-batches run with a stand-in for the factor, and their summed
gradients are corrected. That is sound if each sum is proportional to a power of the factor, which is shown op by op.
"""

import math
from collections.abc import Iterable, Sequence

from xdsl.ir import Block, Operation, SSAValue

from ...analysis.cost.sizes import ASSUMED_SIZE, elements
from ...analysis.dataflow import backward_slice, data_read, values_needed
from ...analysis.replicas import varying_axes
from ...dialects.define.definition import dist, pd
from ...dialects.dist.pipeline import is_accumulation
from ...dialects.ir.builder import Builder, Symbol
from ...dialects.ir.control_flow import IfOp, yielded
from ...dialects.ir.operation import DefinedOp, is_op
from ...dialects.pd_op.common.bodies import as_dtype, widen
from ...dialects.types import is_float, meta_of, meta_of_type
from ...spmd.annotation.constraints import insert_after
from .dataflow import Dataflow, gradient_operands, is_one_number, is_zeros

Powers = dict[SSAValue, int]
"""To which power of the factor a value is proportional. Values that are left out do not depend on it."""


class NotProportional(Exception):
    """The op's results are no multiple of a power of the factor."""

    def __init__(self, op: Operation) -> None:
        self.op = op


def apply_factor_late(block: Block, flow: Dataflow, blocking: Iterable[Operation]) -> None:
    """`blocking` are the accumulations that micro-batches wait for. They stay so unless one number carries them."""
    waiting = set(blocking)
    for op, producers in flow.producers.items():
        if op in flow.awaited and op not in flow.varying and not waiting.isdisjoint(producers):
            waiting.add(op)
    found = _factor(block, flow, waiting)
    if found is None:
        return
    factor, between = found
    varying = [op for op in block.ops if op in flow.varying]
    powers = {factor: 1}
    _find_powers([*between, *varying], powers)
    sums = [op for op in block.ops if is_accumulation(op) and op.operands[0] in powers]
    for op in sums:
        if op in flow.awaited or not _commutes_with_scaling(op):
            raise NotProportional(op)

    assert isinstance(factor.owner, Operation)
    with Builder(factor.owner.next_op, like=factor.owner):
        stand_in, ratio = _stand_in(block, factor, powers, sums, waiting)
    copies = {factor: stand_in}
    for op in between:
        block.insert_op_after(op.clone(copies), op)
    for op in varying:
        for inner in op.walk():
            inner.operands = [copies.get(value, value) for value in inner.operands]
    for op in sums:
        _correct(op, ratio, powers[op.operands[0]])


def _factor(block: Block, flow: Dataflow, waiting: set[Operation]) -> tuple[SSAValue, list[Operation]] | None:
    """The last number through which all that the micro-batches wait for passes, and the ops from it to them."""
    ranks_differ = varying_axes(block)
    awaited = {value for op in flow.varying for value in values_needed(op) if value.owner in waiting}
    between: list[Operation] = []
    for op in reversed(flow.producers):
        own = awaited.intersection(op.results)
        if not own:
            continue
        value = own.pop()
        if len(awaited) == 1 and is_one_number(value) and _is_float(value) and value not in ranks_differ:
            return value, between
        if is_accumulation(op):
            return None
        between.insert(0, op)
        awaited.difference_update(op.results)
        awaited.update(value for value in values_needed(op) if value.owner in waiting)
    return None


def _is_float(value: SSAValue) -> bool:
    tensor = meta_of_type(value.type)
    return tensor is not None and is_float(tensor.dtype)


def _commutes_with_scaling(op: Operation) -> bool:
    return not isinstance(op, DefinedOp) or op.call.attributes.get("kind", "sum") == "sum"


def _find_powers(ops: Iterable[Operation], powers: Powers) -> None:
    for op in ops:
        if powers.keys().isdisjoint(data_read(op)):
            continue
        for result, power in zip(op.results, _powers_of_results(op, powers)):
            if power and result.first_use:
                if not _is_float(result):
                    raise NotProportional(op)
                powers[result] = power


def _powers_of_results(op: Operation, powers: Powers) -> Sequence[int]:
    if isinstance(op, IfOp):
        for region in op.regions:
            _find_powers(list(region.block.ops)[:-1], powers)
        return [_common_power(op, pair, powers) for pair in zip(*map(yielded, op.regions))]
    if not isinstance(op, DefinedOp) or op.DEFINITION.effect:
        raise NotProportional(op)
    if is_op(op, pd.divide, pd.divide_grad, pd.multiply_grad):
        x, y = (powers.get(op[name], 0) for name in "xy")
        if op.DEFINITION is pd.divide:
            return [x - y]
        incoming = powers.get(op["out_grad"], 0)
        return [incoming - y, incoming + x - 2 * y] if op.DEFINITION is pd.divide_grad else [incoming + y, incoming + x]

    groups = _linear_operands(op)
    free = {index for group in groups for index in group} | op.call.shape_only
    if any(value in powers for index, value in enumerate(op.operands) if index not in free):
        raise NotProportional(op)
    power = sum(_common_power(op, [op.operands[index] for index in group], powers) for group in groups)
    return [power] * len(op.results)


def _linear_operands(op: DefinedOp) -> Sequence[Sequence[int]]:
    """Groups of operands. Scaling all of one group scales the results."""
    if gradients := gradient_operands(op):
        return [gradients]
    if is_op(op, pd.cast, pd.depend) or (op.name.startswith("dist.") and _commutes_with_scaling(op)):
        return [[0]]
    relation = op.call.relation
    return relation.linear if relation and "sum" in relation.commutes else []


def _common_power(op: Operation, values: Iterable[SSAValue], powers: Powers) -> int:
    """Zeros have any power."""
    found = {powers.get(value, 0) for value in values if not is_zeros(value)}
    if len(found) > 1:
        raise NotProportional(op)
    return found.pop() if found else 0


def _stand_in(
    block: Block, factor: SSAValue, powers: Powers, sums: Sequence[Operation], waiting: set[Operation]
) -> tuple[SSAValue, Symbol]:
    """What the micro-batches use in the factor's place, and the factor over that.

    It is 1, but for float16, whose range needs gradients near their true size: as if all elements were counted.
    """
    tensor = meta_of(factor)
    true_factor = pd.reshape(widen(Symbol(factor)), shape=[])
    if all(meta_of(value).dtype.name != "float16" for value in powers):
        return pd.full(shape=tensor.shape, value=1, dtype=tensor.dtype).value, true_factor

    first_spread = next((value for value in powers if not is_one_number(value)), factor)
    reductions = [op for op in waiting if isinstance(op, DefinedOp) and is_op(op, dist.all_reduce)]
    ways = {axis: size for op in reductions for axis, size in zip(op["over"].names, op["over"].sizes)}
    count = elements(meta_of(first_spread).shape, ASSUMED_SIZE) * math.prod(ways.values())
    is_divisor = any(powers[op.operands[0]] < 0 for op in sums)
    estimate = pd.full(shape=[], value=count if is_divisor else 1 / count, dtype=true_factor.dtype)
    loss_scale = _loss_scale_behind(factor, block)
    if loss_scale is not None and not is_divisor:
        estimate = estimate * as_dtype(pd.reshape(loss_scale, shape=[]), estimate.dtype)
    stand_in = as_dtype(estimate, tensor.dtype)
    return pd.reshape(stand_in, shape=tensor.shape).value, true_factor / widen(stand_in)


def _loss_scale_behind(factor: SSAValue, block: Block) -> SSAValue | None:
    """The state by which the gradients are unscaled, if the factor depends on it."""
    assert isinstance(factor.owner, Operation)
    behind = backward_slice([factor.owner], lambda op: not is_accumulation(op))
    unscaling = (op for op in block.ops if isinstance(op, DefinedOp) and is_op(op, pd.check_finite_and_unscale))
    return next((op["scale"] for op in unscaling if op["scale"].owner in behind), None)


def _correct(accumulation: Operation, ratio: Symbol, power: int) -> None:
    def corrected(total: SSAValue) -> Symbol:
        wide = widen(Symbol(total))
        scale = as_dtype(ratio, wide.dtype)
        for _ in range(abs(power)):
            wide = wide * scale if power > 0 else wide / scale
        return as_dtype(wide, meta_of(total).dtype)

    insert_after(accumulation.results[0], corrected)
