"""What a program takes in and gives out: inputs, parameters, other state, constants and fetches."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from ...dialects.define.definition import Op, pd
from ...dialects.define.kinds import BOOLS
from ...dialects.errors import ShapeError
from ...dialects.types import DYNAMIC, show_shape
from ..initializer import Initializer, XavierUniform
from ..objects.graph import Value
from ..objects.handles import users_line
from ..objects.index import FETCH, READ
from ..objects.value import STOP_GRADIENT
from .calls import ProgramBuilder, wrap
from .operators import literal


def data(name: str, shape: Sequence[int | None], dtype: DTypeLike = "float32") -> Value:
    """An input. A size of -1 or None is known only when the program runs."""
    sizes = [DYNAMIC if size is None else size for size in shape] if isinstance(shape, Sequence) else shape
    with ProgramBuilder() as builder:
        builder.attributes[STOP_GRADIENT] = BOOLS.encode((True,))
        return wrap(pd.data(name=name, shape=sizes, dtype=dtype or "float32"))


def _state(
    op: Op, name: str | None, shape: Any, dtype: DTypeLike | None, initial: Initializer | ArrayLike, **attributes: bool
) -> Value:
    if isinstance(shape, np.ndarray):
        shape, dtype, initial = shape.shape, dtype or shape.dtype, shape
    with ProgramBuilder() as builder:
        program = builder.program
        name = builder.index.new_name(READ, f"{op.short_name}_") if name is None else name
        made = op(name=name, shape=shape, dtype=dtype or "float32", **attributes)
        if DYNAMIC in made.shape:
            raise ShapeError(f"{users_line()}: {name!r} needs every size, but is {show_shape(made.shape)}")
        if callable(initial):
            # Seeded by name, so that the values depend neither on the order of building nor on the process.
            initial = initial(made.shape, np.random.default_rng([program.random_seed, *name.encode()]))
        try:
            array = np.array(initial, made.dtype)
        except (TypeError, ValueError, OverflowError) as error:
            raise ShapeError(f"{users_line()}: the initial value of {name!r} is no {made.dtype}: {error}") from None
        if array.shape not in ((), made.shape):
            shapes = f"is {show_shape(made.shape)}, but its initial value is {show_shape(array.shape)}"
            raise ShapeError(f"{users_line()}: {name!r} {shapes}")
        program.weights[name] = array if array.shape == made.shape else np.full(made.shape, array)
    found: Value = wrap(made)
    found.stop_gradient = not attributes.get("trainable")
    return found


def parameter(
    name: str | None,
    shape: Sequence[int] | np.ndarray,
    dtype: DTypeLike | None = None,
    initializer: Initializer | ArrayLike | None = None,
    *,
    trainable: bool = True,
) -> Value:
    """A parameter, whose initial value goes to the program's `weights`.

    An array in place of `shape` is that value. Otherwise `initializer` gives it: a number, an array, or one of
    `pir.initializer`, by default `XavierUniform`.
    """
    if isinstance(shape, np.ndarray) and initializer is not None:
        raise ShapeError(f"{users_line()}: parameter {name!r} has both an array and an initializer")
    initial = XavierUniform() if initializer is None else initializer
    return _state(pd.parameter, name, shape, dtype, initial, trainable=trainable)


def state(
    name: str | None,
    shape: Sequence[int] | np.ndarray,
    dtype: DTypeLike | None = None,
    initializer: Initializer | ArrayLike = 0,
) -> Value:
    """State that is not a parameter, such as a counter or a running mean. `ops.write_back` updates it."""
    return _state(pd.data, name, shape, dtype, initializer, persistable=True)


def constant(array: ArrayLike, dtype: DTypeLike | None = None) -> Value:
    """A tensor that is stored in the program itself. Python's floats are float32 unless `dtype` says otherwise."""
    with ProgramBuilder():
        return wrap(literal(array, dtype))


def fetch(x: Value, name: str | None = None) -> str:
    """Make a value a result of the program. Gives its name, by default `out0`, `out1` and so on."""
    with ProgramBuilder() as builder:
        name = builder.index.new_name(FETCH, "out") if name is None else name
        pd.fetch(x, name=name, col=builder.index.next_column)
    return name
