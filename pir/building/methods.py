"""The operators and tensor methods of `Value`. Their defaults are those of Paddle's methods, not of its ops."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NoReturn, Self, TypeVar

from numpy.typing import ArrayLike, DTypeLike

from ...dialects.define.definition import Op, pd
from ...dialects.ir.builder import Symbol
from ...dialects.types import DYNAMIC
from ..objects.handles import handle, users_line
from ..objects.value import ValueBase
from . import indexing, operators
from .builder import CursorBuilder

_V = TypeVar("_V", bound=ValueBase)
Axes = int | Sequence[int] | None


def as_values(cls: type[ValueBase], made: Any) -> Any:
    """Objects of the class for a builder's symbols, in the same lists and tuples. An absent one is a fake value."""
    if isinstance(made, Symbol):
        return handle(cls, made.value)
    if isinstance(made, list | tuple):
        return type(made)(as_values(cls, item) for item in made)
    return cls(made)


def as_symbols(builder: CursorBuilder, item: Any) -> Any:
    """The same operand or index, with a symbol for each value."""
    if isinstance(item, ValueBase):
        return Symbol(builder.admit(item) or item._real())
    if isinstance(item, slice):
        return slice(*(as_symbols(builder, part) for part in (item.start, item.stop, item.step)))
    return type(item)(as_symbols(builder, part) for part in item) if type(item) in (tuple, list) else item


def _build(function: Callable[..., Symbol], x: _V, *args: Any) -> _V:
    """Call a function of symbols, within a builder."""
    with CursorBuilder() as builder:
        return as_values(type(x), function(*as_symbols(builder, [x, *args])))


def _apply(op: Op, x: ValueBase, *args: Any, **keywords: Any) -> Any:
    """Add an op of one result."""
    with CursorBuilder() as builder:
        (result,) = builder.call(op, (x, *args), keywords)
    return as_values(type(x), result)


def _binary(op: Op, is_reflected: bool = False) -> Callable[[_V, ValueBase | ArrayLike], _V]:
    function = partial(operators.binary, op, is_reflected=is_reflected)

    def method(self: _V, other: Any) -> _V:
        if other is None or isinstance(other, str):
            return NotImplemented
        return _build(function, self, other)

    return method


def _unary(op: Op) -> Callable[[_V], _V]:
    return lambda self: _apply(op, self)


def _axes(axis: Axes) -> Axes:
    return () if axis is None else axis


def _spread(sizes: tuple[Any, ...]) -> Any:
    """`f([2, 3])` and `f(2, 3)` are the same."""
    return sizes[0] if len(sizes) == 1 else sizes


class TensorMethods(ValueBase):
    __slots__ = ()
    __array_ufunc__ = None

    __add__, __radd__ = _binary(pd.add), _binary(pd.add, True)
    __sub__, __rsub__ = _binary(pd.subtract), _binary(pd.subtract, True)
    __mul__, __rmul__ = _binary(pd.multiply), _binary(pd.multiply, True)
    __truediv__, __rtruediv__ = _binary(pd.divide), _binary(pd.divide, True)
    __floordiv__, __rfloordiv__ = _binary(pd.floor_divide), _binary(pd.floor_divide, True)
    __mod__, __rmod__ = _binary(pd.remainder), _binary(pd.remainder, True)
    __pow__, __rpow__ = _binary(pd.elementwise_pow), _binary(pd.elementwise_pow, True)
    __matmul__, __rmatmul__ = _binary(pd.matmul), _binary(pd.matmul, True)
    __and__, __rand__ = _binary(pd.bitwise_and), _binary(pd.bitwise_and, True)
    __or__, __ror__ = _binary(pd.bitwise_or), _binary(pd.bitwise_or, True)
    __xor__, __rxor__ = _binary(pd.bitwise_xor), _binary(pd.bitwise_xor, True)
    __lshift__, __rlshift__ = _binary(pd.bitwise_left_shift), _binary(pd.bitwise_left_shift, True)
    __rshift__, __rrshift__ = _binary(pd.bitwise_right_shift), _binary(pd.bitwise_right_shift, True)
    __lt__, __le__ = _binary(pd.less_than), _binary(pd.less_equal)
    __gt__, __ge__ = _binary(pd.greater_than), _binary(pd.greater_equal)
    __abs__, __invert__ = _unary(pd.abs), _unary(pd.bitwise_not)

    abs, exp, log, square = _unary(pd.abs), _unary(pd.exp), _unary(pd.log), _unary(pd.square)
    sqrt, rsqrt, sin, cos = _unary(pd.sqrt), _unary(pd.rsqrt), _unary(pd.sin), _unary(pd.cos)
    tanh, sigmoid, clone, numel = _unary(pd.tanh), _unary(pd.sigmoid), _unary(pd.assign), _unary(pd.numel)

    def __eq__(self, other: Self | ArrayLike) -> Self:  # pyright: ignore[reportIncompatibleMethodOverride]
        return _binary(pd.equal)(self, other)

    def __ne__(self, other: Self | ArrayLike) -> Self:  # pyright: ignore[reportIncompatibleMethodOverride]
        return _binary(pd.not_equal)(self, other)

    def __neg__(self) -> Self:
        return _build(operators.negative, self)

    def __pos__(self) -> Self:
        return self

    def __getitem__(self, index: Any) -> Self:
        return _build(indexing.get_item, self, index)

    def __setitem__(self, index: Any, new: Any) -> NoReturn:
        raise TypeError(f"{users_line()}: a Value never changes; write x = pir.setitem(x, index, new)")

    def __iter__(self) -> Iterator[Self]:
        if self.shape[:1] in ([], [DYNAMIC]):
            raise TypeError(f"{users_line()}: cannot iterate over a Value of shape {self.shape}")
        return (self[row] for row in range(self.shape[0]))

    def __bool__(self) -> NoReturn:
        raise TypeError(f"{users_line()}: a Value has no data until the program runs; to compare two, use is_same")

    def astype(self, dtype: DTypeLike) -> Self:
        return _apply(pd.cast, self, dtype=dtype)

    cast = astype

    def detach(self) -> Self:
        """A copy through which no gradient flows."""
        copy = self.clone()
        copy.stop_gradient = True
        return copy

    def matmul(self, y: Self, transpose_x: bool = False, transpose_y: bool = False) -> Self:
        return _apply(pd.matmul, self, y, transpose_x=transpose_x, transpose_y=transpose_y)

    def reshape(self, *shape: Any) -> Self:
        """A size of 0 keeps the size that is there, and one of -1 takes the rest."""
        return _apply(pd.reshape, self, shape=_spread(shape))

    def expand(self, *shape: Any) -> Self:
        return _apply(pd.expand, self, shape=_spread(shape))

    def tile(self, *repeat_times: Any) -> Self:
        return _apply(pd.tile, self, repeat_times=_spread(repeat_times))

    def transpose(self, perm: Sequence[int]) -> Self:
        return _apply(pd.transpose, self, perm=perm)

    @property
    def T(self) -> Self:
        return self.transpose(range(self.ndim)[::-1])

    @property
    def mT(self) -> Self:
        return self.transpose([*range(self.ndim - 2), self.ndim - 1, self.ndim - 2])

    def flatten(self, start_axis: int = 0, stop_axis: int = -1) -> Self:
        return _apply(pd.flatten, self, start_axis=start_axis, stop_axis=stop_axis)

    def squeeze(self, axis: Axes = None) -> Self:
        return _apply(pd.squeeze, self, axis=_axes(axis))

    def unsqueeze(self, axis: int | Sequence[int]) -> Self:
        return _apply(pd.unsqueeze, self, axis=axis)

    def split(self, num_or_sections: int | Sequence[int], axis: int = 0) -> list[Self]:
        op = pd.split_with_num if isinstance(num_or_sections, int) else pd.split
        return _apply(op, self, num_or_sections, axis=axis)

    def sum(self, axis: Axes = None, dtype: DTypeLike | None = None, keepdim: bool = False) -> Self:
        return _apply(pd.sum, self, axis=_axes(axis), dtype=dtype, keepdim=keepdim)

    def mean(self, axis: Axes = None, keepdim: bool = False) -> Self:
        return _apply(pd.mean, self, axis=_axes(axis), keepdim=keepdim)

    def max(self, axis: Axes = None, keepdim: bool = False) -> Self:
        return _apply(pd.max, self, axis=_axes(axis), keepdim=keepdim)

    def min(self, axis: Axes = None, keepdim: bool = False) -> Self:
        return _apply(pd.min, self, axis=_axes(axis), keepdim=keepdim)
