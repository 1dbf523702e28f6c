"""Tensor types as interned Python values, so that tables can be keyed by identity."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from operator import attrgetter
from typing import Any, cast

import numpy as np
from xdsl.dialects import builtin
from xdsl.ir import Attribute, SSAValue

from .caching import CACHE_SIZE, cached_property, interned
from .errors import ShapeError, suggest
from .unchecked import tensor_type

DYNAMIC = -1
"""A size that is known only when the program runs."""

ABSENT = builtin.NoneType()
"""The type of a result that the op does not produce."""

_UNSIGNED = builtin.Signedness.UNSIGNED
_ELEMENTS: dict[str, Attribute] = {
    "bool": builtin.i1,
    **{f"int{bits}": builtin.IntegerType(bits) for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": builtin.IntegerType(bits, _UNSIGNED) for bits in (8, 16, 32, 64)},
    "float16": builtin.Float16Type(),
    "bfloat16": builtin.BFloat16Type(),
    "float32": builtin.f32,
    "float64": builtin.f64,
    "complex64": builtin.ComplexType(builtin.f32),
    "complex128": builtin.ComplexType(builtin.f64),
}
_ELEMENT_NAMES = {element: name for name, element in _ELEMENTS.items()}


def to_dtype(dtype: Any) -> np.dtype:
    return _named(dtype if isinstance(dtype, str) else _name(np.dtype(dtype)))


@lru_cache(maxsize=64)
def _name(dtype: np.dtype) -> str:
    return dtype.name  # NumPy works this out in Python each time


@lru_cache(maxsize=64)
def _named(name: str) -> np.dtype:
    if name not in _ELEMENTS:
        raise ShapeError(f"unsupported dtype {name!r}{suggest(name, _ELEMENTS)}")
    if name == "bfloat16":
        import ml_dtypes  # only now: most programs have no bfloat16

        return np.dtype(ml_dtypes.bfloat16)
    return np.dtype(name)


def dtype_name(dtype: Any) -> str:
    return _name(to_dtype(dtype))


def is_bfloat16(dtype: np.dtype) -> bool:
    return dtype.type.__name__ == "bfloat16"


def is_half(dtype: np.dtype | None) -> bool:
    return dtype is not None and dtype.type.__name__ in ("float16", "bfloat16")


def is_float(dtype: np.dtype) -> bool:
    return dtype.kind in "fc" or is_bfloat16(dtype)


def finfo(dtype: Any) -> np.finfo:
    """NumPy's, and for bfloat16 too."""
    if is_bfloat16(found := to_dtype(dtype)):
        import ml_dtypes

        return ml_dtypes.finfo(found)
    return np.finfo(found)


def wide(dtype: np.dtype) -> np.dtype:
    """The dtype in which sums and statistics of `dtype` are held."""
    return np.dtype("float32") if is_half(dtype) else dtype


def product(sizes: Iterable[int]) -> int:
    sizes = tuple(sizes)
    return DYNAMIC if DYNAMIC in sizes and 0 not in sizes else abs(math.prod(sizes))


def show_shape(shape: Iterable[int]) -> str:
    return "x".join(["?" if size == DYNAMIC else str(size) for size in shape]) or "scalar"


@dataclass(frozen=True, eq=False, repr=False)
class Meta:
    """A tensor's shape and dtype. Made by `meta`, so equal ones are the same object."""

    shape: tuple[int, ...]
    dtype: np.dtype
    type: Attribute

    @cached_property
    def text(self) -> str:
        return str(self.type)

    @cached_property
    def spelling(self) -> tuple[str, str]:
        """Of the shape and of the dtype, as reports show them."""
        return show_shape(self.shape), dtype_name(self.dtype)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @cached_property
    def is_static(self) -> bool:
        return DYNAMIC not in self.shape

    def admits(self, shape: tuple[int, ...], dtype: np.dtype) -> bool:
        """Whether one tensor can have both this type and the given one."""
        if dtype != self.dtype or len(shape) != len(self.shape):
            return False
        return shape == self.shape or all(a == b or DYNAMIC in (a, b) for a, b in zip(shape, self.shape))

    def __repr__(self) -> str:
        return self.text


def meta(shape: Iterable[int], dtype: Any) -> Meta:
    return _meta_as_spelled(tuple(shape), dtype)


@lru_cache(maxsize=CACHE_SIZE)
def _meta_as_spelled(shape: tuple[int, ...], dtype: Any) -> Meta:
    return _unique_meta(tuple(map(int, shape)), to_dtype(dtype))


@interned
def _unique_meta(shape: tuple[int, ...], dtype: np.dtype) -> Meta:
    if shape and not DYNAMIC <= min(shape) <= max(shape) < 2**63:
        raise ShapeError(f"{list(shape)} is not a shape")
    dims = [builtin.DYNAMIC_INDEX if size == DYNAMIC else size for size in shape]
    tensor = tensor_type(_ELEMENTS[_name(dtype)], dims)
    made = Meta(shape, dtype, tensor)
    object.__setattr__(tensor, "meta", made)
    return made


def meta_of_type(type: Attribute) -> Meta | None:
    """None for anything but a dense tensor. The answer is kept on the type, which is immutable."""
    found = type.__dict__.get("meta")
    if found is None and isinstance(type, builtin.TensorType):
        tensor = cast(builtin.TensorType[Attribute], type)
        if (name := _ELEMENT_NAMES.get(tensor.element_type)) is not None:
            shape = [DYNAMIC if size == builtin.DYNAMIC_INDEX else size for size in tensor.get_shape()]
            found = meta(shape, name)
            object.__setattr__(tensor, "meta", found)
    return found


def meta_of(value: SSAValue) -> Meta:
    found = value.type.__dict__.get("meta") or meta_of_type(value.type)
    if found is None:
        raise ShapeError(f"expected a tensor, got a value of type {value.type}")
    return found


_known_meta = attrgetter("type.meta")


def metas_of(values: Sequence[SSAValue]) -> tuple[Meta, ...]:
    try:
        return tuple(map(_known_meta, values))
    except AttributeError:  # a type that is seen for the first time, or is no tensor
        return tuple(map(meta_of, values))


def is_absent(value: SSAValue) -> bool:
    return type(value.type) is builtin.NoneType


def as_stored(tensor: np.ndarray, wanted: np.dtype) -> np.ndarray:
    """Paddle hands out bfloat16 as uint16, so that is what uint16 means where a float is wanted."""
    tensor = np.asarray(tensor)
    return tensor.view(to_dtype("bfloat16")) if tensor.dtype == np.uint16 and is_float(wanted) else tensor
