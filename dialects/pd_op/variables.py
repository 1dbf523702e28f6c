"""A program's inputs, state and results.

State is read as it was when the step began, and a write-back takes effect when the step ends. So no other op
has an effect, and ops may run in any order that their operands allow.
"""

from collections.abc import Sequence
from typing import NoReturn

from ..define.definition import op
from ..define.dims import Dims, Shaped, shaped
from ..define.kinds import Doubles, DType, IntArray, Own, Place, Tensor
from ..derivation import OpsText
from ..errors import PirkitError


def _needs_engine() -> NoReturn:
    raise PirkitError("inputs, state and fetches exist only in a running program")


@op(effect=True)
def data(
    *,
    name: str,
    shape: IntArray,
    dtype: DType,
    place: Place = "undefined",
    persistable: Own[bool] = False,
    initial: Own[Doubles] = (),
    initial_from: Own[str] = "",
    derivation: Own[OpsText] = "",
) -> Tensor:
    """An input, or, if persistable, state that is not a parameter.

    State that a pass adds is in no weights file. It starts filled with `initial`, as a copy of `initial_from`,
    or as what the ops of `derivation` compute from other state.
    """
    _needs_engine()


@op(effect=True)
def parameter(
    *,
    name: str,
    shape: IntArray,
    dtype: DType,
    trainable: bool = True,
    need_clip: bool = True,
    is_distributed: bool = False,
    is_parameter: bool = True,
) -> Tensor:
    """Paddle's `builtin.parameter`."""
    _needs_engine()


@data.dims
@parameter.dims
def _(*, shape: Sequence[int], dtype: str) -> Dims:
    out = shaped(shape, dtype)
    return Dims(out, free=out.dims)


@op(results="", effect=True)
def fetch(x: Tensor, *, name: str, col: int = 0) -> None:
    _needs_engine()


@op(results="", effect=True)
def write_back(x: Tensor, *, name: str, is_parameter: bool = False) -> None:
    """Store state: what Paddle's in-place ops, `builtin.set_parameter` and `builtin.shadow_output` do."""
    _needs_engine()


@fetch.dims
@write_back.dims
def _(x: Shaped) -> Dims:
    return Dims(free=x.dims)
