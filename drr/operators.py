"""Python's operators in a pattern. One that leads to a replaced value is looked for; any other is built."""

import operator
from collections.abc import Callable, Container
from typing import Any

from ..dialects.define.kinds import to_float32
from .errors import refuse
from .graph import ANY, Capture, Computed, Term, Value, origin_of

Operator = Callable[..., Any]
_OPS: dict[Operator, str] = {
    operator.add: "add",
    operator.sub: "subtract",
    operator.mul: "multiply",
    operator.truediv: "divide",
    operator.matmul: "matmul",
    operator.pow: "elementwise_pow",
}


def spelled(src: Any, function: Operator, left: Any, right: Any) -> Value:
    """The source ops that an operator stands for. With a number, Paddle has a `scale` or a constant operand."""
    op = src.op(_OPS[function])
    if isinstance(left, Value) and isinstance(right, Value):
        return op(left, right)
    is_first = isinstance(left, Value)
    x, number = (left, right) if is_first else (right, left)
    if function is operator.matmul or not isinstance(number, int | float | Capture):
        refuse(f"an operand must be a tensor of the pattern, a number or an attribute, not {number!r}")
    constant = src.constant(_near(number))
    plain = op(x, constant) if is_first else op(constant, x)
    if function is operator.pow and is_first:
        return src.either(src.pow(x, y=_near(number)), plain)
    affine = _affine(function, number, is_first)
    if affine is None:
        return plain
    scale, bias = affine
    order = True if scale == -1 and bias != 0 else ANY
    return src.either(src.scale(x, scale=_near(scale), bias=_near(bias), bias_after_scale=order), plain)


def _affine(function: Operator, number: Any, is_first: bool) -> tuple[Any, Any] | None:
    """The scale and bias that do the same, where they can be told before a match."""
    if function is operator.mul:
        return number, 0.0
    if function is operator.add:
        return 1.0, number
    if function is operator.sub and not is_first:
        return -1.0, number
    if isinstance(number, Capture) or not is_first:
        return None
    if function is operator.sub:
        return 1.0, -number
    return (1 / number, 0.0) if number else None


def _near(number: Any) -> Any:
    """Paddle saves most numbers as float32."""
    if isinstance(number, Capture) or to_float32(number) == number:
        return number
    return Capture((number, to_float32(number)), is_closed=True, name=str(number))


def with_formulas(item: Any, matched: Container[Term]) -> Any:
    """The item, with each operator's value that the source graph does not hold computed instead."""
    seen: set[Computed] = set()

    def visit(item: Any) -> Any:
        if isinstance(item, Value) and item.formula is not None and origin_of(item) not in matched:
            item = item.formula
        if isinstance(item, Computed) and item not in seen:
            seen.add(item)
            item.arguments = visit(item.arguments)
            item.keywords = visit(item.keywords)
        elif isinstance(item, list | tuple):
            return type(item)([visit(inner) for inner in item])
        elif isinstance(item, dict):
            return {key: visit(inner) for key, inner in item.items()}
        return item

    return visit(item)
