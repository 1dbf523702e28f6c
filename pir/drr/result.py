"""Build the result graph of a rule in Paddle's spelling, for one match."""

import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from xdsl.dialects.builtin import StringAttr
from xdsl.ir import SSAValue

from ...dialects.define.definition import OPS, Op, map_tensors
from ...dialects.define.dims import flatten
from ...dialects.define.kinds import ListKind, checked
from ...dialects.define.signature import REQUIRED
from ...dialects.errors import PirkitWarning, ShapeError, suggest
from ...dialects.ir.builder import Builder, Symbol, symbols, value_of
from ...dialects.ir.opaque import OpaqueOp
from ...dialects.ir.operation import DefinedOp
from ...dialects.types import ABSENT
from ...formats.paddle.codec import read_extra, write_value
from ..building.run_time_shapes import run_time_types
from .calls import (
    COMBINE,
    CONSTANTS,
    SLICE,
    SPLIT,
    Captured,
    Constant,
    FromMatch,
    Graph,
    Match,
    OpCall,
    Typed,
    key_names,
)

ASSIGN = "Assign"
"""The call behind `Tensor.Assign`: its output is its input."""
_STRUCTURAL = (COMBINE, SPLIT, SLICE, ASSIGN)


def check_result(result: Graph, source: Graph) -> None:
    captured = {a.name for call in source.calls for a in call.attributes.values() if isinstance(a, Captured)}
    tensors = {*source.producers, *source.readers, *result.producers}
    for call in result.calls:
        for name in filter(None, call.inputs):
            if name not in tensors:
                call.refuse(f"tensor {name!r} is in neither pattern{suggest(name, tensors)}")
        for attribute in call.attributes.values():
            if isinstance(attribute, Captured) and attribute.name not in captured:
                call.refuse(f"no source op binds attribute {attribute.name!r}{suggest(attribute.name, captured)}")
        if call.definition is not None:
            for spec in call.definition.attributes:
                if spec.default is REQUIRED and spec.name not in call.attributes and call.fed.get(spec.name) is None:
                    call.refuse(f"it needs attribute {spec.name}")
            for name in call.outputs[len(call.definition.results) :]:
                if name in result.readers or name in source.producers:
                    call.refuse(f"tensor {name!r} is used, but the op has no such output")
        elif call.name not in _STRUCTURAL:
            _check_unknown(call, result, source)


def _check_unknown(call: OpCall, result: Graph, source: Graph) -> None:
    unknown = f"pirkit does not define this op{suggest(call.name, OPS)}"
    for name in call.outputs:
        if name in result.readers and name not in source.producers:
            call.refuse(f"the type of {name!r} cannot be inferred: {unknown}")
    warnings.warn(f"{call.place}: {call.name} is added, but cannot be run, fused or split: {unknown}", PirkitWarning, 2)


class ResultGraph:
    """`fresh_keys` name random streams not yet used."""

    def __init__(self, graph: Graph, match: Match, builder: Builder, fresh_keys: Iterator[int]) -> None:
        self.graph, self.match, self.builder, self.fresh_keys = graph, match, builder, fresh_keys
        self.made: dict[OpCall, Sequence[Any]] = {}
        self.updated: dict[SSAValue, Symbol] = {}
        """What the ops that Paddle has only in place leave in their operands."""
        self.spare_keys = list(match.spare_keys)

    def build(self) -> None:
        for call in self.graph.calls:
            self.outputs(call)

    def tensor(self, name: str | None) -> Any:
        if name not in self.graph.producers:
            return name and self.match.tensors.get(name)
        call, index = self.graph.producers[name]
        return self.outputs(call)[index]

    def outputs(self, call: OpCall) -> Sequence[Any]:
        if call not in self.made:
            inputs = [self.tensor(name) for name in call.inputs]
            self.made[call] = self.add(call, inputs, {key: self.attribute(call, key) for key in call.attributes})
        return self.made[call]

    def attribute(self, call: OpCall, key: str) -> Typed:
        given = call.attributes[key]
        if isinstance(given, Captured):
            return self.match.attributes[given.name]
        return given.function(self.match) if isinstance(given, FromMatch) else given

    def add(self, call: OpCall, inputs: list[Any], attributes: dict[str, Typed]) -> Sequence[Any]:
        values = {key: attribute.value for key, attribute in attributes.items()}
        if call.name in (ASSIGN, COMBINE):
            return inputs if call.name == ASSIGN else [inputs]
        if call.name in (SPLIT, SLICE):
            (items,) = inputs
            if not isinstance(items, list):
                call.refuse(f"its input {call.inputs[0]!r} is not a list")
            chosen = items[values["index"] : values["index"] + 1] if call.name == SLICE else items
            if len(chosen) != len(call.outputs):
                raise ShapeError(f"{call.name}: its list has {len(items)} tensors")
            return chosen
        if call.definition is None:
            return self.add_unknown(call, as_tensors(inputs), attributes)
        if call.definition in CONSTANTS:
            return [Constant(call.definition, call.definition.complete(values))]
        return self.add_defined(call, call.definition, inputs, values)

    def add_defined(self, call: OpCall, definition: Op, inputs: list[Any], values: dict[str, Any]) -> Sequence[Any]:
        operands = as_tensors(inputs[: len(definition.operands)])
        for spec, operand in zip(definition.operands, operands):
            if operand is None and not spec.optional:
                raise ShapeError(f"{call.name}: its input {spec.name} is absent")
            if operand is not None and isinstance(operand, list) != spec.is_list:
                call.refuse(f"its input {spec.name} must be {'a list' if spec.is_list else 'one tensor'}")
        for key, supplier in zip(call.fed, inputs[len(operands) :]):
            if supplier is not None:
                items = [n for x in flatten([supplier]) for n in (x.numbers if isinstance(x, Constant) else [x.value])]
                is_list = isinstance(definition.attribute[key].kind, ListKind)
                values[key] = items if is_list or len(items) != 1 else items[0]
        types = run_time_types(definition, map_tensors(value_of, operands), values)
        results = self.builder.apply(definition, operands, self.keys(definition) | values, types)
        named = dict(zip((spec.name for spec in definition.operands), operands))
        for spec, entry in zip(definition.results, results):
            if definition.in_place and (old := named.get(definition.overwrites.get(spec.name, ""))):
                self.updated.update((x.value, new) for x, new in zip(flatten([old]), flatten([entry])))
        return results

    def keys(self, definition: Op) -> dict[str, int]:
        """A random op takes over the stream of one that was matched, and a grad op has that of its forward op."""
        names = key_names(definition)
        for op in (*self.builder.ops, *self.match.ops) if names and definition.forward else ():
            if isinstance(op, DefinedOp) and op.DEFINITION in (definition, definition.forward):
                return {name: op[name] for name in names}
        return {name: self.spare_keys.pop(0) if self.spare_keys else next(self.fresh_keys) for name in names}

    def add_unknown(self, call: OpCall, inputs: list[Any], attributes: dict[str, Typed]) -> Sequence[Any]:
        """Its outputs have the types of the source's tensors of the same names."""
        encoded = dict(self.builder.attributes)
        for key, attribute in attributes.items():
            if attribute.kind is None:
                call.refuse(f"the type of attribute {key} is unknown: give it as Int32Attr, StrAttr and so on do")
            encoded[key] = read_extra(write_value(attribute.kind, checked(attribute.kind, key, attribute.value)))
        olds = as_tensors([self.match.tensors.get(name or "") for name in call.outputs])
        layouts = [
            " ".join(str(len(entry)) if isinstance(entry, list) else "t" if entry else absent for entry in entries)
            for entries, absent in ((inputs, "-"), (olds, "t"))
        ]
        op = OpaqueOp.create(
            operands=[symbol.value for symbol in flatten(inputs) if symbol is not None],
            result_types=[old.value.type if old else ABSENT for old in flatten(olds)],
            properties=dict(
                zip(("op_name", "operand_layout", "result_layout"), map(StringAttr, (call.name, *layouts)))
            ),
            attributes=encoded,
            location=self.builder.location,
        )
        self.builder.insert(op)
        results = iter(symbols(op.results))
        return [[next(results) for _ in old] if isinstance(old, list) else next(results) for old in olds]


def as_tensors(entries: Sequence[Any]) -> list[Any]:
    """Constants become ops of the active builder."""
    return [
        as_tensors(entry) if isinstance(entry, list) else entry.build() if isinstance(entry, Constant) else entry
        for entry in entries
    ]
