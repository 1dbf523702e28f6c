"""What `x[index]` builds. As in Paddle, numbers, slices and None apply first, and then tensors and masks."""

import operator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ...dialects.define.definition import pd
from ...dialects.errors import ShapeError
from ...dialects.ir.builder import Symbol
from ...dialects.types import DYNAMIC
from ..objects.handles import users_line
from .operators import cast, literal

_END = 2**31 - 1


@dataclass
class _Parts:
    axes: list[int] = field(default_factory=list)
    starts: list[Any] = field(default_factory=list)
    ends: list[Any] = field(default_factory=list)
    steps: list[Any] = field(default_factory=list)
    dropped: list[int] = field(default_factory=list)
    added: list[int] = field(default_factory=list)
    """The axes of size 1 to insert, as positions in the sliced tensor."""
    tensors: dict[int, Symbol] = field(default_factory=dict)
    """Integer indices, by axis of the sliced tensor."""

    def cut(self, axis: int, start: Any, end: Any, step: Any) -> None:
        for items, item in zip((self.axes, self.starts, self.ends, self.steps), (axis, start, end, step)):
            items.append(item)


def _refuse(x: Symbol, cause: str) -> ShapeError:
    return ShapeError(f"{users_line()}: cannot index {x.value.type}: {cause}")


def _item(x: Symbol, item: Any) -> Any:
    if item is None or item is ... or isinstance(item, slice):
        return item
    if isinstance(item, int | np.integer) and not isinstance(item, bool):
        return int(item)
    if isinstance(item, list | tuple | range | np.ndarray):
        item = np.asarray(item, None if np.size(item) else "int64")
    if not isinstance(item, Symbol | np.ndarray) or item.dtype.kind not in ("biu" if item.ndim else "iu"):
        found = f"a tensor of {item.dtype}" if isinstance(item, Symbol | np.ndarray) else f"{item!r:.40}"
        raise _refuse(x, f"an index is an integer, a slice, None, ..., a tensor of integers or a mask, not {found}")
    return item


def _width(item: Any) -> int:
    """The number of axes that an item indexes."""
    if isinstance(item, Symbol | np.ndarray) and item.dtype.kind == "b":
        return item.ndim
    return int(item is not None and item is not ...)


def _bound(x: Symbol, given: Any, default: int) -> Any:
    if isinstance(given, Symbol):
        return cast(given, "int64")
    try:
        return default if given is None else max(-(2**62), min(operator.index(given), 2**62))
    except TypeError:
        raise _refuse(x, f"a slice holds integers, not {given!r:.40}") from None


def _check_range(x: Symbol, axis: int, positions: Any) -> None:
    size = x.shape[axis]
    for position in () if size == DYNAMIC or not np.size(positions) else (np.min(positions), np.max(positions)):
        if not -size <= position < size:
            raise _refuse(x, f"index {position} is outside axis {axis}")


def _positions(x: Symbol, axis: int, item: Symbol | np.ndarray) -> list[Symbol]:
    """A tensor of integers for each axis that the item indexes."""
    if item.dtype.kind != "b":
        if isinstance(item, Symbol):
            return [cast(item, "int64")]
        _check_range(x, axis, item)
        return [literal(item, "int64")]
    if any(a != b and DYNAMIC not in (a, b) for a, b in zip(item.shape, x.shape[axis:])):
        raise _refuse(x, f"a mask of shape {list(item.shape)} does not fit at axis {axis}")
    if isinstance(item, Symbol):
        return pd.unbind(pd.nonzero(item), axis=1)
    return [literal(positions, "int64") for positions in np.nonzero(item)]


def _parse(x: Symbol, index: Any) -> _Parts:
    items = [_item(x, item) for item in (index if isinstance(index, tuple) else [index])]
    spare = x.ndim - sum(map(_width, items))
    if spare < 0 or sum(item is ... for item in items) > 1:
        raise _refuse(x, f"{x.ndim - spare} axes are indexed" if spare < 0 else "... is given twice")
    parts, axis = _Parts(), 0
    for item in items:
        position = axis - len(parts.dropped) + len(parts.added)
        if item is None:
            parts.added.append(position)
        elif isinstance(item, int):
            _check_range(x, axis, item)
            parts.cut(axis, item, item + 1 or _END, 1)
            parts.dropped.append(axis)
        elif isinstance(item, slice):
            if isinstance(item.step, Symbol) or not (step := _bound(x, item.step, 1)):
                raise _refuse(x, "a slice's step is a number other than 0")
            if item.start is not None or item.stop is not None or step != 1:
                first, last = (0, _END) if step > 0 else (_END, -_END)
                parts.cut(axis, _bound(x, item.start, first), _bound(x, item.stop, last), step)
        elif item is not ...:
            parts.tensors.update(enumerate(_positions(x, axis, item), position))
        axis += spare if item is ... else _width(item)
    return parts


def _slice(x: Symbol, parts: _Parts) -> Symbol:
    bounds = {"axes": parts.axes, "starts": parts.starts, "ends": parts.ends}
    if any(step != 1 for step in parts.steps):
        x = pd.strided_slice(x, **bounds, strides=parts.steps)
        if parts.dropped:
            ones = [1] * len(parts.dropped)
            x = pd.slice(
                x, axes=parts.dropped, starts=[0] * len(ones), ends=ones, infer_flags=ones, decrease_axis=parts.dropped
            )
    elif parts.axes:
        known = [-1 if Symbol in map(type, pair) else 1 for pair in zip(parts.starts, parts.ends)]
        x = pd.slice(x, **bounds, infer_flags=known, decrease_axis=parts.dropped)
    return pd.unsqueeze(x, axis=parts.added) if parts.added else x


def _transposed(x: Symbol, order: list[int]) -> Symbol:
    return x if order == sorted(order) else pd.transpose(x, perm=order)


def _indexed_first(x: Symbol, parts: _Parts) -> list[int]:
    return [*parts.tensors, *(axis for axis in range(x.ndim) if axis not in parts.tensors)]


def _result_order(parts: _Parts, index_ndim: int, ndim: int) -> list[int]:
    """The indices' axes take the place of those that they index, if those are adjacent; otherwise they stay first."""
    # A tensor without dimensions counts as a number, whose axis is gone by now.
    numbers = [axis for axis, tensor in parts.tensors.items() if not tensor.ndim]
    axes = [axis - sum(other < axis for other in numbers) for axis in parts.tensors if axis not in numbers]
    first = axes[0] if axes and axes[-1] - axes[0] < len(axes) else 0
    return [*range(index_ndim, index_ndim + first), *range(index_ndim), *range(index_ndim + first, ndim)]


def _broadcast(tensors: list[Symbol]) -> list[Symbol]:
    if all(tensor.shape == tensors[0].shape and DYNAMIC not in tensor.shape for tensor in tensors[1:]):
        return tensors
    zeros = pd.full_like(tensors[0], value=0)
    for tensor in tensors[1:]:
        zeros = pd.multiply(zeros, tensor)
    return [pd.add(tensor, zeros) for tensor in tensors]


def get_item(x: Symbol, index: Any) -> Symbol:
    parts = _parse(x, index)
    x, tensors = _slice(x, parts), _broadcast(list(parts.tensors.values()))
    if not tensors:
        return x
    found = pd.gather_nd(_transposed(x, _indexed_first(x, parts)), pd.stack(tensors, axis=tensors[0].ndim))
    return _transposed(found, _result_order(parts, tensors[0].ndim, found.ndim))


def _put(x: Symbol, parts: _Parts, new: Symbol) -> Symbol:
    order, tensors = _indexed_first(x, parts), _broadcast(list(parts.tensors.values()))
    if not tensors[0].ndim:
        tensors = [pd.unsqueeze(tensor, axis=0) for tensor in tensors]
    elif new.ndim:
        ndim = x.ndim - len(tensors) + tensors[0].ndim
        if new.ndim > ndim:
            raise _refuse(x, f"{new.value.type} has more axes than the part that it replaces")
        new = pd.unsqueeze(new, axis=range(ndim - new.ndim)) if new.ndim < ndim else new
        new = _transposed(new, np.argsort(_result_order(parts, tensors[0].ndim, ndim)).tolist())
    return _transposed(pd.index_put(_transposed(x, order), tensors, new), np.argsort(order).tolist())


def set_item(x: Symbol, index: Any, new: Any) -> Symbol:
    new = cast(new, x.dtype) if isinstance(new, Symbol) else literal(new, x.dtype)
    parts = _parse(x, index)
    if parts.tensors:
        new = _put(_slice(x, parts), parts, new)
        if not parts.axes and not parts.added:
            return new
    if parts.added or parts.dropped:
        # Give the new part the axes of a plain slice of x.
        ndim = x.ndim - len(parts.dropped) + len(parts.added)
        if new.ndim > ndim:
            raise _refuse(x, f"{new.value.type} has more axes than the part that it replaces")
        new = pd.unsqueeze(new, axis=range(ndim - new.ndim)) if new.ndim < ndim else new
        if any(new.shape[axis] != 1 for axis in parts.added):
            raise _refuse(x, f"{new.value.type} does not fit the part that it replaces")
        new = pd.squeeze(new, axis=parts.added) if parts.added else new
        new = pd.unsqueeze(new, axis=parts.dropped) if parts.dropped else new
    return pd.set_value_with_tensor(x, new, axes=parts.axes, starts=parts.starts, ends=parts.ends, steps=parts.steps)
