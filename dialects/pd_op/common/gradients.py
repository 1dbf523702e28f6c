"""Short ways to declare a grad op."""

import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...define.definition import Function, Op
from ...define.kinds import Like, Tensor


def gradient(forward: Op, of: str, *, only: str | None = None, **options: Any) -> Callable[[Function], Op]:
    """As `Op.grad`, with the forward op's attributes, or `only` some. The function names those that it reads."""

    def define(function: Function) -> Op:
        given = inspect.signature(function).parameters.values()
        operands = [p for p in given if p.kind is p.POSITIONAL_OR_KEYWORD]
        names = [a.name for a in forward.attributes if not a.own] if only is None else only.split()
        read = names if any(p.kind is p.VAR_KEYWORD for p in given) else [p.name for p in given if p not in operands]

        def kernel(*tensors: Any, **attributes: Any) -> Any:
            return function(*tensors, **{name: attributes[name] for name in read})

        inherited = inspect.signature(forward.kernel).parameters
        signature = inspect.Signature([*operands, *(inherited[name] for name in names)])
        kernel.__signature__ = signature  # pyright: ignore[reportFunctionMemberAccess]
        return forward.grad(of, **options)(kernel)

    return define


def carried_back(move: Callable[[np.ndarray], np.ndarray], shape: Sequence[int], out_grad: np.ndarray) -> np.ndarray:
    """The gradient through a function that only copies elements or pads with zeros: it is run on their numbers."""
    size = math.prod(shape)
    total = np.zeros(size + 1, out_grad.dtype)
    np.add.at(total, move(np.arange(1, size + 1).reshape(shape)).ravel(), out_grad.ravel())
    return total[1:].reshape(shape)


def copying_gradient(forward: Op, *, only: str | None = None, **fixed: Any) -> Op:
    """The grad op `(x, out_grad)` of an op that only copies elements of x, given the `fixed` attributes."""

    @gradient(forward, "x", only=only)
    def backward(x: Like, out_grad: Tensor, **attributes: Any) -> Tensor:
        return carried_back(lambda numbers: forward.kernel(numbers, **attributes | fixed), x.shape, out_grad)

    return backward
