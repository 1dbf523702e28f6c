"""Turn an element-wise NumPy formula into ops, by running it on stand-ins. The formula then has a gradient."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import numpy as np

from ...define.definition import pd
from ...errors import ShapeError
from ...ir.builder import Symbol

_OPS = {
    "absolute": "abs",
    "bitwise_and": "logical_and",
    "bitwise_or": "logical_or",
    "greater": "greater_than",
    "less": "less_than",
    "power": "elementwise_pow",
}
"""Where the op is not named as NumPy's function is."""
_ON_MASKS = {"bitwise_and", "bitwise_or"}


class Traced(np.lib.mixins.NDArrayOperatorsMixin):
    """A symbol that NumPy's functions take. Numbers and masks that meet it get `dtype`."""

    def __init__(self, symbol: Symbol, dtype: np.dtype | None = None) -> None:
        self.symbol = symbol
        self.dtype = symbol.dtype if dtype is None else dtype

    def number(self, x: Any) -> Symbol:
        if not isinstance(x, Traced):
            return pd.full(shape=(), value=x, dtype=self.dtype)
        return x.symbol if x.symbol.dtype == self.dtype else pd.cast(x.symbol, dtype=self.dtype)

    def astype(self, dtype: np.dtype) -> "Traced":
        return Traced(pd.cast(self.symbol, dtype=dtype))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> "Traced":
        name = ufunc.__name__
        if name == "negative":
            return Traced(-self.symbol)
        if name == "power" and not isinstance(inputs[1], Traced):
            return Traced(pd.pow(self.symbol, y=inputs[1]))
        if not hasattr(pd, _OPS.get(name, name)):
            raise ShapeError(f"no op computes {name}")
        operands = [x.symbol if name in _ON_MASKS else self.number(x) for x in inputs]
        return Traced(getattr(pd, _OPS.get(name, name))(*operands), self.dtype)

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> "Traced":
        if function is np.where:
            return Traced(pd.where(args[0].symbol, self.number(args[1]), self.number(args[2])))
        if function is np.zeros_like:
            return Traced(pd.full_like(self.symbol, value=0))
        raise ShapeError(f"no op computes {function.__name__}")


def traced_as(formula: Callable[[Symbol], Symbol]) -> Callable[[Callable[[Any], Any]], Callable[[Any], Any]]:
    """For a function of arrays whose code cannot be traced: the same in ops."""

    def decorate(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
        return wraps(function)(lambda x: Traced(formula(x.symbol)) if isinstance(x, Traced) else function(x))

    return decorate
