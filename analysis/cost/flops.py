"""FLOPs as utilisation is usually counted: two for each multiply-add of a matrix product or a convolution."""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any

from xdsl.ir import Operation

from ...dialects.define.call import Call
from ...dialects.define.definition import Op
from ...dialects.define.dims import flatten
from ...dialects.errors import ShapeError
from ...dialects.ir.operation import DefinedOp
from ...dialects.types import Meta, meta_of_type
from .sizes import ASSUMED_SIZE, elements

Loops = list[Sequence[int]]
"""For each product that an op computes, the lengths of the loops around its one multiply-add."""


def _product(x: Meta, out: Meta, transpose_x: bool = False, **_: Any) -> Loops:
    contracted = x.shape[-2 if transpose_x and x.ndim > 1 else -1]
    return [[*out.shape, contracted]]


def _convolution(filter: Meta, out: Meta, **_: Any) -> Loops:
    return [[*out.shape, *filter.shape[1:]]]


def _transposed_convolution(x: Meta, filter: Meta, **_: Any) -> Loops:
    return _convolution(filter, out=x)


def _chain(x: list[Meta], **_: Any) -> Loops:
    """From left to right."""
    return [[*x[0].shape[:-1], *factor.shape] for factor in x[1:]]


def _bilinear(x: Meta, weight: Meta, **_: Any) -> Loops:
    return [[x.shape[0], *weight.shape]]


def _recurrent(x: Meta, weight_list: list[Meta], **_: Any) -> Loops:
    return [[*x.shape[:2], *weight.shape] for weight in weight_list if weight.ndim == 2]


def _einsum(call: Call) -> Loops:
    relation, count = call.relation, call.sizes[0]
    if relation is None or count < 2:
        return []
    size_of_factor: dict[int, int] = {}
    for factors, tensor in zip(relation.operands[:count], relation.operand_metas):
        size_of_factor.update(zip(factors, tensor.shape))
    return [list(size_of_factor.values())]


_RULES: Mapping[str, Callable[..., Loops]] = {
    **dict.fromkeys(("matmul", "bmm", "mv", "dot"), _product),
    **dict.fromkeys(("conv2d", "conv3d", "deformable_conv", "depthwise_conv2d"), _convolution),
    **dict.fromkeys(("conv2d_transpose", "conv3d_transpose", "depthwise_conv2d_transpose"), _transposed_convolution),
    "multi_dot": _chain,
    "bilinear": _bilinear,
    "rnn": _recurrent,
}


def _loops(call: Call, results: Sequence[Meta | None]) -> Loops | None:
    """Of the op, or of the op whose gradient it is. None if that is no product."""
    name = (call.op.forward or call.op).short_name
    if name == "einsum":
        return _einsum(call)
    if name not in _RULES:
        return None
    named = call.named(call.metas)
    out = named.get("out_grad") or results[0]
    return _RULES[name](**{"out": out, **call.attributes, **named})


@lru_cache(maxsize=1 << 12)
def may_have_flops(op: Op) -> bool:
    """Whether it is a product or a product's gradient, or has a body that may hold one."""
    name = (op.forward or op).short_name
    return name in _RULES or name == "einsum" or (op.body_function is not None and op.in_place is not True)


def _types_of_results(op: Operation) -> tuple[Meta | None, ...]:
    return tuple([meta_of_type(result.type) for result in op.results])


def used_results(op: Operation) -> tuple[bool, ...]:
    return tuple([result.first_use is not None for result in op.results])


@lru_cache(maxsize=1 << 12)
def flops_of_call(call: Call, results: tuple[Meta | None, ...], used: tuple[bool, ...], dynamic_size: int = 1) -> int:
    """A gradient costs its forward op once for each factor whose gradient is used, and at most twice."""
    loops = _loops(call, results)
    if loops is not None:
        times = min(sum(used), 2) if call.op.forward else 1
        return 2 * times * sum(elements(lengths, dynamic_size) for lengths in loops)
    if (keyless := call.without_keys()) is not call:
        return flops_of_call(keyless, results, used, dynamic_size)
    if call.op.in_place is True or call.body is None:
        return 0

    wanted = [value for value, is_used in zip(flatten(call.body.results), used) if is_used]
    ops = call.body.ops_for(wanted)
    read = {*wanted, *(value for op in ops for value in op.operands)}
    total = 0
    for op in ops:
        if op.DEFINITION is not call.op:  # a body may only prepare the operands for the op itself
            inner_used = tuple(result in read for result in op.results)
            total += flops_of_call(op.call, _types_of_results(op), inner_used, dynamic_size)
    return total


def flops_of(op: DefinedOp, dynamic_size: int = 1) -> int:
    """From the op's declared types."""
    try:
        return flops_of_call(op.call, _types_of_results(op), used_results(op), dynamic_size)
    except ShapeError:
        return 0  # its body needs sizes that are not known


def work_of(op: Operation) -> int:
    """What to balance: an op's FLOPs, plus one for each element that it makes, so that no op is free.

    As in the report, a loop counts as one iteration, and an `if` as its costlier branch.
    """
    if not isinstance(op, DefinedOp):
        blocks = (block for region in op.regions for block in region.blocks)
        return max((sum(map(work_of, block.ops)) for block in blocks), default=0)
    made = (tensor for tensor, is_used in zip(_types_of_results(op), used_results(op)) if tensor and is_used)
    largest = max((elements(tensor.shape, ASSUMED_SIZE) for tensor in made), default=0)
    return flops_of(op, ASSUMED_SIZE) + largest
