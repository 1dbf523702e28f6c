"""An addition and an activation, in either order, become one op."""

from dataclasses import dataclass
from typing import Any

from ...dialects.ir.builder import Symbol
from ...dialects.pd_op.fused.elementwise import ADD
from ...drr import ANY, Destination, Source, Value, attribute, pattern, tensor
from .base import GraphFusion


def _activated(src: Source, x: Value, factor: float) -> Any:
    return src.either(relu=src.relu(x), tanh=src.tanh(x), scale=src.scale(x, scale=factor, bias_after_scale=ANY))


def _is_general(x: Symbol, y: Symbol, functors: list[str]) -> bool:
    """Paddle's kernel repeats y along the leading dimensions of x, and no more."""
    return x.shape[max(x.ndim - y.ndim, 0) :] != y.shape or not y.shape or functors == [ADD, "tanh"]


def _fused(src: Source, dst: Destination, x: Value, y: Value, functors: list[Any], factor: float) -> Any:
    src.require("one dtype", lambda x, y: x.dtype == y.dtype, x, y)
    general = dst.compute(_is_general, x, y, functors)
    return dst.fused_elemwise_add_activation(
        x, y, functor_list=functors, scale=factor, save_intermediate_out=True, general=general
    )[0]


@pattern(benefit=2)
def activation_of_sum(
    src: Source, dst: Destination, x: Value = tensor(), y: Value = tensor(), factor: float = attribute(0.0, 0.3)
) -> dict[Value, Any]:
    out = _activated(src, x + y, factor)
    src.require("the operand of higher rank first", lambda x, y: x.ndim >= y.ndim, x, y)
    return {out: _fused(src, dst, x, y, [out.which, ADD], factor)}


@pattern
def sum_with_activation(
    src: Source, dst: Destination, x: Value = tensor(), y: Value = tensor(), factor: float = attribute(0.0, 0.3)
) -> dict[Value, Any]:
    active = _activated(src, y, factor)
    return {x + active: _fused(src, dst, x, y, [ADD, active.which], factor)}


@dataclass(frozen=True)
class FuseElementwiseAddActPass(GraphFusion):
    """Fuse an addition with a relu, tanh or scale before or after it."""

    name = "fuse-elewise-add-act"
    priority = 80
    patterns = (activation_of_sum, sum_with_activation)
