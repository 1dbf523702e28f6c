"""An op with given operand types and attributes. All that follows from those is worked out once, here."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any

from xdsl.ir import Attribute

from ..caching import CACHE_SIZE, ByText, by_text, cached_property, interned
from ..errors import ShapeError
from ..types import ABSENT, Meta
from .bodies import Body, body_dims
from .definition import AT_RUN_TIME, Op
from .dims import Dims, Shaped, watched
from .inherit import gradient_dims
from .kinds import INTS
from .relation import Relation, freeze, keep_unexplained_whole
from .signature import OperandSpec, call_by_name, parameter_names
from .templates import Template, size_pattern

OPERAND_SIZES = "operandSegmentSizes"
RESULT_SIZES = "resultSegmentSizes"


def _as_key(attributes: Mapping[str, Any]) -> ByText:
    return by_text(attributes, repr(list(attributes.values())))


@lru_cache(maxsize=CACHE_SIZE)
def _defaults(op: Op) -> ByText:
    return _as_key(op.complete({}))


class Call:
    """`sizes` counts the tensors of each operand, then of each `Fed` attribute. `metas` lists them all, flat."""

    def __init__(self, op: Op, sizes: tuple[int, ...], metas: tuple[Meta, ...], attributes: Mapping[str, Any]) -> None:
        self.op = op
        self.sizes = sizes
        self.metas = metas
        self.attributes = attributes
        self.operand_count = sum(sizes[: len(op.operands)])
        for spec, tensor in zip(_operand_specs(op, sizes), metas):
            if not spec.kind.accepts(tensor.dtype):
                raise ShapeError(f"operand {spec.name} must be {spec.kind.description}, not {tensor}")

    @staticmethod
    def of(op: Op, operands: Sequence[Any], attributes: Mapping[str, Any], fed: Sequence[Sequence[Meta]] = ()) -> Call:
        """From a Meta, a list of them or None for each operand."""
        fed = fed or [()] * len(op.fed)
        sizes, metas = flatten_with_sizes([*operands, *fed])
        return Call.flat(op, sizes, tuple(metas), attributes)

    @staticmethod
    def flat(op: Op, sizes: tuple[int, ...], metas: tuple[Meta, ...], attributes: Mapping[str, Any]) -> Call:
        if not attributes:
            return _intern(op, sizes, metas, _defaults(op))
        return _call(op, sizes, metas, op.complete(attributes))

    def with_metas(self, metas: tuple[Meta, ...]) -> Call:
        if metas == self.metas:
            return self
        if self.op.is_named:
            return Call(self.op, self.sizes, metas, self.attributes)
        return _intern(self.op, self.sizes, metas, self._key)

    def with_attributes(self, **changed: Any) -> Call:
        """The new values must be in canonical form."""
        return _call(self.op, self.sizes, self.metas, {**self.attributes, **changed})

    def without_keys(self) -> Call:
        """Each layer's random op has its own key, on which no shape, split or cost depends."""
        keys = [name for name in self.op.random_keys if self.attributes[name]]
        return self.with_attributes(**dict.fromkeys(keys, 0)) if keys else self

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
        fed_sizes = self.sizes[len(self.op.operands) :]
        for spec, size in zip(self.op.fed, fed_sizes):
            if size:
                found[spec.name] = list(flat[start : start + size])
            start += size
        return found

    def named(self, flat: Sequence[Any]) -> dict[str, Any]:
        return {spec.name: entry for spec, entry in zip(self.op.operands, self.nest(flat))}

    @cached_property
    def _key(self) -> ByText:
        return _as_key(self.attributes)

    @cached_property
    def properties(self) -> dict[str, Attribute]:
        return _properties(self.op, self.sizes, self._key)

    @cached_property
    def is_in_place(self) -> bool:
        """Whether Paddle spells this call only as an op that overwrites its operands."""
        rule = self.op.in_place
        return bool(call_by_name(rule, dict(self.attributes)) if callable(rule) else rule)

    @cached_property
    def shape_only(self) -> frozenset[int]:
        """The operands whose data is read neither here nor by Paddle's kernel."""
        declared = _declared_shape_only(self.op, self.sizes)
        if self.op.is_fused and (body := self.without_keys().body):
            return declared | (body.unread - self._read_by_kernel())
        return declared

    @cached_property
    def static_shape_only(self) -> frozenset[int]:
        return self.shape_only and frozenset(index for index in self.shape_only if self.metas[index].is_static)

    def _read_by_kernel(self) -> set[int]:
        if self.op.kernel_reads is None:
            return set()
        index_of = self.named(range(self.operand_count))
        return {index_of[name] for name in parameter_names(self.op.kernel_reads) if index_of[name] is not None}

    @cached_property
    def body(self) -> Body | None:
        """The op written in other ops, if it has such a form and all its attributes are known."""
        has_fed_attributes = self.operand_count != len(self.metas)
        if self.op.body_function is None or has_fed_attributes:
            return None
        return self.op._ir.trace_body(self)

    @cached_property
    def relation(self) -> Relation | None:
        """None if the results' shapes depend on values that are known only at run time."""
        op = self.op
        if op.random_keys and (keyless := self.without_keys()) is not self:
            return keyless.relation
        source = self._dims_source()
        if source is None or op.is_fused:  # a body sees the sizes
            return self._relate([])
        # Calls that differ only in what the relation does not read, such as a name, share it.
        read = self._key if op.dims_function is None else tuple(map(self.attributes.get, parameter_names(source)))
        pattern, sizes = (self.metas, []) if op.is_named else size_pattern(self.metas)
        shared = _shared_template(op, source, self.sizes, pattern, read)
        return shared[0].filled(self.metas, sizes) if shared else self._relate(shared)

    def _relate(self, templates: list[Template]) -> Relation | None:
        """Adds to `templates` if the relation holds for other sizes too."""
        reads: list[int] = []
        operands = [watched(tensor, reads) for tensor in self.metas]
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
        depends_on_sizes = bool(reads)
        relation = freeze(operands, dims, self.shape_only)
        if not depends_on_sizes:
            templates.append(Template.of(relation, dims))
        return relation

    def _dims_source(self) -> Callable[..., Dims] | None:
        op = self.op
        if op.dims_function is None and op.forward is not None and not op.is_fused:
            return op.forward.dims_function
        return op.dims_function

    def _dims(self, operands: list[Shaped]) -> Dims | None:
        """From the op's own relation, or else from its forward op's, or else from its body."""
        op = self.op
        source = self._dims_source()
        if source is None:
            return None if self.body is None else self._dims_of_body(self.body, operands)

        values = {**self.attributes, **self.named(operands)}
        for name in parameter_names(source):
            # A relation can do without the attributes whose default is AT_RUN_TIME.
            if values.get(name) is AT_RUN_TIME and (source.__kwdefaults__ or {}).get(name) is not AT_RUN_TIME:
                return None
        if op.dims_function is None:
            return gradient_dims(op, values)
        dims = call_by_name(op.dims_function, values)
        keep_unexplained_whole(operands, dims, shape_only=[operands[index] for index in self.shape_only])
        return dims

    def _dims_of_body(self, body: Body, operands: list[Shaped]) -> Dims:
        dims = body_dims(body, operands)
        if self.op.kernel_reads is None:
            return dims
        call_by_name(self.op.kernel_reads, self.named(operands))
        known = {dim.factor for index, tensor in enumerate(operands) if index not in body.unread for dim in tensor.dims}
        for index in self._read_by_kernel():
            for dim in operands[index].dims:
                if dim.factor not in known:
                    dim.mark("whole")
        return dims

    @cached_property
    def result_types(self) -> list[Attribute]:
        return [ABSENT if tensor is None else tensor.type for tensor in self._known_relation().result_metas]

    def _known_relation(self) -> Relation:
        if self.relation is None:
            raise ShapeError(f"the result types of {self.op.name} cannot be inferred")
        return self.relation

    def nested_results(self) -> list[Any]:
        relation = self._known_relation()
        return nest_results(self.op, relation.result_sizes, relation.result_metas)


@interned
def _intern(op: Op, sizes: tuple[int, ...], metas: tuple[Meta, ...], key: ByText) -> Call:
    call = Call(op, sizes, metas, key.value)
    call._key = key
    return call


def _call(op: Op, sizes: tuple[int, ...], metas: tuple[Meta, ...], attributes: Mapping[str, Any]) -> Call:
    """No two ops of a program have one name, so the calls of those are not worth sharing."""
    return Call(op, sizes, metas, attributes) if op.is_named else _intern(op, sizes, metas, _as_key(attributes))


@lru_cache(maxsize=CACHE_SIZE)
def _properties(op: Op, sizes: tuple[int, ...], attributes: ByText) -> dict[str, Attribute]:
    found: dict[str, Attribute] = {}
    for spec in op.attributes:
        value = attributes.value[spec.name]
        if value is not AT_RUN_TIME:
            found[spec.name] = spec.kind.encode(value)
    if has_operand_segments(op):
        found[OPERAND_SIZES] = INTS.encode(sizes)
    return found


@lru_cache(maxsize=CACHE_SIZE)
def _operand_specs(op: Op, sizes: tuple[int, ...]) -> list[OperandSpec]:
    """For each tensor, the operand that it is, or is in."""
    return [spec for spec, size in zip(op.operands, sizes) for _ in range(size)]


@lru_cache(maxsize=CACHE_SIZE)
def _declared_shape_only(op: Op, sizes: tuple[int, ...]) -> frozenset[int]:
    return frozenset(index for index, spec in enumerate(_operand_specs(op, sizes)) if spec.kind.shape_only)


@lru_cache(maxsize=CACHE_SIZE)
def _shared_template(*key: object) -> list[Template]:
    """A cell for each key, which the first call that has a template fills."""
    return []


def infer_results(op: Op, operands: Sequence[Any], attributes: Mapping[str, Any]) -> list[Any]:
    return Call.of(op, operands, attributes).nested_results()


def has_operand_segments(op: Op) -> bool:
    """Whether the number of operands leaves open which is which."""
    open_ended = [spec for spec in op.operands if spec.optional or spec.is_list]
    return len(open_ended) + len(op.fed) > 1


def has_result_segments(op: Op) -> bool:
    return sum(spec.is_list for spec in op.results) > 1


def nest_results(op: Op, sizes: Sequence[int], flat: Sequence[Any]) -> list[Any]:
    entries: list[Any] = []
    start = 0
    for spec, size in zip(op.results, sizes):
        entries.append(list(flat[start : start + size]) if spec.is_list else flat[start])
        start += size
    return entries


def flatten_with_sizes(entries: Sequence[Any]) -> tuple[tuple[int, ...], list[Any]]:
    """How many tensors each entry (a tensor, a list or None) has, and all of them in order."""
    sizes: list[int] = []
    flat: list[Any] = []
    for entry in entries:
        if entry is None:
            sizes.append(0)
        elif isinstance(entry, (list, tuple)):
            sizes.append(len(entry))
            flat += entry
        else:
            sizes.append(1)
            flat.append(entry)
    return tuple(sizes), flat
