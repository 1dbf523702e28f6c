"""Where two programs part, and whether that shows them to differ.

Unequal terms prove nothing, since algebra may have missed an identity. But if the programs have the same op with
another constant, factor or operand there, and are equal once that is put right, then that is their difference.
"""

import linecache
import re
from collections.abc import Iterable
from typing import NamedTuple

from xdsl.dialects.builtin import FileLineColLoc
from xdsl.ir import Operation, OpResult, SSAValue

from ...dialects.define.kinds import python_value
from ...dialects.ir.control_flow import IfOp, WhileOp, yielded
from ...dialects.ir.operation import DefinedOp
from ...dialects.ir.places import describe, place
from .algebra.nodes import Node
from .algebra.numbers import Number, is_unknown, ratio
from .algebra.terms import Term
from .comparison import Comparison, Difference, Reference
from .ranks.values import Held, Lost
from .steps import Program
from .walk import Walk

_MOST_REPAIRS = 4
_MOST_MODELS = 16
_ROUNDING_OPS = ("pd_op.quantize_linear", "pd_op.dequantize_linear")


class Finding(NamedTuple):
    text: str
    is_certain: bool
    may_sample: bool = True


class Suspect(NamedTuple):
    """What is wrong with an op of the second program, and the results that it would otherwise have."""

    text: str
    repairs: dict[SSAValue, Term]


def diagnose(reference: Reference, program: Program, steps: int, comparison: Comparison) -> Finding:
    differences, walk = comparison.differences, comparison.step.walk
    lost = [x for x in differences if isinstance(x.got, Lost) or isinstance(x.wanted, Lost)]
    if lost:
        findings = [_of_fault(x, walk) for x in lost]
        return next((finding for finding in findings if finding.is_certain), findings[0])

    first = _Parting(reference.step.walk, comparison)
    consequence = f"; so {differences[0].name} differs"
    if comparison.moved and not first.own:
        return _of_fault(comparison.moved[0], walk)
    rounding_ops = (op for op in first.new.ops if op.name in _ROUNDING_OPS)
    if rounding := next((op for op in rounding_ops if not first.new.is_shared(op.results[0])), None):
        return Finding(f"{describe(rounding)}: it rounds, so the programs can only be close", False, may_sample=False)
    parting, replaced = first, dict[SSAValue, Term]()
    for _ in range(_MOST_REPAIRS):
        if all(_factor(x) for x in comparison.differences):
            break
        repairs = {value: term for suspect in parting.suspects for value, term in suspect.repairs.items()}
        if repairs.keys() <= replaced.keys():
            break
        replaced = repairs | replaced
        comparison = reference.compare(program, steps, replaced)
        parting = _Parting(reference.step.walk, comparison)
    is_certain = all(_factor(x) for x in comparison.differences) and not walk.ops.has_guessed
    if first.suspects:
        return Finding(first.suspects[0].text + consequence, is_certain)
    if (factor := _factor(differences[0])) and differences[0].value:
        origin = first.origin_of(differences[0].value, factor)
        return Finding(f"{origin}; so {differences[0].name} is {_shown(factor)} times what it was", is_certain)
    op = first.own[0] if first.own else differences[0].op
    what = "nothing in the first program is known to equal its result" if first.own else "it gets another value"
    is_stale = not first.own and all(_are_plainly_other(x.got, x.wanted) for x in differences)
    return Finding(f"{describe(op)}: {what}; {differences[0].name} depends on that", is_stale)


def _of_fault(difference: Difference, walk: Walk) -> Finding:
    lost = difference.wanted if isinstance(difference.wanted, Lost) else difference.got
    assert isinstance(lost, Lost)
    text = lost.fault.text.format(*map(_name_of, lost.op.operands), *["a value"] * 8)
    is_certain = lost.fault.is_certain and lost is difference.got and not walk.ops.has_guessed
    may_sample = isinstance(lost.op, DefinedOp) or bool(lost.op.regions)
    return Finding(f"{describe(lost.op)}: {text}; {difference.name} depends on that", is_certain, may_sample)


def _factor(difference: Difference) -> Number | None:
    got, wanted = difference.got, difference.wanted
    return _known_ratio(got, wanted) if isinstance(got, Term) and isinstance(wanted, Term) else None


def _known_ratio(a: Term, b: Term) -> Number | None:
    if a.node is not b.node or not a.scale or not b.scale or is_unknown(found := ratio(a.scale, b.scale)):
        return None
    return found


def _are_plainly_other(a: object, b: object) -> bool:
    """One is an input or a state as it was, such as a weight that is not updated."""
    return isinstance(a, Term) and isinstance(b, Term) and (_is_given(a.node) or _is_given(b.node) or a.is_uniform)


def _is_given(node: Node) -> bool:
    return node.head is not None and node.head[0] in ("input", "state")


def _shown(number: Number) -> str:
    return str(number) if number.denominator < 1000 else f"{float(number):.7g}"


def _name_of(value: SSAValue) -> str:
    """As its file spells it, if it is in one."""
    op = value.owner
    if not isinstance(op, Operation) or not isinstance(value, OpResult):
        return "a value that a loop carries"
    if isinstance(op, DefinedOp) and op.DEFINITION.effect and "name" in op.call.attributes:
        return repr(op["name"])
    if isinstance(op.location, FileLineColLoc):
        line = linecache.getline(python_value(op.location.filename), op.location.line.data)
        names, _, rest = line.partition(" = ")
        if rest.lstrip('"').startswith(op.name) and len(found := re.findall(r"%[\w.$-]+", names)) == len(op.results):
            return found[value.index]
    return f"the result of {op.name} at {place(op)}"


class _Side:
    """One program's values, and which of them the other has too."""

    def __init__(self, walk: Walk, other: Walk) -> None:
        self.walk = walk
        self.ops = [op for op in dict.fromkeys(value.owner for value in walk.values) if isinstance(op, DefinedOp)]
        self.given = [op.results[0] for op in self.ops if op.DEFINITION.effect]
        self.others = {(x.term.scale, x.term.node) for x in other.values.values() if isinstance(x, Held)}
        self.other_nodes = {node for _, node in self.others if node.size > 1}

    def term(self, value: SSAValue) -> Term | None:
        found = self.walk.values.get(value)
        return found.term if isinstance(found, Held) else None

    def is_shared(self, value: SSAValue) -> bool:
        x = self.term(value)
        return x is None or (x.scale, x.node) in self.others or (x.is_uniform and not is_unknown(x.scale))

    def has_counterpart(self, value: SSAValue) -> bool:
        """Up to a factor."""
        x = self.term(value)
        return x is None or self.is_shared(value) or x.node in self.other_nodes

    def maker(self, value: SSAValue) -> SSAValue:
        while value in self.walk.aliases:
            value = self.walk.aliases[value]
        return value

    def read_by(self, op: Operation) -> list[SSAValue]:
        if isinstance(op, DefinedOp):
            return [value for index, value in enumerate(op.operands) if index not in op.call.shape_only]
        if not isinstance(op, IfOp | WhileOp):
            return list(op.operands)
        inner = [value for region in op.regions for value in yielded(region)]
        return [*op.operands, *inner]

    def frontier(self, ends: Iterable[SSAValue | None]) -> list[DefinedOp]:
        """The ops on the way to these values that make something new from what both programs have, in order."""
        waiting = [value for value in ends if value is not None]
        seen: set[SSAValue] = set()
        found: set[Operation] = set()
        while waiting:
            value = self.maker(waiting.pop())
            if value in seen or self.is_shared(value) or not isinstance(op := value.owner, Operation):
                continue
            seen.add(value)
            waiting += self.read_by(op)
            is_new = not self.has_counterpart(value) and all(map(self.has_counterpart, self.read_by(op)))
            if is_new or all(map(self.is_shared, self.read_by(op))):
                found.add(op)
        return [op for op in self.ops if op in found and not op.DEFINITION.effect]


class _Parting:
    def __init__(self, first: Walk, comparison: Comparison) -> None:
        self.old, self.new = _Side(first, comparison.step.walk), _Side(comparison.step.walk, first)
        ops = self.new.frontier(x.value for x in comparison.differences)
        self.own = [op for op in ops if not all(map(self.new.has_counterpart, op.results))]
        # Recomputation may get right what the forward pass gets wrong, so any op that reads the same may be the model.
        self._models: dict[tuple[str, object], list[DefinedOp]] = {}
        unmatched = self.old.frontier(x.wanted_value for x in comparison.differences)
        for op in dict.fromkeys([*unmatched, *self.old.ops]):
            for value in self.old.read_by(op):
                self._models.setdefault((op.name, _mark(self.old.term(value))), []).append(op)
        self._unmatched = dict.fromkeys(unmatched)
        self.suspects = [found for op in ops if (found := self._suspect(op))]

    def _suspect(self, op: DefinedOp) -> Suspect | None:
        own = [self.new.term(value) for value in self.new.read_by(op)]
        note = self.new.walk.notes.get(op)
        if note and op.name.startswith("dist.all_reduce") and own[0]:
            return Suspect(f"{describe(op)}: {_name_of(op.operands[0])} {note}", {op.results[0]: own[0]})
        marks = dict.fromkeys(map(_mark, own))
        models = [model for mark in marks for model in self._models.get((op.name, mark), ())[:_MOST_MODELS]]
        models += [model for model in self._unmatched if model.name == op.name][:_MOST_MODELS]

        def likeness(model: DefinedOp) -> tuple[int, bool]:
            shared = marks.keys() & {_mark(self.old.term(value)) for value in self.old.read_by(model)}
            return len(shared), model in self._unmatched

        model = max(models, key=likeness, default=None)
        text = model and self._compared(op, model)
        if not model or not text:
            return None
        for x, wanted in zip(own, map(self.old.term, self.old.read_by(model))):
            if x and wanted and x != wanted and _is_given(x.node) and _is_given(wanted.node):
                return Suspect(text, {value: wanted for value in self.new.given if self.new.term(value) == x})
        return Suspect(text, {value: x for value, x in zip(op.results, map(self.old.term, model.results)) if x})

    def _compared(self, op: DefinedOp, model: DefinedOp) -> str | None:
        """None unless the two differ in a way that no identity could make up for."""
        values, model_values = self.new.read_by(op), self.old.read_by(model)
        own = [x for x in map(self.new.term, values) if x]
        wanted = [x for x in map(self.old.term, model_values) if x]
        if len(own) != len(values) or len(wanted) != len(model_values):
            return None
        start, there = f"{describe(op)}: ", f"at {place(model)}"
        keys, wanted_keys = [x[:2] for x in own], [x[:2] for x in wanted]
        attributes = op.call.attributes
        changed = [name for name, value in model.call.attributes.items() if repr(value) != repr(attributes[name])]
        if keys == wanted_keys and op in self.new.walk.notes:
            return start + self.new.walk.notes[op].format(*map(_name_of, op.operands))
        if changed:
            name = changed[0]
            is_alone = keys == wanted_keys
            return f"{start}its {name} is {attributes[name]}, but {model[name]} {there}" if is_alone else None
        if set(keys) < set(wanted_keys) and op.DEFINITION.operands[0].is_list:
            absent = next(value for value, key in zip(model_values, wanted_keys) if key not in keys)
            return f"{start}it leaves out {_name_of(absent)}, which it reads {there}"
        if len(own) != len(wanted) or keys == wanted_keys:
            return None
        if set(keys) == set(wanted_keys):
            return f"{start}its operands are in another order than {there}"
        pairs = [entry for entry in zip(values, own, model_values, wanted) if entry[1][:2] != entry[3][:2]]
        texts = [self._other_operand(op, there, *entry) for entry in pairs]
        return texts[0] if all(texts) else None

    def _other_operand(
        self, op: DefinedOp, there: str, value: SSAValue, own: Term, model_value: SSAValue, wanted: Term
    ) -> str | None:
        if factor := _known_ratio(own, wanted):
            reader = f"{op.name} at {place(op)} reads {_shown(factor)} times the right value"
            return f"{self.origin_of(value, factor)}; {reader}"
        parts = [term.node for term in wanted.node.terms]
        is_part = own.node in parts and not any(node.is_view for node in parts)
        is_mixed_up = _is_given(own.node) and _is_given(wanted.node)
        is_stale = (_is_given(own.node) or not own.scale) and self.old.is_shared(model_value)
        if is_part or is_mixed_up or is_stale:
            only = ", which is only one part of" if is_part else " in the place of"
            return f"{describe(op)}: it reads {_name_of(value)}{only} {_name_of(model_value)} {there}"
        return None

    def origin_of(self, value: SSAValue, factor: Number) -> str:
        """Follow a wrong factor back to the op that brings it in."""
        side = self.new

        def has_factor(other: SSAValue) -> bool:
            x = side.term(other)
            return x is not None and not side.is_shared(other) and (ratio(x.scale, factor), x.node) in side.others

        while isinstance(op := side.maker(value).owner, Operation):
            earlier = next(filter(has_factor, side.read_by(op)), None)
            if earlier is None:
                note = side.walk.notes.get(op, "")
                names = list(map(_name_of, op.operands))
                reason = note.format(*names) if "{" in note else note and f"{names[0]} {note}"
                return f"{describe(op)}: " + (reason or f"its result is {_shown(factor)} times the first program's")
            value = earlier
        return f"{_name_of(value)} is {_shown(factor)} times the first program's"


def _mark(x: Term | None) -> object:
    return x and (x.scale if x.is_uniform else x.node)
