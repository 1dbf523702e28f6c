"""Makers of element-wise ops, so that each takes a line or two."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from ...define.definition import Op, pd
from ...define.dims import Dims, Shaped, broadcast, same_dtype
from ...define.kinds import Double, Like, Tensor
from ...define.signature import call_by_name, parameter_names
from ...errors import require
from ...types import is_float
from .formulas import Traced

Formula = Callable[..., Any]


class double(float):
    """The default of an attribute that Paddle stores in 64 bits."""


def _attribute(name: str, default: Any) -> inspect.Parameter:
    kind = Double if isinstance(default, double) else inspect.Parameter.empty
    kind, default = default if isinstance(default, tuple) else (kind, default)
    parameter = inspect.Parameter("_", inspect.Parameter.KEYWORD_ONLY, default=default, annotation=kind)
    # The constructor refuses Python's keywords, and Paddle has an attribute named `lambda`.
    parameter._name = name  # pyright: ignore[reportAttributeAccessIssue]
    return parameter


def with_signature(function: Formula, operands: dict[str, Any], attributes: dict[str, Any]) -> Formula:
    """Give a generic kernel the signature of an op. Attributes map to `default` or `(kind, default)`."""
    parameter = inspect.Parameter
    parameters = [parameter(name, parameter.POSITIONAL_OR_KEYWORD, annotation=kind) for name, kind in operands.items()]
    parameters += [_attribute(name, value) for name, value in attributes.items()]
    function.__signature__ = inspect.Signature(parameters)  # pyright: ignore[reportFunctionMemberAccess]
    return function


def conjugated(arrays: tuple[np.ndarray, ...]) -> list[np.ndarray]:
    """A complex gradient is the incoming one, which comes last, times the conjugate of the derivative."""
    return [*(x.conj() if x.dtype.kind == "c" else x for x in arrays[:-1]), arrays[-1]]


def _traced(grad: Formula, operands: dict[str, Any], attributes: dict[str, Any]) -> Formula:
    """The grad op in other ops."""

    def in_ops(**given: Any) -> Any:
        require(given["out_grad"].dtype.kind != "c", "a complex gradient cannot be differentiated again")
        made = call_by_name(grad, given | {name: Traced(given[name]) for name in operands})
        if isinstance(made, Traced):
            return made.symbol
        return [pd.expand_as_grad(given[name], part.symbol) for name, part in zip("xy", made)]

    return with_signature(in_ops, operands, attributes)


def unary(
    name: str, formula: Formula, grad: Formula | None = None, *, dtype: str = "", floats: bool = False, **defaults: Any
) -> Op:
    """`grad` names the saved values that Paddle's grad op takes, in order, and gives the gradient.

    Keywords are attributes with their defaults. With `floats`, integers become float32 first.
    """

    def result_dtype(given: np.dtype) -> np.dtype:
        return np.dtype(dtype or ("float32" if floats and not is_float(given) else given))

    def kernel(x: np.ndarray, **attributes: Any) -> np.ndarray:
        x = x.astype(result_dtype(x.dtype), copy=False) if floats else x
        return np.asarray(formula(x, **attributes)).astype(result_dtype(x.dtype), copy=False)

    defined = Op(with_signature(kernel, {"x": Tensor}, defaults), name=name)
    defined.dims(lambda x: Dims(x.like(dtype=result_dtype(x.dtype))))
    if grad is not None:
        saved = {key: Tensor for key in parameter_names(grad) if key not in defaults}

        def backward(*arrays: np.ndarray, **attributes: Any) -> np.ndarray:
            return np.asarray(call_by_name(grad, dict(zip(saved, conjugated(arrays)), **attributes)), arrays[-1].dtype)

        defined.grad("x")(with_signature(backward, saved, defaults)).traced_function = _traced(grad, saved, defaults)
    return defined


def sum_to(gradient: np.ndarray, like: np.ndarray) -> np.ndarray:
    """Undo broadcasting."""
    extra = gradient.ndim - like.ndim
    stretched = (extra + i for i, size in enumerate(like.shape) if size == 1 and gradient.shape[extra + i] != 1)
    axes = (*range(extra), *stretched)
    return (gradient.sum(axes).reshape(like.shape) if axes else gradient).astype(like.dtype, copy=False)


def promoted(x: Shaped | np.ndarray, y: Shaped | np.ndarray) -> np.dtype:
    """Paddle adds a 16-bit float to a float32 one; any other mixture is an error."""
    if x.dtype != y.dtype and is_float(x.dtype) and is_float(y.dtype) and x.dtype.itemsize != y.dtype.itemsize:
        return max(x.dtype, y.dtype, key=lambda dtype: dtype.itemsize)
    return same_dtype(x, y)  # pyright: ignore[reportArgumentType]


def binary(
    name: str,
    formula: Formula,
    grad: Formula | None = None,
    *,
    dtype: str = "",
    commutative: bool = False,
    linear: str = "",
    commutes: str = "sum",
    saves_out: bool = False,
    grad_has_axis: bool = False,
) -> Op:
    """`grad` gives both gradients at the broadcast shape. `linear` lists groups of operands, as `"xy"` or `"x y"`."""

    def kernel(x: Tensor, y: Tensor) -> Tensor:
        return np.asarray(formula(x, y)).astype(dtype or promoted(x, y), copy=False)

    defined = Op(kernel, name=name, commutative=commutative)

    @defined.dims
    def _(x: Shaped, y: Shaped) -> Dims:
        out = x.like(broadcast(x.dims, y.dims), dtype or promoted(x, y))
        groups = [[{"x": x, "y": y}[letter] for letter in group] for group in linear.split()]
        return Dims(out, linear=groups if is_float(out.dtype) or linear == "xy" else (), commutes=commutes.split())

    if grad is not None:
        read = parameter_names(grad)
        names = ("x", "y", *["out"] * saves_out, "out_grad")

        def backward(*arrays: np.ndarray, axis: int = -1) -> tuple[np.ndarray, np.ndarray]:
            x, y = arrays[:2]
            if axis not in (-1, abs(x.ndim - y.ndim)):
                raise ValueError(f"broadcasting from axis {axis} is not supported")
            for_x, for_y = call_by_name(grad, dict(zip(names, conjugated(arrays))))
            return sum_to(np.asarray(for_x), x), sum_to(np.asarray(for_y), y)

        operands = {key: Tensor if key in read else Like for key in names}
        declared = defined.grad("x y")(with_signature(backward, operands, {"axis": -1} if grad_has_axis else {}))
        declared.traced_function = _traced(grad, operands, {})
    return defined
