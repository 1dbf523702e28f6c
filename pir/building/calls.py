"""Add any op at the insertion point, and get `Value`s back."""

from collections.abc import Sequence
from typing import Any

from numpy.typing import ArrayLike

from ...dialects.define.definition import OPS, Op
from ...dialects.errors import suggest
from ..errors import NotFoundError
from ..objects.graph import Program, Value
from ..objects.handles import users_line
from ..objects.types import Type
from . import indexing
from .builder import CursorBuilder
from .methods import as_symbols, as_values


class ProgramBuilder(CursorBuilder):
    """A builder that also knows its program, and so its weights."""

    @property
    def program(self) -> Program:
        return Program.from_module(self.module)


def builder() -> ProgramBuilder:
    """Within `with builder():`, `pirkit.dialects.pd` builds at the insertion point. `wrap` turns its results back."""
    return ProgramBuilder()


def wrap(made: Any) -> Any:
    """`Value`s for a builder's symbols, in the same lists and tuples. An absent one is a fake value."""
    return as_values(Value, made)


def find_op(name: str) -> Op:
    """By Paddle's name, with or without `pd_op.`, or the `_` of an op that Paddle has only in place."""
    full = name if "." in name else f"pd_op.{name}"
    if (found := OPS.get(full)) is None and not ((found := OPS.get(full.removesuffix("_"))) and found.in_place):
        short = [known.removeprefix("pd_op.") for known in OPS]
        raise NotFoundError(f"{users_line()}: there is no op {name}{suggest(name.removeprefix('pd_op.'), short)}")
    return found


def apply(op: Op | str, /, *args: Any, result_types: Sequence[Type] | None = None, **keywords: Any) -> Any:
    """Add any op. Its operands come first, then its attributes; each by position or by name.

    Gives a value, a list for a result that is one, or a tuple for several results. `result_types` is needed only where
    a value supplies an attribute and the shapes cannot be inferred.
    """
    op = op if isinstance(op, Op) else find_op(op)
    types = None if result_types is None else [type.attribute for type in result_types]
    with ProgramBuilder() as building:
        results = building.call(op, args, keywords, types)
    if not results:
        return None
    return wrap(results[0] if len(results) == 1 else tuple(results))


def setitem(x: Value, index: Any, new: Value | ArrayLike) -> Value:
    """A copy of `x` in which `x[index]` is `new`."""
    with ProgramBuilder() as building:
        return wrap(indexing.set_item(*as_symbols(building, [x, index, new])))
