"""The terms of an op's results, from those of its operands."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

from ....dialects.define.bodies import Body
from ....dialects.define.call import Call
from ....dialects.define.definition import Op
from ....dialects.define.dims import flatten
from ....dialects.define.kinds import BoolKind, FloatKind, ListKind
from ....dialects.define.signature import call_by_name
from ....dialects.errors import ShapeError
from ....dialects.ir.bodies import trace_body
from ....dialects.types import Meta, meta_of_type
from ..algebra.numbers import Number, is_unknown
from ..algebra.terms import Head, Term, Terms, broadcast
from . import arithmetic, convolution, masks, movement  # noqa: F401  (they fill the tables)
from .atoms import Function, exact_attributes, kind_of
from .restated import OF_SELECTIONS, restatement_of
from .sizes import Sizes, meta_with
from .table import ARITHMETIC, MOVES, ON_INTEGERS

Results = Sequence[Term | None]


class Meanings:
    def __init__(self, equal_sizes: Mapping[int, int] = {}) -> None:
        self.terms = Terms()
        self.sizes = Sizes(self.terms, equal_sizes)
        self.moment: Head = ()
        """The iteration of each enclosing loop."""
        self._known: dict[tuple[Any, ...], Results] = {}
        self._open: set[Op] = set()
        self.function = cache(Function)
        self._rule = cache(_rule_of)
        self._body = cache(_body_of)

    def apply(self, call: Call, operands: Sequence[Term], declared: Sequence[Meta | None] = ()) -> Results:
        """The call's shapes do not count, only those of the terms. `declared` serves where none can be inferred."""
        if shape_only := call.shape_only:
            zero = self.terms.constant
            operands = [zero(0, x.shape) if index in shape_only else x for index, x in enumerate(operands)]
        call, operands = self.with_constants(call, operands)
        call = call.with_metas(tuple([meta_with(x.shape, tensor) for x, tensor in zip(operands, call.metas)]))
        key = (call, self.moment, *operands)
        found = self._known.get(key)
        if found is None:
            found = self._known[key] = self._evaluate(call, operands, declared)
        return found

    def elements(self, x: Term) -> list[Number]:
        flat = self.terms.reshape(x, [x.node.size if x.stored == x.shape else _count(x)])
        return [self.terms.take(flat, 0, index, 1).scale for index in range(_count(x))]

    def fed(self, call: Call, operands: Sequence[Term]) -> dict[str, Any] | None:
        """The attributes that operands supply, or None if their number of elements is unknown."""
        found: dict[str, Any] = {}
        for name, tensors in call.fed(operands).items():
            if any(_count(x) > movement.MOST_ELEMENTS for x in tensors):
                return None
            numbers = tuple(number for x in tensors for number in self.elements(x))
            is_list = isinstance(call.op.attribute[name].kind, ListKind)
            if not is_list and len(numbers) != 1:
                return None
            found[name] = numbers if is_list else numbers[0]
        return found

    def with_constants(self, call: Call, operands: Sequence[Term]) -> tuple[Call, Sequence[Term]]:
        """Operands that supply attributes, as those attributes, if they are all known."""
        count = call.operand_count
        fed = self.fed(call, operands) if count < len(operands) else None
        if fed is None or any(map(is_unknown, flatten(fed.values()))):
            return call, operands
        attributes = {name: _as_attribute(value, call.op.attribute[name].kind) for name, value in fed.items()}
        return without_fed(call, attributes), operands[:count]

    def _evaluate(self, call: Call, operands: Sequence[Term], declared: Sequence[Meta | None]) -> Results:
        rule, attributes = self._rule(call)
        if rule not in movement.RESHAPES and (agreed := self.sizes.agreed(call, operands)) is not operands:
            operands = agreed
            call = call.with_metas(tuple([meta_with(x.shape, tensor) for x, tensor in zip(operands, call.metas)]))
        if any("later" in x.node.summands for x in operands):
            if found := self._of_steps(call, operands):
                return [found]
            if call.op.name == "pd_op.softmax":
                operands = [masks.with_infinite_mask(self.terms, operands[0], call.attributes["axis"])]
            if (call.op.forward or call.op).name == "pd_op.flash_attn":
                mask = call.named(operands)["attn_mask"]
                operands = [masks.with_infinite_mask(self.terms, x, -1) if x is mask else x for x in operands]
        if rule is not None and (fed := self.fed(call, operands)) is not None:
            context = {"terms": self.terms, "sizes": self.sizes, "call": call}
            found = call_by_name(rule, {**attributes, **fed, **call.named(operands), **context})
            if found is not None:
                return found if isinstance(found, list) else [found]
        is_selection = bool(operands) and len(operands[0].shape) == 1 and operands[0].shape[0] in self.sizes.counted
        if call.op not in self._open and (body := self._body(call, is_selection)):
            self._open.add(call.op)
            try:
                return self.of_ops(body.ops, dict(zip(body.block.args, operands)), list(flatten(body.results)))
            finally:
                self._open.remove(call.op)
        return self.function(call).results(self.terms, operands, declared, self.moment)

    def _of_steps(self, call: Call, operands: Sequence[Term]) -> Term | None:
        """A pointwise op on masks has two values too."""
        steps = [step for x in operands if (step := masks.step_of(self.terms, x))]
        if len(steps) < len(operands) or not self.function(call).is_pointwise:
            return None
        shape = broadcast(*(x.shape for x in operands))
        laters = {step.later.stretched(shape) for step in steps if step.later}
        if len(laters) > 1:
            return None
        values: list[Number] = []
        for numbers in ([step.low for step in steps], [step.high for step in steps]):
            (found,) = self.apply(call, [self.terms.constant(n, x.shape) for n, x in zip(numbers, operands)])
            assert found is not None
            values.append(found.scale)
        low, high = values
        return self.terms.add(self.terms.constant(low, shape), laters.pop().times(high - low))

    def of_ops(self, ops: Sequence[Any], values: dict[Any, Any], results: Sequence[Any]) -> Results:
        """For straight-line ops on whole tensors."""
        for op in ops:
            declared = [meta_of_type(result.type) for result in op.results]
            values.update(zip(op.results, self.apply(op.call, [values[value] for value in op.operands], declared)))
        return [None if value is None else values[value] for value in results]


def without_fed(call: Call, attributes: Mapping[str, Any]) -> Call:
    sizes = call.sizes[: len(call.op.operands)] + (0,) * len(call.op.fed)
    return Call.flat(call.op, sizes, call.metas[: call.operand_count], {**call.attributes, **attributes})


def _count(x: Term) -> int:
    count = 1
    for size in x.shape:
        count *= size
    return count


def _as_attribute(value: Any, kind: Any) -> Any:
    if isinstance(kind, ListKind):
        return [_as_attribute(item, kind.item) for item in value]
    return float(value) if isinstance(kind, FloatKind) else bool(value) if isinstance(kind, BoolKind) else int(value)


def _rule_of(call: Call) -> tuple[Callable[..., Any] | None, dict[str, Any]]:
    name = call.op.name.removeprefix("pd_op.")
    rule = MOVES.get(name)
    if rule is None and name in ARITHMETIC:
        kinds = {kind_of(tensor.dtype) for tensor in call.metas[: call.operand_count]}
        allowed = {"real", "integer"} if name in ON_INTEGERS else {"real"}
        if name == "sum":
            dtype = call.attributes["dtype"]
            kinds = kinds - {"bool"} | ({kind_of(movement.result_dtype(call))} if dtype else set())
        rule = ARITHMETIC[name] if kinds <= allowed else None
    return rule, exact_attributes(call) if rule else {}


def _body_of(call: Call, is_selection: bool) -> Body | None:
    restated = (OF_SELECTIONS.get(call.op.short_name) if is_selection else None) or restatement_of(call.op)
    is_plain = call.operand_count == len(call.metas) and not any(tensor.dtype.kind == "c" for tensor in call.metas)
    is_on_integers = restated and all(kind_of(tensor.dtype) != "real" for tensor in call.metas)
    if restated is None or not is_plain or (is_on_integers and not call.op.short_name.startswith("greater")):
        return call.body
    try:
        return trace_body(call, restated)
    except ShapeError:  # such as operands of two precisions
        return call.body
