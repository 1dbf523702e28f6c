"""Find a pattern's source graph: up through definitions from its root, and to further roots through uses."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

from xdsl.ir import Operation, OpResult, SSAValue

from ..dialects.define.definition import AT_RUN_TIME
from ..dialects.ir.builder import Symbol
from ..dialects.ir.operation import DefinedOp
from ..dialects.ir.places import describe
from ..dialects.ir.xdsl_internals import operands_of
from ..dialects.types import is_absent, meta_of, show_shape
from .graph import ANY, Capture, Either, Input, Result, Size, SourceOp, Term, Value, evaluate, terms_in
from .language import Pattern

Bindings = dict[Any, Any]


@dataclass(frozen=True)
class NearMiss:
    pattern: str
    root: Operation
    op: Operation
    cause: str

    def __str__(self) -> str:
        return f"{describe(self.op)}: {self.pattern}: {self.cause}"


def result_of(value: Result, op: DefinedOp) -> SSAValue | None:
    if value.item is None and not op.DEFINITION.has_list_result:
        return tuple.__getitem__(op.results, value.index)
    entry = op.nested_results()[value.index]
    if value.item is None:
        return None if isinstance(entry, list) else entry
    return entry[value.item] if isinstance(entry, list) and -len(entry) <= value.item < len(entry) else None


def bound_value(value: Term, bound: Bindings) -> SSAValue | None:
    if value not in bound and isinstance(value, Result) and value.op in bound:
        return result_of(value, bound[value.op])
    return bound.get(value)


def term_value(term: Term, bound: Bindings) -> Any:
    if isinstance(term, Capture):
        return bound.get(term, term.samples[0] if term.samples else None)
    if isinstance(term, Size):
        return bound.get(term.name)
    found = bound.get(term) or bound_value(term, bound)
    return None if found is None or is_absent(found) else Symbol(found)


class Matcher:
    """Backtracks over spellings and operand orders. It remembers the failure that got furthest."""

    def __init__(self, pattern: Pattern, root: DefinedOp) -> None:
        self.pattern, self.root = pattern, root
        self.bound: Bindings = {}
        self.ops: dict[Operation, SourceOp] = {}
        self.furthest: tuple[int, Operation, Callable[[], str]] | None = None

    def fail(self, op: Operation, cause: Callable[[], str], is_complete: bool = False) -> None:
        progress = len(self.ops) + 1000 * is_complete
        if self.furthest is None or progress > self.furthest[0]:
            self.furthest = (progress, op, cause)

    def near_miss(self) -> NearMiss | None:
        """A failure counts as near once two ops, and a third of the smallest spelling, have matched."""
        if self.furthest is None or self.furthest[0] < max(
            min(2, self.pattern.fewest_ops), self.pattern.fewest_ops / 3
        ):
            return None
        return NearMiss(self.pattern.name, self.root, self.furthest[1], self.furthest[2]())

    def undo(self, mark: int) -> None:
        while len(self.bound) > mark:
            self.bound.popitem()

    def matches(self) -> Iterator[Bindings]:
        pattern = self.pattern
        starts = [result_of(result, self.root) for op, result in pattern.root_ops if op is self.root.DEFINITION]
        for start in dict.fromkeys(starts):
            for _ in self.value(pattern.root, start, self.root) if start else ():
                for _ in self.further(pattern.further_roots):
                    if self.root in self.ops and self.conditions_hold():
                        yield self.bound

    def further(self, roots: Sequence[Value]) -> Iterator[None]:
        if not roots:
            yield
            return
        found = list(dict.fromkeys(self.candidates(roots[0])))
        if not found:
            self.fail(self.root, lambda: f"there is no {roots[0]!r} beside it")
        for candidate in found:
            for _ in self.value(roots[0], candidate, self.root):
                yield from self.further(roots[1:])

    def candidates(self, value: Term) -> Iterator[SSAValue]:
        """What a value might be, going down from whatever is bound above it."""
        if (known := bound_value(value, self.bound)) is not None:
            yield known
        elif isinstance(value, Either):
            for option in value.options.values():
                yield from self.candidates(option)
        elif isinstance(value, Result):
            ways = [found for operand in terms_in(value.op.operands) if (found := list(self.candidates(operand)))]
            # A value that every layer reads would make the search quadratic.
            fewest = min(ways, key=lambda values: sum(len(list(islice(v.uses, 16))) for v in values), default=[])
            for user in (use.operation for above in fewest for use in above.uses):
                if isinstance(user, DefinedOp) and user.DEFINITION is value.op.definition:
                    if (found := result_of(value, user)) is not None:
                        yield found

    def bind(self, wanted: Value, actual: SSAValue | None, reader: Operation) -> bool:
        """All that can be told of a value without looking at the op that makes it."""
        if wanted in self.bound:
            if self.bound[wanted] is actual:
                return True
            self.fail(reader, lambda: f"it reads another value where the pattern has {wanted!r:.60} again")
            return False
        self.bound[wanted] = actual
        if actual is not None:
            return (wanted.spec is None and not isinstance(wanted, Input)) or self.fits(wanted, actual, reader)
        if isinstance(wanted, Input) and wanted.optional:
            return True
        self.fail(reader, lambda: f"its operand {wanted!r:.60} is absent")
        return False

    def value(self, wanted: Value, actual: SSAValue | None, reader: Operation) -> Iterator[None]:
        bound = self.bound
        mark, is_known = len(bound), wanted in bound
        if not self.bind(wanted, actual, reader):
            pass
        elif is_known or actual is None or isinstance(wanted, Input):
            yield
        elif isinstance(wanted, Result):
            op = actual.owner
            if isinstance(op, DefinedOp) and op.DEFINITION is wanted.op.definition and result_of(wanted, op) is actual:
                yield from self.op(wanted.op, op)
            else:
                made = getattr(op, "name", "a block argument")
                self.fail(reader, lambda: f"its operand comes from {made}, not {wanted.op.definition.name}")
        elif isinstance(wanted, Either):
            for key in [bound[wanted.which]] if wanted.which in bound else wanted.options:
                bound[wanted.which] = key
                yield from self.value(wanted.options[key], actual, reader)
        else:
            yield
        while len(bound) > mark:
            bound.popitem()

    def fits(self, wanted: Value, actual: SSAValue, reader: Operation) -> bool:
        if is_absent(actual):
            return True
        tensor = meta_of(actual)
        if isinstance(wanted, Input) and wanted.dtype is not None and tensor.dtype != wanted.dtype:
            self.fail(reader, lambda: f"{wanted.name} is {tensor.dtype}, expected {wanted.dtype}")
            return False
        if wanted.spec is not None and not wanted.spec.bind(tensor.shape, self.bound):
            self.fail_shape(wanted, actual, reader)
            return False
        return True

    def fail_shape(self, wanted: Value, actual: SSAValue, reader: Operation) -> None:
        spec, name = wanted.spec, wanted.name if isinstance(wanted, Input) else "its result"
        known = {key: self.bound[key] for key in (spec.names if spec else ()) if key in self.bound}
        at = actual.op if isinstance(actual, OpResult) and not isinstance(wanted, Input) else reader
        sizes = "".join(f", {key} = {size}" for key, size in known.items() if key != "...")
        self.fail(at, lambda: f"{name} is {show_shape(meta_of(actual).shape)}, expected {spec}{sizes}")

    def op(self, wanted: SourceOp, op: DefinedOp) -> Iterator[None]:
        bound = self.bound
        if wanted in bound:
            if bound[wanted] is op:
                yield
            return
        is_new, is_shared = op not in self.ops, wanted.is_kept or not wanted.operands
        if not is_shared and (not is_new or op.parent is not self.root.parent):
            self.fail(op, lambda: "it would play two parts in the pattern, or lies in another block")
            return
        mark = len(bound)
        bound[wanted] = op
        self.ops.setdefault(op, wanted)
        if self.attributes_fit(wanted, op) and (pairs := self.paired(wanted, op)) is not None:
            yield from self.operands(pairs, 0, op)
            if op.DEFINITION.commutative and pairs[0][1] is not pairs[1][1]:
                yield from self.operands([(pairs[0][0], pairs[1][1]), (pairs[1][0], pairs[0][1])], 0, op)
        if is_new:
            del self.ops[op]
        self.undo(mark)

    def attributes_fit(self, wanted: SourceOp, op: DefinedOp) -> bool:
        values = op.call.attributes
        for name, expected in wanted.attributes.items():
            actual = values[name]
            if actual is AT_RUN_TIME:
                self.fail(op, lambda name=name: f"its {name} is known only at run time")
                return False
            if expected is ANY:
                continue
            if isinstance(expected, Capture):
                if expected.is_closed and actual not in expected.samples:
                    self.fail(
                        op, lambda n=name, e=expected.samples: f"its {n} is {values[n]!r}, expected one of {list(e)}"
                    )
                    return False
                expected = self.bound.setdefault(expected, actual)
            if actual != expected and actual is not expected:
                self.fail(
                    op, lambda name=name, expected=expected: f"its {name} is {values[name]!r}, expected {expected!r}"
                )
                return False
        return True

    def paired(self, wanted: SourceOp, op: DefinedOp) -> list[tuple[Value, SSAValue | None]] | None:
        pairs: list[tuple[Value, SSAValue | None]] = []
        for spec, expected, actual in zip(
            op.DEFINITION.operands, wanted.operands, op.call.nest(tuple(operands_of(op)))
        ):
            if expected is None and actual is None:
                continue
            if expected is None or (spec.is_list and len(expected) != len(actual or ())):
                self.fail(
                    op, lambda spec=spec: f"its operand {spec.name} has another number of tensors than the pattern's"
                )
                return None
            pairs += zip(expected, actual) if spec.is_list else [(expected, actual)]
        return pairs

    def operands(self, pairs: Sequence[tuple[Value, SSAValue | None]], start: int, op: Operation) -> Iterator[None]:
        """An input leaves nothing to choose, so only the other operands are points to backtrack to."""
        mark = len(self.bound)
        for index in range(start, len(pairs)):
            wanted, actual = pairs[index]
            if not isinstance(wanted, Input):
                for _ in self.value(wanted, actual, op):
                    yield from self.operands(pairs, index + 1, op)
                break
            if not self.bind(wanted, actual, op):
                break
        else:
            yield
        self.undo(mark)

    def conditions_hold(self) -> bool:
        for wanted, spec in self.pattern.arithmetic:
            if (actual := self.bound.get(wanted)) is not None and not spec.holds(meta_of(actual).shape, self.bound):
                self.fail_shape(wanted, actual, self.root)
                return False
        lookup = partial(term_value, bound=self.bound)
        for condition, test in self.pattern.source.conditions:
            if not evaluate(test, {}, lookup):
                self.fail(self.root, lambda condition=condition: f"it needs {condition}", is_complete=True)
                return False
        return True
