"""What Python's operators build, with Paddle's rules for mixing dtypes. These run within a builder, on symbols."""

from typing import Any

import numpy as np

from ...dialects.define.definition import Op, pd
from ...dialects.errors import ShapeError
from ...dialects.ir.builder import Symbol
from ...dialects.types import is_float, is_half, to_dtype
from ..objects.handles import users_line

_KINDS = {"b": 0, "i": 1, "u": 1, "c": 3}
_DEFAULTS = ("bool", "int64", "float32", "complex64")
_EXACT = 2**53
"""Paddle stores a constant as a float64."""


def _rank(dtype: np.dtype) -> int:
    """Bool, integer, float, complex."""
    return _KINDS.get(dtype.kind, 2)


def cast(x: Symbol, dtype: Any) -> Symbol:
    return x if x.dtype == to_dtype(dtype) else pd.cast(x, dtype=dtype)


def literal(given: Any, dtype: Any = None) -> Symbol:
    try:
        array = np.asarray(given)
        if dtype is None and not isinstance(given, np.ndarray | np.generic) and array.dtype.kind in "fc":
            dtype = _DEFAULTS[_rank(array.dtype)]
        array = np.asarray(given, to_dtype(array.dtype if dtype is None else dtype))
    except (TypeError, ValueError, OverflowError, ShapeError) as error:
        raise ShapeError(f"{users_line()}: {given!r:.60} cannot be a tensor: {error}") from None
    if array.dtype.kind == "c":
        return pd.complex(literal(np.real(array)), literal(np.imag(array)))
    if array.dtype.kind in "iu" and array.size and max(int(array.max()), -int(array.min())) > _EXACT:
        high = pd.multiply(literal(array >> 32), literal(1 << 32, array.dtype))
        return pd.add(high, literal(array & 0xFFFFFFFF))
    if array.ndim == 0:
        return pd.full(shape=(), value=float(array), dtype=array.dtype)
    return pd.assign_value(shape=array.shape, dtype=array.dtype, values=array.astype(float).ravel().tolist())


def _common_dtype(op: Op, x: Symbol, y: Symbol) -> np.dtype:
    a, b = x.dtype, y.dtype
    if a == b:
        return a
    if (x.ndim == 0) != (y.ndim == 0):
        # A tensor without dimensions counts as a number does.
        number, tensor = (a, b) if x.ndim == 0 else (b, a)
        if _rank(number) <= _rank(tensor):
            return tensor
    if _rank(a) == _rank(b) == 2 and is_half(a) and is_half(b):
        return np.dtype("float32")
    if _rank(a) >= 2 and _rank(b) >= 2:
        return np.promote_types(*("float32" if is_half(dtype) else dtype for dtype in (a, b)))
    if 3 in (_rank(a), _rank(b)) or _rank(a) != _rank(b) and 0 in (x.ndim, y.ndim):
        return max(a, b, key=_rank)
    types = f"x={x.value.type}, y={y.value.type}"
    raise ShapeError(f"{users_line()}: {op.name}({types}): {a} and {b} do not mix; convert one with astype")


def _scaled(op: Op, x: Symbol, number: float, is_reflected: bool) -> Symbol | None:
    if op is pd.add:
        return pd.scale(x, bias=number)
    if op is pd.subtract:
        return pd.scale(x, scale=-1.0, bias=number) if is_reflected else pd.scale(x, bias=-number)
    if op is pd.multiply:
        return pd.scale(x, scale=number)
    if op is pd.divide and not is_reflected and 1e-30 < abs(number) < 1e30:
        return pd.scale(x, scale=1 / number)
    return pd.pow(x, y=number) if op is pd.elementwise_pow and not is_reflected else None


def binary(op: Op, x: Symbol, other: Any, is_reflected: bool = False) -> Symbol:
    if isinstance(other, Symbol) and other.dtype == x.dtype and op is not pd.divide:
        return op(other, x) if is_reflected else op(x, other)
    if isinstance(other, np.generic):
        other = other.item()
    if isinstance(other, bool | int | float | complex):
        rank = next(i for i, kind in enumerate((bool, int, float, complex)) if isinstance(other, kind))
        if rank > _rank(x.dtype):
            x = cast(x, "complex128" if rank == 3 and x.dtype == "float64" else _DEFAULTS[rank])
        if op is pd.divide and not is_float(x.dtype):
            x = cast(x, "float32")
        # These ops hold their number as a float32.
        if _rank(x.dtype) == 2 and x.dtype != "float64" and not isinstance(other, complex):
            if (made := _scaled(op, x, float(other), is_reflected)) is not None:
                return made
        other = literal(other, x.dtype)
    elif not isinstance(other, Symbol):
        other = literal(other)
    x, y = (other, x) if is_reflected else (x, other)
    if op is pd.divide:
        x, y = (t if is_float(x.dtype) or is_float(y.dtype) else cast(t, "float32") for t in (x, y))
    dtype = _common_dtype(op, x, y)
    return op(cast(x, dtype), cast(y, dtype))


def negative(x: Symbol) -> Symbol:
    return pd.scale(x, scale=-1.0) if is_float(x.dtype) else pd.subtract(literal(0, x.dtype), x)
