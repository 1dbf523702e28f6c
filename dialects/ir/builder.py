"""Build IR by calling ops: inside `with Builder(...)`, `pd.matmul(x, w) + b` adds two ops."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
from xdsl.ir import Attribute, Block, Operation, SSAValue

from ..define.call import Call, flatten_with_sizes, nest_results
from ..define.definition import AT_RUN_TIME, Op, active_builder, map_tensors, pd
from ..define.dims import flatten
from ..errors import ShapeError
from ..types import is_absent, is_float, meta_of, metas_of
from .operation import DefinedOp
from .xdsl_internals import append, insert_before

LAYER_PATH = "struct_name"
ON = "on"
"""The sub-mesh that an op runs on."""
JOB = "job"
"""The job of a pipeline that an op belongs to, while the jobs are inlined."""
INHERITED = (LAYER_PATH, "op_role", "chunk_id", "op_device", ON, JOB)


class Symbol:
    """A value in the IR, with the arithmetic of an array."""

    __slots__ = ("value",)
    __array_ufunc__ = None

    def __init__(self, value: SSAValue) -> None:
        self.value = value

    @property
    def shape(self) -> tuple[int, ...]:
        return meta_of(self.value).shape

    @property
    def dtype(self) -> np.dtype:
        return meta_of(self.value).dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __repr__(self) -> str:
        return f"Symbol({self.value.type})"

    def _tensor(self, other: Any) -> Any:
        return other if isinstance(other, Symbol | SSAValue) else pd.full(shape=(), value=other, dtype=self.dtype)

    def _is_factor(self, other: Any) -> bool:
        return isinstance(other, int | float) and is_float(self.dtype)

    def __add__(self, other: Any) -> Symbol:
        if self._is_factor(other):
            return pd.scale(self, bias=other)
        return pd.add(self, self._tensor(other))

    def __mul__(self, other: Any) -> Symbol:
        return pd.scale(self, scale=other) if self._is_factor(other) else pd.multiply(self, self._tensor(other))

    __radd__, __rmul__ = __add__, __mul__

    def __sub__(self, other: Any) -> Symbol:
        return pd.subtract(self, self._tensor(other))

    def __rsub__(self, other: Any) -> Symbol:
        return pd.subtract(self._tensor(other), self)

    def __truediv__(self, other: Any) -> Symbol:
        return pd.divide(self, self._tensor(other))

    def __rtruediv__(self, other: Any) -> Symbol:
        return pd.divide(self._tensor(other), self)

    def __neg__(self) -> Symbol:
        return pd.scale(self, scale=-1.0)

    def __matmul__(self, other: Any) -> Symbol:
        return pd.matmul(self, other)

    def __pow__(self, other: Any) -> Symbol:
        return pd.pow(self, y=other) if isinstance(other, int | float) else pd.elementwise_pow(self, other)


_VALUES = (Symbol, SSAValue)
_NUMBERS = {int, float, type(None)}


def value_of(tensor: Any) -> SSAValue:
    if isinstance(tensor, Symbol):
        return tensor.value
    if isinstance(tensor, SSAValue):
        return tensor
    raise ShapeError(f"expected a value of the program, got {type(tensor).__name__}")


def symbols(entries: Sequence[Any]) -> list[Any]:
    return map_tensors(lambda value: None if is_absent(value) else Symbol(value), entries)


def named_symbols(op: DefinedOp) -> dict[str, Any]:
    """An op's attributes and operands by name; an attribute that is computed at run time is its symbols."""
    operands = [Symbol(value) for value in op.operands]
    return {**op.call.attributes, **op.call.fed(operands), **op.call.named(operands)}


class Builder:
    """Adds ops before an op, at the end of a block, or, given neither, only to its list `ops`.

    New ops take their location, layer path and role from the op `like`, by default the one that they go before.
    """

    def __init__(self, at: Operation | Block | None = None, *, like: Operation | None = None) -> None:
        self.at = at
        self.ops: list[Operation] = []
        self.attributes: dict[str, Attribute] = {}
        self.location: Any = None
        model = like or at
        if isinstance(model, Operation):
            self.imitate(model)

    def imitate(self, op: Operation) -> None:
        self.attributes = {}
        marks = op.attributes
        for key in INHERITED:
            if key in marks:
                self.attributes[key] = marks[key]
        self.location = op.location

    def __enter__(self) -> Self:
        self._token = active_builder.set(self)
        return self

    def __exit__(self, *exception: object) -> None:
        active_builder.reset(self._token)

    def insert(self, op: Operation) -> None:
        self.ops.append(op)
        if isinstance(self.at, Block):
            append(self.at, op)
        elif self.at is not None and self.at.parent is not None:
            insert_before(self.at.parent, op, self.at)

    def add(self, call: Call, operands: Sequence[SSAValue], result_type: Attribute) -> SSAValue:
        """Add an op of one result whose call is at hand, so that nothing is left to bind, convert or infer."""
        made = call.op.cls.from_call(call, operands, [result_type], (), self.attributes, self.location)
        self.insert(made)
        (result,) = made.results
        return result

    def apply(
        self, op: Op, operands: Sequence[Any], attributes: Mapping[str, Any], types: Sequence[Attribute] | None = None
    ) -> list[Any]:
        """Add an op, and give a Symbol, a list or None for each result. `types` overrides the inferred types."""
        attributes, fed = self._split_fed(op, attributes) if op.fed else (attributes, [])
        try:
            sizes, tensors = flatten_with_sizes([*operands, *fed])
            values = list(map(value_of, tensors))
            call = Call.flat(op, sizes, metas_of(values), attributes)
            relation = call.relation
            if types is None:
                types = call.result_types
        except ShapeError as error:
            raise ShapeError(f"{op.name}: {error}") from None
        if relation is None:
            result_sizes = [len(types) if spec.is_list else 1 for spec in op.results]
        else:
            result_sizes = relation.result_sizes
        made = op.cls.from_call(call, values, types, result_sizes, self.attributes, self.location)
        self.insert(made)
        results: list[Any] = []
        for result in made.results:
            results.append(None if is_absent(result) else Symbol(result))
        return nest_results(op, result_sizes, results) if op.has_list_result else results

    def _split_fed(self, op: Op, attributes: Mapping[str, Any]) -> tuple[dict[str, Any], list[list[SSAValue]]]:
        """A `Fed` attribute that holds a value of the program becomes operands. Gives the rest, and those operands."""
        constant = dict(attributes)
        fed: list[list[SSAValue]] = []
        for spec in op.fed:
            given = attributes.get(spec.name)
            items = given if isinstance(given, (list, tuple)) else [given]
            if not _NUMBERS.issuperset(map(type, items)) and any(isinstance(item, _VALUES) for item in flatten(items)):
                constant[spec.name] = AT_RUN_TIME
                fed.append([self._as_value(item) for item in flatten(items)])
            else:
                fed.append([])
        return constant, fed

    def _as_value(self, item: Any) -> SSAValue:
        if not isinstance(item, Symbol | SSAValue):
            (item,) = self.apply(pd.full, [], {"shape": (), "value": item, "dtype": "int64"})
        return value_of(item)

    def discard(self) -> None:
        """Undo: remove every op that this builder added."""
        for op in reversed(self.ops):
            if op.parent is not None:
                op.detach()
            op.erase()
        self.ops.clear()


def producer(tensor: Symbol, definition: Op) -> dict[str, Any] | None:
    """The operands and attributes of the op that made a tensor, if it is this op with constant attributes."""
    op = tensor.value.owner
    if isinstance(op, DefinedOp) and op.DEFINITION is definition and op.call.operand_count == len(op.operands):
        return named_symbols(op)
    return None
