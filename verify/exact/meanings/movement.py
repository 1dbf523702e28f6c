"""Ops that make, reshape, repeat, cut and join tensors."""

import math
from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from ....dialects.define.call import Call
from ....dialects.define.dims import axis_of
from ....dialects.types import is_float
from ..algebra.numbers import Number, is_unknown
from ..algebra.terms import Term, Terms, broadcast, replaced
from .sizes import Sizes
from .table import MOVES, defining

MOST_ELEMENTS = 16
"""A longer constant is an atom. Shapes are shorter."""


def result_dtype(call: Call) -> np.dtype:
    return np.dtype(call.attributes.get("dtype") or call.metas[0].dtype)


def stored_as(value: Number, dtype: np.dtype) -> Number | None:
    if is_float(dtype):
        return value
    if is_unknown(value):
        return value if dtype.kind == "i" and dtype.itemsize >= 4 and value.denominator == 1 else None
    return int(value != 0) if dtype.kind == "b" else int(np.asarray(int(value)).astype(dtype))


@defining(MOVES, "assign share_data depend")
def _same(x: Term) -> Term:
    return x


@defining(MOVES, "cast")
def _cast(x: Term, call: Call) -> Term | None:
    """Over the reals, only a cast to a coarser kind of number does anything."""
    old, new = call.metas[0].dtype, result_dtype(call)
    if is_float(new):
        return x if (old.kind == "c") == (new.kind == "c") else None
    is_wide_enough = new.kind == "i" and new.itemsize >= 4 and old.kind in "bi"
    return x if old == new or is_wide_enough or (old.kind == "b" and new.kind in "iu") else None


@defining(MOVES, "full")
def _full(terms: Terms, shape: Sequence[int], value: Number, call: Call) -> Term | None:
    is_in_range = is_float(result_dtype(call)) or abs(value) < 2**63
    stored = stored_as(value, result_dtype(call)) if is_in_range else None
    return None if stored is None else terms.constant(stored, shape)


@defining(MOVES, "full_like fill")
def _full_like(terms: Terms, x: Term, value: Number, call: Call) -> Term | None:
    is_computed = len(call.metas) > 1
    if is_computed and is_float(call.metas[1].dtype) and not is_float(result_dtype(call)):
        return None
    return _full(terms, x.shape, value, call)


@defining(MOVES, "full_with_tensor")
def _full_with_tensor(terms: Terms, sizes: Sizes, value: Term, shape: Sequence[Number], call: Call) -> Term | None:
    stored = stored_as(value.scale, result_dtype(call)) if _cast(value, call) or not is_unknown(value.scale) else None
    return None if stored is None else terms.constant(stored, [sizes.of_number(size) for size in shape])


@defining(MOVES, "assign_value")
def _assign_value(terms: Terms, shape: Sequence[int], values: Sequence[Number], call: Call) -> Term | None:
    if not 0 < len(values) <= MOST_ELEMENTS or (any(map(is_unknown, values)) and not is_float(result_dtype(call))):
        return None
    elements = [terms.constant(stored_as(value, result_dtype(call)) or 0, [1]) for value in values]
    return terms.reshape(terms.concat(elements, 0), shape)


@defining(MOVES, "full_int_array")
def _full_int_array(terms: Terms, value: Sequence[int], call: Call) -> Term | None:
    return _assign_value(terms, [len(value)], value, call)


@defining(MOVES, "shape shape64")
def _shape(terms: Terms, sizes: Sizes, input: Term) -> Term | None:
    numbers = [sizes.counted.get(size, size) for size in input.shape]
    return terms.concat([terms.constant(number, [1]) for number in numbers], 0) if numbers else None


def positions(terms: Terms, count: int) -> Term:
    return terms.constant(0, [1]) if count == 1 else terms.atom(("positions",), [], [count])


@defining(MOVES, "arange")
def _arange(terms: Terms, sizes: Sizes, start: Number, end: Number, step: Number, call: Call) -> Term | None:
    dtype = result_dtype(call)
    is_counted = all(not is_float(tensor.dtype) for tensor in call.metas)
    is_whole = start.denominator == step.denominator == 1 and (is_counted or not is_unknown(start))
    is_exact = is_float(dtype) or (is_whole and dtype.kind == "i" and dtype.itemsize >= 4)
    if not is_exact or (step != 1 and any(map(is_unknown, (start, end, step)))):
        return None
    if is_unknown(end - start):
        count = sizes.of_number(end - start) if is_counted else terms.size(("rounded up", end - start))
    elif call.relation and (result := call.relation.result_metas[0]):
        count = result.shape[0]
    else:
        count = max(math.ceil(end - start), 0)
    return terms.add(positions(terms, count).times(step), terms.constant(start))


@defining(MOVES, "reshape")
def _reshape(sizes: Sizes, x: Term, shape: Sequence[Number], allow_zero: bool) -> Term | None:
    if 0 in x.shape and (0 in shape or -1 in shape):
        return None
    target = [x.shape[dim] if size == 0 and not allow_zero else sizes.of_number(size) for dim, size in enumerate(shape)]
    if -1 in target:
        total, known = math.prod(x.shape), -math.prod(target)
        target[target.index(-1)] = total // known if known and total % known == 0 else sizes.terms.size((total, known))
    return sizes.reshaped(x, target)


@defining(MOVES, "flatten")
def _flatten(terms: Terms, x: Term, start_axis: int, stop_axis: int) -> Term:
    start, stop = axis_of(start_axis, len(x.shape)), axis_of(stop_axis, len(x.shape)) + 1
    return terms.reshape(x, [*x.shape[:start], math.prod(x.shape[start:stop]), *x.shape[stop:]])


@defining(MOVES, "unsqueeze")
def _unsqueeze(terms: Terms, x: Term, axis: Sequence[int]) -> Term | None:
    if any(map(is_unknown, axis)):
        return None
    shape = list(x.shape)
    for position in axis:
        shape.insert(axis_of(position, len(shape) + 1), 1)
    return terms.reshape(x, shape)


@defining(MOVES, "squeeze")
def _squeeze(sizes: Sizes, x: Term, axis: Sequence[int]) -> Term | None:
    if any(map(is_unknown, axis)):
        return None
    named = {axis_of(position, len(x.shape)) for position in axis}
    gone = {dim for dim, size in enumerate(x.shape) if (size == 1 and not axis) or (dim in named and size == 1)}
    gone |= {dim for dim in named if x.shape and is_unknown(x.shape[dim])}
    return sizes.reshaped(x, [size for dim, size in enumerate(x.shape) if dim not in gone])


@defining(MOVES, "reshape_grad flatten_grad squeeze_grad unsqueeze_grad")
def _reshaped_back(sizes: Sizes, x: Term, out_grad: Term) -> Term:
    return sizes.reshaped(out_grad, x.shape)


def _permuted(terms: Terms, x: Term, order: Sequence[int]) -> Term:
    return terms.contract([(x, range(len(order)))], order, dict(enumerate(x.shape)))


@defining(MOVES, "transpose")
def _transpose(terms: Terms, x: Term, perm: Sequence[int]) -> Term:
    return _permuted(terms, x, [axis_of(axis, len(perm)) for axis in perm])


@defining(MOVES, "transpose_grad")
def _transpose_grad(terms: Terms, out_grad: Term, perm: Sequence[int]) -> Term:
    order = [axis_of(axis, len(perm)) for axis in perm]
    return _permuted(terms, out_grad, [order.index(dim) for dim in range(len(order))])


@defining(MOVES, "expand")
def _expand(sizes: Sizes, x: Term, shape: Sequence[Number]) -> Term | None:
    own = (1,) * (len(shape) - len(x.shape)) + x.shape
    target = [old if size == -1 else sizes.of_number(size) for old, size in zip(own, shape)]
    for old, size in zip(own, target):
        if old not in (0, 1, size) and size:
            sizes.learn(old, size)
    return x.stretched(target) if all(old in (1, size) for old, size in zip(own, target)) else None


@defining(MOVES, "expand_as")
def _expand_as(sizes: Sizes, x: Term, y: Term | None, target_shape: Sequence[int]) -> Term | None:
    return _expand(sizes, x, target_shape if y is None else y.shape)


@defining(MOVES, "broadcast_tensors")
def _broadcast_tensors(input: Sequence[Term]) -> list[Term]:
    shape = broadcast(*(x.shape for x in input))
    return [x.stretched(shape) for x in input]


def tiled_shapes(shape: Sequence[int], repeats: Sequence[int]) -> tuple[list[int], list[int], list[int]]:
    """With a dimension for each repetition: before and after repeating. And the result's."""
    ndim = max(len(shape), len(repeats))
    pairs = list(zip([1] * (ndim - len(repeats)) + list(repeats), [1] * (ndim - len(shape)) + list(shape)))
    narrow, wide = [n for _, size in pairs for n in (1, size)], [n for pair in pairs for n in pair]
    return narrow, wide, [count * size for count, size in pairs]


@defining(MOVES, "tile")
def _tile(terms: Terms, sizes: Sizes, x: Term, repeat_times: Sequence[Number]) -> Term:
    narrow, wide, shape = tiled_shapes(x.shape, [sizes.of_number(count) for count in repeat_times])
    return terms.reshape(terms.reshape(x, narrow).stretched(wide), shape)


def _windows(
    shape: Sequence[int], axes: Sequence[int], starts: Sequence[int], ends: Sequence[int], dropped: Sequence[int]
) -> dict[int, range] | None:
    found: dict[int, range] = {}
    for axis, start, end in zip(axes, starts, ends, strict=True):
        if any(map(is_unknown, (shape[axis], start, end))):
            return None
        is_last = axis in dropped and (start, end) == (-1, 0)
        found[axis_of(axis, len(shape))] = range(shape[axis])[start : None if is_last else end]
    return dict(sorted(found.items()))


@defining(MOVES, "slice")
def _slice(
    terms: Terms,
    input: Term,
    axes: Sequence[int],
    starts: Sequence[int],
    ends: Sequence[int],
    decrease_axis: Sequence[int],
) -> Term | None:
    windows = _windows(input.shape, axes, starts, ends, decrease_axis)
    if windows is None:
        return None
    for axis, window in windows.items():
        input = terms.take(input, axis, window.start, len(window))
    gone = {axis_of(axis, len(input.shape)) for axis in decrease_axis}
    return terms.reshape(input, [size for dim, size in enumerate(input.shape) if dim not in gone])


@defining(MOVES, "slice_grad")
def _slice_grad(
    terms: Terms,
    input: Term,
    out_grad: Term,
    axes: Sequence[int],
    starts: Sequence[int],
    ends: Sequence[int],
    decrease_axis: Sequence[int],
) -> Term | None:
    windows = _windows(input.shape, axes, starts, ends, decrease_axis)
    if windows is None:
        return None
    part = terms.reshape(out_grad, [len(windows[i]) if i in windows else size for i, size in enumerate(input.shape)])
    for axis, window in windows.items():
        part = terms.put(part, axis, window.start, input.shape[axis])
    return part


def _in_groups(
    x: Term, axes: Sequence[int], starts: Sequence[int], ends: Sequence[int], strides: Sequence[int]
) -> tuple[tuple[int, ...], int, int] | None:
    """If a slice takes one element of each group along an axis: the shape in groups, the groups' axis, and which."""
    if len(axes) != 1 or any(map(is_unknown, (x.shape[axes[0]], *starts, *ends, *strides))):
        return None
    axis = axis_of(axes[0], len(x.shape))
    size, step = x.shape[axis], strides[0]
    taken = range(size)[starts[0] : ends[0] : step]
    if step < 2 or size % step or not 0 < len(taken) == size // step:
        return None
    return (*x.shape[:axis], size // step, step, *x.shape[axis + 1 :]), axis + 1, taken.start


@defining(MOVES, "strided_slice")
def _strided_slice(
    terms: Terms, x: Term, axes: Sequence[int], starts: Sequence[int], ends: Sequence[int], strides: Sequence[int]
) -> Term | None:
    if not (found := _in_groups(x, axes, starts, ends, strides)):
        return None
    shape, axis, index = found
    return terms.reshape(terms.take(terms.reshape(x, shape), axis, index, 1), shape[:axis] + shape[axis + 1 :])


@defining(MOVES, "strided_slice_grad")
def _strided_slice_grad(
    terms: Terms,
    x: Term,
    out_grad: Term,
    axes: Sequence[int],
    starts: Sequence[int],
    ends: Sequence[int],
    strides: Sequence[int],
) -> Term | None:
    if not (found := _in_groups(x, axes, starts, ends, strides)):
        return None
    shape, axis, index = found
    return terms.reshape(
        terms.put(terms.reshape(out_grad, replaced(shape, axis, 1)), axis, index, shape[axis]), x.shape
    )


@defining(MOVES, "concat")
def _concat(terms: Terms, x: Sequence[Term], axis: int) -> Term | None:
    if len(x) == 1:
        return x[0]
    if is_unknown(axis) or any(is_unknown(part.shape[axis]) for part in x):
        return None
    return terms.concat(x, axis_of(axis, len(x[0].shape)))


@defining(MOVES, "stack")
def _stack(terms: Terms, x: Sequence[Term], axis: int) -> Term:
    shape = list(broadcast(*(part.shape for part in x)))
    axis = axis_of(axis, len(shape) + 1)
    shape.insert(axis, 1)
    return terms.concat([terms.reshape(part, shape) for part in x], axis)


@defining(MOVES, "split")
def _split(terms: Terms, x: Term, sections: Sequence[int], axis: int) -> list[Term] | None:
    if any(map(is_unknown, (axis, *sections))) or is_unknown(x.shape[axis]):
        return None
    lengths = [x.shape[axis] - sum(sections) - 1 if length == -1 else length for length in sections]
    starts = accumulate(lengths, initial=0)
    return [terms.take(x, axis_of(axis, len(x.shape)), start, length) for start, length in zip(starts, lengths)]


@defining(MOVES, "split_with_num")
def _split_evenly(terms: Terms, x: Term, num: int, axis: int) -> list[Term] | None:
    return None if is_unknown(axis) else _split(terms, x, [x.shape[axis] // num] * num, axis)


@defining(MOVES, "concat_grad")
def _concat_grad(terms: Terms, x: Sequence[Term], out_grad: Term, axis: int) -> list[Term] | None:
    return None if is_unknown(axis) else _split(terms, out_grad, [part.shape[axis] for part in x], axis)


@defining(MOVES, "unbind")
def _unbind(terms: Terms, input: Term, axis: int) -> list[Term] | None:
    axis = axis_of(axis, len(input.shape))
    shape = input.shape[:axis] + input.shape[axis + 1 :]
    if is_unknown(input.shape[axis]):
        return None
    return [terms.reshape(terms.take(input, axis, index, 1), shape) for index in range(input.shape[axis])]


@defining(MOVES, "stack_grad")
def _stack_grad(terms: Terms, out_grad: Term, axis: int) -> list[Term] | None:
    return _unbind(terms, out_grad, axis)


@defining(MOVES, "gather_nd")
def _gather_nd(terms: Terms, x: Term, index: Term) -> Term | None:
    """The shape in which the indices are listed makes no difference."""
    *listed, depth = index.shape
    if is_unknown(depth) or not depth or 0 in listed:
        return None
    stored, rest = index.stored[:-1], x.shape[depth:]
    flat = terms.reshape(index.stretched([*stored, depth]), [math.prod(stored), depth])
    return terms.atom(("gather_nd",), [x, flat], [*stored, *rest]).stretched([*listed, *rest])


@defining(MOVES, "where")
def select(terms: Terms, condition: Term, x: Term, y: Term) -> Term:
    shape = broadcast(condition.shape, x.shape, y.shape)
    if (condition.is_uniform and not is_unknown(condition.scale)) or x == y:
        return (x if condition.scale else y).stretched(shape)
    common = x.scale or y.scale
    if not common:
        return terms.constant(0, shape)
    if not y.scale:
        return terms.multiply(condition, x).stretched(shape)
    if not x.scale:
        return terms.multiply(terms.add(terms.constant(1), condition.times(-1)), y).stretched(shape)
    if condition.is_uniform and x.over(x.scale) == y.over(y.scale):
        return x.over(x.scale).times(y.scale + condition.scale * (x.scale - y.scale)).stretched(shape)
    return terms.pointwise(("where",), [condition, x.over(common), y.over(common)]).times(common)


RESHAPES = {_reshape, _flatten, _reshaped_back}
"""Their relations pair dynamic sizes that need not be equal."""
