"""The source graph of a rule in Paddle's spelling, in the terms of pirkit's matcher.

The matcher finds the ops that compute. What the readers fold away (constants, `combine`, `split`) is then compared
with those ops' attributes and lists.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from ...dialects.define.definition import AT_RUN_TIME, Op, pd
from ...dialects.define.dims import flatten
from ...dialects.define.kinds import checked
from ...dialects.errors import ShapeError, suggest
from ...dialects.ir.builder import Symbol
from ...dialects.ir.operation import DefinedOp
from ...drr.graph import Input, Result, SourceOp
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


class TooShort(Exception):
    """The rule takes an item that a list of this length lacks."""


def computing_calls(graph: Graph) -> list[OpCall]:
    """A constant that some op reads is matched only if that op takes it as a tensor."""
    folded = (call for call in graph.calls if call.definition in CONSTANTS and graph.readers.keys() & call.outputs)
    skipped = set(folded)
    return [call for call in graph.calls if call.definition is not None and call not in skipped]


def _items(graph: Graph, name: str | None) -> Sequence[str | None] | None:
    """The names of a list's tensors, if the rule spells them out."""
    if (producer := graph.producer(name)) and producer.name == COMBINE:
        return producer.inputs
    return next((call.outputs for call in graph.readers.get(name or "", ()) if call.name == SPLIT), None)


def open_lists(graph: Graph) -> dict[str, tuple[OpCall, str]]:
    """The lists whose length the rule leaves to the program, each with a call and its operand or result that it is."""
    found: dict[str, tuple[OpCall, str]] = {}
    for call in computing_calls(graph):
        assert call.definition is not None
        for spec, name in (*zip(call.definition.operands, call.inputs), *zip(call.definition.results, call.outputs)):
            if spec.is_list and name is not None and _items(graph, name) is None:
                found[name] = (call, spec.name)
    return found


def check_source(graph: Graph) -> None:
    for call in graph.calls:
        if call.definition is None and call.name not in (COMBINE, SPLIT, SLICE):
            known = suggest(call.name, (f"pd_op.{name}" for name in dir(pd)))
            call.refuse(f"pirkit does not define this op, so it cannot be matched{known}")
        for name, attribute in call.attributes.items():
            if isinstance(attribute, FromMatch):
                call.refuse(f"attribute {name} of a source op cannot be computed")
        if call.name == SLICE and not isinstance(call.attributes["index"], Typed):
            call.refuse("its index must be a constant")
        for name in call.outputs[len(call.definition.results) :] if call.definition else ():
            if name in graph.readers:
                call.refuse(f"tensor {name!r} is read, but the op has no such output")
        if call.name == COMBINE and call.outputs[0] not in graph.readers:
            call.refuse("no source op reads its output")


class SourceGraph:
    """The matcher's terms for a rule, given the length of each open list."""

    def __init__(self, graph: Graph, lengths: Mapping[str, int]) -> None:
        self.graph, self.lengths = graph, lengths
        self.ops: dict[OpCall, SourceOp] = {}
        self.results: dict[OpCall, list[Any]] = {}
        """A Result, or a list of them, for each result of the op."""
        self.terms: dict[str, Any] = {}
        for call in computing_calls(graph):
            self.add(call)
        for name in (name for call in graph.calls if call.name in (SPLIT, SLICE) for name in call.outputs):
            self.term(name)

    def add(self, call: OpCall) -> None:
        if call in self.ops:
            return
        definition = call.definition
        assert definition is not None
        operands: list[Any] = []
        for spec, name in zip(definition.operands, call.inputs):
            operands.append(term := self.term(name, spec.is_list, spec.optional))
            if term is not None and isinstance(term, list) != spec.is_list:
                call.refuse(
                    f"its input {spec.name} is {'a list' if spec.is_list else 'one tensor'}, but {name!r} is not"
                )
        # No attribute is left to the matcher: Paddle compares only those that a rule names.
        op = self.ops[call] = SourceOp(definition, operands, {})
        self.results[call] = []
        for index, spec in enumerate(definition.results):
            name = call.outputs[index] if index < len(call.outputs) else None
            count = self.length(name) if name else 1
            entry = [Result(op, index, item) for item in range(count)] if spec.is_list else Result(op, index)
            self.results[call].append(entry)
            if name is not None:
                self.terms[name] = entry

    def length(self, name: str) -> int:
        items = _items(self.graph, name)
        return self.lengths.get(name, 1) if items is None else len(items)

    def term(self, name: str | None, is_list: bool = False, optional: bool = False) -> Any:
        if name is None or name in self.terms:
            return self.terms.get(name or "")
        call, index = self.graph.producers.get(name, (None, 0))
        if call is None:
            inputs = [Input(None, name=f"{name}[{item}]") for item in range(self.length(name))]
            self.terms[name] = inputs or None if is_list else Input(None, optional=optional, name=name)
        elif call.name == COMBINE:
            self.terms[name] = [self.term(item) for item in call.inputs]
        elif call.name in (SPLIT, SLICE):
            items = self.term(call.inputs[0], is_list=True)
            if not isinstance(items, list):
                call.refuse(f"its input {call.inputs[0]!r} is not a list")
            if isinstance(given := call.attributes.get("index"), Typed):
                index = given.value
            if not 0 <= index < len(items):
                raise TooShort
            self.terms[name] = items[index]
        else:
            self.add(call)
        return self.terms[name]

    def values(self) -> list[Any]:
        """The argument of `bind`, in terms."""
        return [self.terms, list(self.results.values()), [op.operands for op in self.ops.values()]]

    def bind(self, values: Sequence[Any]) -> Match | None:
        """None unless all that the matcher does not see fits too."""
        named, results, operands = values
        match = Match(dict(named))
        for call, made, read in zip(self.ops, results, operands):
            op = next((symbol.value.owner for symbol in flatten(made) if symbol is not None), None)
            if not isinstance(op, DefinedOp) or not self.fits(call, op, made, read, match):
                return None
            match.ops.append(op)
            if not self.ops[call].is_kept and not op.DEFINITION.forward:
                match.spare_keys += (op[name] for name in key_names(op.DEFINITION))
        return match

    def fits(self, call: OpCall, op: DefinedOp, made: Sequence[Any], read: Sequence[Any], match: Match) -> bool:
        definition, attributes = op.DEFINITION, op.call.attributes
        # The matcher also swaps the operands of a commutative op, and takes a list's first tensors for all.
        if [symbol.value for symbol in flatten(read) if symbol] != list(op.operands[: op.call.operand_count]):
            return False
        for name, entry, size in zip(call.outputs, made, op.result_sizes):
            if name is not None and isinstance(entry, list) and len(entry) != size:
                return False
        own = (spec for spec in definition.attributes if spec.own and spec.name not in key_names(definition))
        if any(attributes[spec.name] != spec.default for spec in own if spec.name not in call.attributes):
            return False
        supplied = op.call.fed([Symbol(value) for value in op.operands])
        for key, name in call.fed.items():
            actual = supplied.get(key) or Constant.of_attribute(definition.attribute[key], attributes[key])
            if name is not None and not self.supplies(name, actual, match):
                return False
        return _attributes_fit(call, definition, attributes, match)

    def supplies(self, name: str, actual: Any, match: Match) -> bool:
        """Whether a tensor of the rule can be what gives an attribute: a Constant, a Symbol, or a list of Symbols."""
        call = self.graph.producer(name)
        if call is not None and call.name == COMBINE:
            items = actual.items() if isinstance(actual, Constant) else list(flatten([actual]))
            match.tensors.setdefault(name, items)
            pairs = zip(filter(None, call.inputs), items)
            return len(items) == len(call.inputs) and all(self.supplies(*pair, match) for pair in pairs)
        if isinstance(actual, list) and len(actual) == 1:
            (actual,) = actual
        if call is not None and call.definition in CONSTANTS and name not in match.tensors:
            assert call.definition is not None
            actual = (constant := Constant.of(actual)) and constant.spelled(call.definition)
            if actual is None or not _attributes_fit(call, call.definition, actual.attributes, match):
                return False
        return _is_same(match.tensors.setdefault(name, actual), actual)


def _is_same(a: Any, b: Any) -> bool:
    if isinstance(a, list) or isinstance(b, list):
        return isinstance(a, list) and isinstance(b, list) and len(a) == len(b) and all(map(_is_same, a, b))
    if isinstance(a, Symbol) and isinstance(b, Symbol) and a.value is b.value:
        return True
    first, second = Constant.of(a), Constant.of(b)
    return first is not None and second is not None and first.numbers == second.numbers


def _attributes_fit(call: OpCall, definition: Op, actual: Mapping[str, Any], match: Match) -> bool:
    for name, wanted in call.attributes.items():
        value, kind = actual[name], definition.attribute[name].kind
        if isinstance(wanted, Captured):
            wanted = match.attributes.setdefault(wanted.name, Typed(value, kind))
        assert isinstance(wanted, Typed)
        try:
            if value is AT_RUN_TIME or (wanted.value is not value and checked(kind, name, wanted.value) != value):
                return False
        except ShapeError:
            return False
    return True
