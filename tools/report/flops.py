"""FLOPs as utilisation is usually counted: two for each multiply-add of a matrix product or a convolution."""

import math
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from typing import Any

from ...dialects.define.call import Call
from ...dialects.define.dims import flatten
from ...dialects.types import Meta, meta_of_type


def elements(shape: Iterable[int]) -> int:
    """A dynamic size counts as 1."""
    return abs(math.prod(shape))


def _product(x: Meta, out: Meta, transpose_x: bool = False, **_: Any) -> int:
    return elements([*out.shape, x.shape[-2 if transpose_x and x.ndim > 1 else -1]])


def _convolution(filter: Meta, out: Meta, **_: Any) -> int:
    return elements([*out.shape, *filter.shape[1:]])


def _chain(x: list[Meta], **_: Any) -> int:
    """From left to right."""
    return sum(elements([*x[0].shape[:-1], *factor.shape]) for factor in x[1:])


_MULTIPLY_ADDS: Mapping[str, Callable[..., int]] = {
    **dict.fromkeys(("matmul", "bmm", "mv", "dot"), _product),
    **dict.fromkeys(("conv2d", "conv3d", "depthwise_conv2d"), _convolution),
    **dict.fromkeys(
        ("conv2d_transpose", "conv3d_transpose", "depthwise_conv2d_transpose"),
        lambda x, filter, **_: _convolution(filter, x),
    ),
    "multi_dot": _chain,
    "bilinear": lambda x, weight, **_: elements([x.shape[0], *weight.shape]),
    "rnn": lambda x, weight_list, **_: sum(elements([*x.shape[:2], *w.shape]) for w in weight_list if w.ndim == 2),
}


def _einsum(call: Call) -> int:
    relation, count = call.relation, call.sizes[0]
    if relation is None or count < 2:
        return 0
    pairs = zip(relation.operands[:count], relation.operand_metas)
    return elements({f: size for factors, tensor in pairs for f, size in zip(factors, tensor.shape)}.values())


@lru_cache(maxsize=1 << 12)
def flops_of(call: Call, results: tuple[Meta | None, ...], used: tuple[bool, ...]) -> int:
    """A gradient costs its forward op once for each factor whose gradient is used, and at most twice."""
    forward = call.op.forward or call.op
    times = min(sum(used), 2) if call.op.forward else 1
    if forward.short_name == "einsum":
        return 2 * times * _einsum(call)
    if rule := _MULTIPLY_ADDS.get(forward.short_name):
        named = call.named(call.metas)
        return 2 * times * rule(**{"out": named.get("out_grad") or results[0], **call.attributes, **named})
    if call.op.in_place is True or (body := call.body) is None:
        return 0
    wanted = [value for value, is_used in zip(flatten(body.results), used) if is_used]
    ops = body.ops_for(wanted)
    read = {*wanted, *(value for op in ops for value in op.operands)}
    return sum(
        flops_of(op.call, tuple(meta_of_type(v.type) for v in op.results), tuple(v in read for v in op.results))
        for op in ops
        if op.DEFINITION is not call.op  # a body may only prepare the operands for the op itself
    )
