"""An op with given operand types and attributes. All that follows from those is worked out once, here."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cache, lru_cache
from typing import TYPE_CHECKING, Any

from xdsl.ir import Attribute

from ..errors import ShapeError
from ..types import ABSENT, Meta
from .definition import AT_RUN_TIME, Op
from .dims import Dims, Shaped, flatten, shaped
from .inherit import gradient_dims
from .kinds import INTS
from .relation import Relation, freeze, keep_unexplained_whole
from .signature import call_by_name, parameter_names

if TYPE_CHECKING:
    from functools import cached_property

    from .bodies import Body
else:

    class cached_property:
        """Python 3.11's holds a lock for all instances. Threads would take two of them in either order, and hang."""

        def __init__(self, function: Any) -> None:
            self.function, self.__doc__ = function, function.__doc__

        def __get__(self, instance: Any, owner: Any = None) -> Any:
            if instance is None:
                return self
            return instance.__dict__.setdefault(self.function.__name__, self.function(instance))


OPERAND_SIZES, RESULT_SIZES = "operandSegmentSizes", "resultSegmentSizes"


class _Values:
    """Attribute values as a cache key that tells -0.0 from 0.0 and finds a NaN again."""

    __slots__ = ("key", "values")

    def __init__(self, values: dict[str, Any]) -> None:
        self.values, self.key = values, repr(list(values.values()))

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Values) and self.key == other.key


class Call:
    """`sizes` counts the tensors of each operand, then of each `Fed` attribute. `metas` lists them all, flat."""

    def __init__(self, op: Op, sizes: tuple[int, ...], metas: tuple[Meta, ...], values: _Values) -> None:
        self.op, self.sizes, self.metas, self._values = op, sizes, metas, values
        self.attributes: Mapping[str, Any] = values.values
        self.operand_count = sum(sizes[: len(op.operands)])
        for spec, entry in zip(op.operands, self.nest(metas)) if metas else ():
            for tensor in flatten([entry]):
                if tensor is not None and not spec.kind.accepts(tensor.dtype):
                    raise ShapeError(f"operand {spec.name} must be {spec.kind.description}, not {tensor}")

    @staticmethod
    def of(op: Op, operands: Sequence[Any], attributes: Mapping[str, Any], fed: Sequence[Sequence[Meta]] = ()) -> Call:
        """From a Meta, a list of them or None for each operand."""
        entries = [*operands, *(fed or [()] * len(op.fed))]
        sizes = tuple(len(e) if isinstance(e, (list, tuple)) else int(e is not None) for e in entries)
        return Call.flat(op, sizes, tuple(m for m in flatten(entries) if m is not None), attributes)

    @staticmethod
    def flat(op: Op, sizes: tuple[int, ...], metas: tuple[Meta, ...], attributes: Mapping[str, Any]) -> Call:
        return _intern(op, sizes, metas, _Values(op.complete(attributes)))

    def with_metas(self, metas: tuple[Meta, ...]) -> Call:
        return self if metas == self.metas else _intern(self.op, self.sizes, metas, self._values)

    def with_attributes(self, **changed: Any) -> Call:
        """The new values must be in canonical form."""
        return _intern(self.op, self.sizes, self.metas, _Values({**self.attributes, **changed}))

    def nest(self, flat: Sequence[Any]) -> list[Any]:
        """One entry for each operand: an item, a list of them, or None."""
        entries: list[Any] = []
        start = 0
        for spec, size in zip(self.op.operands, self.sizes):
            if spec.is_list and (size or not spec.optional):
                entries.append(list(flat[start : start + size]))
            else:
                entries.append(flat[start] if size else None)
            start += size
        return entries

    def fed(self, flat: Sequence[Any]) -> dict[str, list[Any]]:
        """The items that supply attributes at run time."""
        found: dict[str, list[Any]] = {}
        start = self.operand_count
        for spec, size in zip(self.op.fed, self.sizes[len(self.op.operands) :]):
            if size:
                found[spec.name] = list(flat[start : start + size])
            start += size
        return found

    def named(self, flat: Sequence[Any]) -> dict[str, Any]:
        return {spec.name: entry for spec, entry in zip(self.op.operands, self.nest(flat))}

    @cached_property
    def properties(self) -> dict[str, Attribute]:
        found = {
            spec.name: spec.kind.encode(value)
            for spec in self.op.attributes
            if (value := self.attributes[spec.name]) is not AT_RUN_TIME
        }
        if has_operand_segments(self.op):
            found[OPERAND_SIZES] = INTS.encode(self.sizes)
        return found

    @cached_property
    def is_in_place(self) -> bool:
        """Whether Paddle spells this call only as an op that overwrites its operands."""
        rule = self.op.in_place
        return bool(call_by_name(rule, dict(self.attributes)) if callable(rule) else rule)

    @cached_property
    def shape_only(self) -> frozenset[int]:
        """The operands whose data is never read."""
        kinds = [spec.kind for spec, size in zip(self.op.operands, self.sizes) for _ in range(size)]
        declared = frozenset(i for i, kind in enumerate(kinds) if kind.shape_only)
        return declared | self.body.unread if self.op.is_fused and self.body else declared

    @cached_property
    def body(self) -> Body | None:
        """The op written in other ops, if it has such a form and all its attributes are known."""
        from ..ir.bodies import trace_body

        known = self.operand_count == len(self.metas)
        return trace_body(self) if self.op.body_function and known else None

    @cached_property
    def relation(self) -> Relation | None:
        """None if the results' shapes depend on values that are known only at run time."""
        op = self.op
        if op.dims_function is None or op.is_fused:
            return self._relate()
        # Calls that differ only in what the relation does not read, such as a name, share it.
        read = repr([self.attributes.get(name) for name in parameter_names(op.dims_function)])
        shared = _shared_relation(op, op.dims_function, self.sizes, self.metas, read)
        if not shared:
            shared.append(self._relate())
        return shared[0]

    def _relate(self) -> Relation | None:
        operands = [shaped(m.shape, m.dtype) for m in self.metas]
        try:
            dims = self._dims(operands)
        except (IndexError, ValueError, ZeroDivisionError, KeyError, OverflowError) as error:
            shapes = ", ".join(map(str, self.metas))
            raise ShapeError(f"operands ({shapes}) do not fit the op or its attributes ({error})") from error
        if dims is None:
            return None
        for tensor in operands[self.operand_count :]:
            for dim in tensor.dims:
                dim.mark("whole")
        return freeze(operands, dims, self.shape_only)

    def _dims(self, operands: list[Shaped]) -> Dims | None:
        from .bodies import body_dims

        op, values = self.op, {**self.attributes, **self.named(operands)}
        source = op.dims_function or (op.forward and not op.is_fused and op.forward.dims_function or None)
        if source is None:
            return self.body and body_dims(self.body, operands)
        if any(values.get(name) is AT_RUN_TIME for name in parameter_names(source)):
            return None
        if op.dims_function is None:
            return gradient_dims(op, values)
        dims = call_by_name(op.dims_function, values)
        keep_unexplained_whole(operands, dims, (operands[i] for i in self.shape_only))
        return dims

    @cached_property
    def result_types(self) -> list[Attribute]:
        return [ABSENT if tensor is None else tensor.type for tensor in flatten(self.nested_results())]

    def nested_results(self) -> list[Any]:
        relation = self.relation
        if relation is None:
            raise ShapeError(f"the result types of {self.op.name} cannot be inferred")
        return nest_results(self.op, relation.result_sizes, relation.result_metas)


_intern = lru_cache(maxsize=1 << 16)(Call)


@lru_cache(maxsize=1 << 16)
def _shared_relation(*key: object) -> list[Relation | None]:
    return []


@cache
def has_operand_segments(op: Op) -> bool:
    return sum(spec.optional or spec.is_list for spec in op.operands) + len(op.fed) > 1


def has_result_segments(op: Op) -> bool:
    return sum(spec.is_list for spec in op.results) > 1


def nest_results(op: Op, sizes: Sequence[int], flat: Sequence[Any]) -> list[Any]:
    entries: list[Any] = []
    start = 0
    for spec, size in zip(op.results, sizes):
        entries.append(list(flat[start : start + size]) if spec.is_list else flat[start])
        start += size
    return entries
