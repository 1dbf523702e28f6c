"""Parameters and other state, with the argument order of `paddle.pir.core`."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from ..dialects.errors import ShapeError
from ..dialects.types import to_dtype
from .building import interface
from .initializer import Initializer
from .objects.graph import Value
from .objects.insertion import default_main_program, program_guard

__all__ = [
    "DataType",
    "create_parameter",
    "create_persistable_value",
    "default_main_program",
    "parameter",
    "program_guard",
]


class _DataType:
    def __getattr__(self, name: str) -> np.dtype:
        try:
            return to_dtype(name.lower())
        except ShapeError:
            raise AttributeError(f"there is no DataType.{name}") from None


DataType = _DataType()
"""Paddle's names of dtypes, as `DataType.FLOAT32`. Each is the NumPy dtype that a value's `dtype` gives."""


def create_parameter(
    dtype: DTypeLike,
    shape: Sequence[int],
    name: str | None = None,
    *,
    initializer: Initializer | ArrayLike,
    trainable: bool = True,
    need_clip: bool = True,
) -> Value:
    """As `pir.parameter`. Clipping leaves its gradient alone unless `need_clip` is true."""
    made = interface.parameter(name or None, tuple(shape), dtype, initializer, trainable=trainable)
    if not need_clip and (op := made.get_defining_op()):
        op.set_attr("need_clip", False)
    return made


def create_persistable_value(
    dtype: DTypeLike, shape: Sequence[int], name: str | None = None, *, initializer: Initializer | ArrayLike
) -> Value:
    """As `pir.state`."""
    return interface.state(name or None, tuple(shape), dtype, initializer)


def parameter(name: str) -> Value:
    """The current program's parameter of this name."""
    return default_main_program().get_parameter_value_by_name(name)
