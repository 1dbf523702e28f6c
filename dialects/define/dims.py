"""The language in which an op says how its dimensions relate. It knows no mesh.

Dimensions that must be split alike share a factor. Shape inference reads the sizes, and sharding reads the
factors. Whatever an op leaves unsaid is needed whole, so a short description is slow at worst, never wrong.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..errors import ShapeError
from ..types import DYNAMIC, Meta, show_shape, to_dtype

REDUCTIONS = ("sum", "max", "min", "prod", "any", "all")


class Dim:
    """One dimension: a size, and a factor that it shares with the dimensions joined to it."""

    def __init__(self, size: int) -> None:
        if size < DYNAMIC:
            raise ShapeError(f"a dimension would have size {size}")
        self._size = size
        self._reads: list[int] | None = None
        """The sizes of the operands that the relation has read, if this is one of them."""
        self._parent: Dim | None = None
        self.marks: set[str] = set()
        self.divides = 0

    @property
    def size(self) -> int:
        if self._reads is not None:
            self._reads.append(self._size)
        return self._size

    @size.setter
    def size(self, size: int) -> None:
        if self._reads is not None:
            self._reads.append(self._size)
        self._size = size

    @property
    def factor(self) -> "Dim":
        root = self
        while root._parent is not None:
            root._parent = root._parent._parent or root._parent
            root = root._parent
        return root

    def join(self, other: "Dim", divides: int = 0) -> None:
        """Split both alike; if `divides` is given, only into a number of parts that divides it."""
        mine, theirs = self.factor, other.factor
        if theirs is not mine:
            theirs._parent = mine
        mine.marks |= theirs.marks
        mine.divides = math.gcd(mine.divides, theirs.divides, divides)

    def mark(self, *marks: str) -> None:
        self.factor.marks.update(marks)


@dataclass(eq=False)
class Shaped:
    """An operand or a result, as a dimension relation sees it."""

    dims: Sequence[Dim]
    dtype: np.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple([dim.size for dim in self.dims])

    @property
    def ndim(self) -> int:
        return len(self.dims)

    def like(self, dims: Iterable[Dim | int] | None = None, dtype: Any = None) -> "Shaped":
        """A result with these dims and dtype, by default this tensor's. A number is a new dimension."""
        if dtype is None or dtype == "":
            dtype = self.dtype
        return shaped(self.dims if dims is None else dims, dtype)

    def __str__(self) -> str:
        return _show(self.dims)


def shaped(dims: Iterable[Dim | int], dtype: Any) -> Shaped:
    return Shaped([dim if isinstance(dim, Dim) else Dim(dim) for dim in dims], to_dtype(dtype))


def watched(tensor: Meta, reads: list[int]) -> Shaped:
    """An operand whose sizes above 1 are added to `reads` when they are read. To compare two of them is no read."""
    dims = list(map(Dim, tensor.shape))
    for dim in dims:
        if dim._size > 1:
            dim._reads = reads
    return Shaped(dims, tensor.dtype)


def is_watched(dim: Dim) -> bool:
    return dim._reads is not None


def unjoined(tensor: Shaped) -> Shaped:
    """A tensor of the same sizes, with factors of its own."""
    dims = [Dim(dim._size) for dim in tensor.dims]
    for new, old in zip(dims, tensor.dims):
        new._reads = old._reads
    return Shaped(dims, tensor.dtype)


def _show(dims: Iterable[Dim]) -> str:
    return show_shape(dim._size for dim in dims)


def flatten(nested: Iterable[Any]) -> Iterator[Any]:
    for item in nested:
        if isinstance(item, (list, tuple)):
            yield from item
        else:
            yield item


class Dims:
    """An op's results, and what splitting each dimension means for it.

    whole        cannot be split
    reduced      may be split; the results that lack it are then partial, of kind `reduction`
    aware        may be split, but the op needs the global size or offset: its partitioner or body takes over
    cooperative  the same, and the ranks also exchange partial results
    free         may be split although no operand, or no result, has it
    linear       groups of operands: if all of one group are partial sums, so is the result
    commutes     the kinds of partial value for which `linear` holds
    """

    def __init__(
        self,
        *results: Shaped | Sequence[Shaped | None] | None,
        whole: Iterable[Dim] = (),
        reduced: Iterable[Dim] = (),
        reduction: str = "sum",
        aware: Iterable[Dim] = (),
        cooperative: Iterable[Dim] = (),
        free: Iterable[Dim] = (),
        linear: Iterable[Sequence[Shaped]] = (),
        commutes: Sequence[str] = ("sum",),
    ) -> None:
        self.results = results
        self.linear: list[Sequence[Shaped]] = list(linear)
        self.commutes = tuple(commutes)
        reduced = list(reduced)
        self.pending = {result: [(dim, reduction) for dim in reduced] for result in flatten(results) if result}
        marked = [(whole, "whole"), (reduced, "free"), (free, "free"), (aware, "aware"), (cooperative, "cooperative")]
        for dims, mark in marked:
            for dim in dims:
                dim.mark(mark)


def same(*dims: Dim) -> Dim:
    """Require equal sizes, and split alike."""
    known = next((dim for dim in dims if dim._size != DYNAMIC), dims[0])
    for dim in dims:
        # To compare an operand's size with a number is to read it.
        is_equal = dim._size == known._size if dim._reads is known._reads else dim.size == known.size
        if not is_equal and dim._size != DYNAMIC:
            raise ShapeError(f"sizes {known.size} and {dim.size} must be equal")
        known.join(dim)
    return known


def same_dims(*tensors: Shaped | None) -> list[Dim]:
    """Require equal shapes of the tensors that are present."""
    present = [tensor for tensor in tensors if tensor is not None]
    try:
        return [same(*dims) for dims in zip(*(tensor.dims for tensor in present), strict=True)]
    except (ValueError, ShapeError):
        raise ShapeError(f"shapes {' and '.join(map(str, present))} must be equal") from None


def same_dtype(*tensors: Shaped | None) -> np.dtype:
    dtypes = list(dict.fromkeys(tensor.dtype for tensor in tensors if tensor is not None))
    if len(dtypes) != 1:
        raise ShapeError(f"dtypes {' and '.join(map(str, dtypes))} must be equal")
    return dtypes[0]


def broadcast(*shapes: Sequence[Dim]) -> list[Dim]:
    """NumPy's broadcasting. A dynamic size is taken not to be a stretched 1; sharded programs check that."""
    result: list[Dim] = []
    for position in range(-max(map(len, shapes)), 0):
        column = [shape[position] for shape in shapes if len(shape) >= -position]
        real = [dim for dim in column if dim._size != 1] or column
        try:
            result.append(same(*real))
        except ShapeError:
            listed = " and ".join(map(_show, shapes))
            raise ShapeError(f"shapes {listed} do not broadcast") from None
        if len(real) > 1 and any(dim._size == DYNAMIC for dim in real):
            real[0].mark("assumed")
    return result


def axis_of(axis: int, ndim: int) -> int:
    """A non-negative axis. As in Paddle, a scalar has axis 0."""
    if not -max(ndim, 1) <= axis < max(ndim, 1):
        raise ShapeError(f"axis {axis} is out of range for {ndim} dimensions")
    return axis % max(ndim, 1)


def axes_of(axes: Sequence[int], ndim: int) -> tuple[int, ...]:
    """Sorted non-negative axes; none means all."""
    if not axes or not ndim:
        return tuple(range(ndim))
    return tuple(sorted({axis_of(axis, ndim) for axis in axes}))


def replaced(dims: Sequence[Dim], axis: int, *new: Dim | int) -> list[Dim | int]:
    axis = axis_of(axis, len(dims))
    return [*dims[:axis], *new, *dims[axis + 1 :]]


def regroup(source: Sequence[Dim], target: Sequence[Dim]) -> None:
    """Relate two shapes of the same elements. Where dimensions merge or part, only the leading one can split."""
    left = [dim for dim in source if dim.size != 1]
    right = [dim for dim in target if dim.size != 1]
    if any(dim.size == 0 for dim in (*left, *right)):
        return
    # Static groups are peeled from both ends, so that they are found on either side of a dynamic size.
    for from_back in (False, True):
        while leading := _peel_group(left, right, from_back):
            old, new = leading
            old.join(new, divides=0 if old.size == new.size else math.gcd(old.size, new.size))
    if len(left) == len(right) == 1:
        left[0].join(right[0])


def _peel_group(left: list[Dim], right: list[Dim], from_back: bool) -> tuple[Dim, Dim] | None:
    """Remove the shortest runs of equal product from one end of both lists, and give their leading dims."""
    counts = [0, 0]
    products = [1, 1]
    while 0 in counts or products[0] != products[1]:
        smaller = 1 if products[1] < products[0] else 0
        dims = (left, right)[smaller]
        taken = counts[smaller]
        if taken == len(dims):
            return None
        size = dims[-1 - taken if from_back else taken].size
        if size == DYNAMIC:
            return None
        counts[smaller] += 1
        products[smaller] *= size
    left_run, right_run = (slice(-count, None) if from_back else slice(count) for count in counts)
    leading = left[left_run][0], right[right_run][0]
    del left[left_run], right[right_run]
    return leading
