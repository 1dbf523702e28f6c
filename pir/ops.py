"""Every op as a function on values: `ops.matmul(x, w, transpose_y=True)`. Ops that a user defines appear too.

The functions are made on first use, from the ops' definitions. `ops.pyi` has their signatures, for editors.
"""

from collections.abc import Callable
from typing import Any

from ..dialects.define.definition import OPS
from .building.calls import apply, find_op
from .errors import NotFoundError


def __getattr__(name: str) -> Callable[..., Any]:
    from .building.signatures import signature

    if name.startswith("_"):
        raise AttributeError(name)
    try:
        op = find_op(name)
    except NotFoundError as error:
        raise AttributeError(str(error)) from None

    def function(*args: Any, **keywords: Any) -> Any:
        return apply(op, *args, **keywords)

    function.__name__ = function.__qualname__ = name
    function.__doc__, function.__signature__ = op.__doc__, signature(op)  # pyright: ignore[reportFunctionMemberAccess]
    globals()[name] = function
    return function


def __dir__() -> list[str]:
    return [op.short_name for name, op in OPS.items() if name.startswith("pd_op.")]
