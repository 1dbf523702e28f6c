"""Find a pattern's source graph: up through definitions from its root, and to further roots through uses."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

from xdsl.ir import Operation, OpResult, SSAValue

from ..analysis.weights import Weights
from ..dialects.define.definition import AT_RUN_TIME
from ..dialects.ir.builder import Symbol
from ..dialects.ir.operation import DefinedOp
from ..dialects.ir.places import describe
from ..dialects.ir.xdsl_internals import operands_of
from ..dialects.types import is_absent, meta_of, show_shape
from .graph import ANY, Capture, Either, Input, Result, Size, SourceOp, Term, Value, evaluate, terms_in
from .language import Pattern
from .shapes import REST

Bindings = dict[Any, Any]
"""What each term, and each name in a shape, stands for. The newest entry is the last, so that it can be undone."""
Found = SSAValue | tuple[SSAValue, ...]
"""What a value of the pattern stands for: a tensor, or a list of them."""
Pairs = list[tuple[Value, Found | None]]
"""Each operand in the pattern, with the program's."""

_COMPLETE = 1000
"""A failure after the whole graph has matched got further than any failure within it."""


@dataclass(frozen=True)
class NearMiss:
    pattern: str
    root: Operation
    op: Operation
    cause: str

    def __str__(self) -> str:
        return f"{describe(self.op)}: {self.pattern}: {self.cause}"


class _Failure(NamedTuple):
    progress: int
    op: Operation
    cause: Callable[[], str]
    """Few failures are ever shown, so the text is made only then."""


def tensors_in(found: Found | None) -> Sequence[SSAValue]:
    if found is None:
        return ()
    return found if isinstance(found, tuple) else (found,)


def result_of(value: Result, op: DefinedOp) -> Found | None:
    if value.item is None and not op.DEFINITION.has_list_result:
        return tuple.__getitem__(op.results, value.index)  # xDSL's own indexing is slow
    entry = op.nested_results()[value.index]
    if value.item is None:
        return tuple(entry) if isinstance(entry, list) else entry
    if isinstance(entry, list) and -len(entry) <= value.item < len(entry):
        return entry[value.item]
    return None


def bound_value(value: Term, bound: Bindings) -> Found | None:
    if value not in bound and isinstance(value, Result) and value.op in bound:
        return result_of(value, bound[value.op])
    return bound.get(value)


def term_value(term: Term, bound: Bindings) -> Any:
    if isinstance(term, Capture):
        return bound.get(term, term.samples[0] if term.samples else None)
    if isinstance(term, Size):
        return bound.get(term.name)
    found = bound.get(term) or bound_value(term, bound)
    if isinstance(found, tuple):
        return [Symbol(value) for value in found]
    return None if found is None or is_absent(found) else Symbol(found)


def evaluate_in(bound: Bindings, item: Any) -> Any:
    return evaluate(item, {}, partial(term_value, bound=bound))


def _count_uses(values: Sequence[SSAValue]) -> int:
    """Roughly: a value that every layer reads must not be counted out."""
    return sum(len(list(islice(value.uses, 16))) for value in values)


class Matcher:
    """Backtracks over spellings and operand orders. It remembers the failure that got furthest.

    Each `match_*` method yields once for every way in which its part fits, with `bound` filled in for that way,
    and leaves `bound` as it found it.
    """

    def __init__(self, pattern: Pattern, root: DefinedOp, weights: Weights) -> None:
        self.pattern = pattern
        self.weights = weights
        self.root = root
        self.bound: Bindings = {}
        self.ops: dict[Operation, SourceOp] = {}
        self.furthest: _Failure | None = None

    def fail(self, op: Operation, cause: Callable[[], str], is_complete: bool = False) -> None:
        progress = len(self.ops) + (_COMPLETE if is_complete else 0)
        if self.furthest is None or progress > self.furthest.progress:
            self.furthest = _Failure(progress, op, cause)

    def near_miss(self) -> NearMiss | None:
        """A failure counts as near once two ops, and a third of the smallest spelling, have matched."""
        if self.furthest is None:
            return None
        size = self.pattern.fewest_ops
        if self.furthest.progress < max(min(2, size), size / 3):
            return None
        return NearMiss(self.pattern.name, self.root, self.furthest.op, self.furthest.cause())

    def undo(self, mark: int) -> None:
        while len(self.bound) > mark:
            self.bound.popitem()

    def matches(self) -> Iterator[Bindings]:
        pattern = self.pattern
        starts = [result_of(result, self.root) for op, result in pattern.root_ops if op is self.root.DEFINITION]
        for start in dict.fromkeys(starts):
            if not tensors_in(start):
                continue
            for _ in self.match_value(pattern.root, start, self.root):
                for _ in self.match_further_roots(pattern.further_roots):
                    if self.root in self.ops and self.conditions_hold():
                        yield self.bound

    def match_further_roots(self, roots: Sequence[Value]) -> Iterator[None]:
        if not roots:
            yield
            return
        found = list(dict.fromkeys(self.candidates(roots[0])))
        if not found:
            self.fail(self.root, lambda: f"there is no {roots[0]!r} beside it")
        for candidate in found:
            for _ in self.match_value(roots[0], candidate, self.root):
                yield from self.match_further_roots(roots[1:])

    def candidates(self, value: Term) -> Iterator[Found]:
        """What a value might be, going down from whatever is bound above it."""
        if (known := bound_value(value, self.bound)) is not None:
            yield known
        elif isinstance(value, Either):
            for option in value.options.values():
                yield from self.candidates(option)
        elif isinstance(value, Result):
            for reader in self.possible_ops(value.op):
                if (found := result_of(value, reader)) is not None:
                    yield found

    def possible_ops(self, wanted: SourceOp) -> Iterator[DefinedOp]:
        """Search from the operand with the fewest uses: one that every layer reads would make it quadratic."""
        by_operand = [
            [value for found in self.candidates(operand) for value in tensors_in(found)]
            for operand in terms_in(wanted.operands)
        ]
        rarest = min(filter(None, by_operand), key=_count_uses, default=[])
        for value in rarest:
            for use in value.uses:
                reader = use.operation
                if isinstance(reader, DefinedOp) and reader.DEFINITION is wanted.definition:
                    yield reader

    def bind(self, wanted: Value, actual: Found | None, reader: Operation) -> bool:
        """All that can be told of a value without looking at the op that makes it."""
        if wanted in self.bound:
            if self.bound[wanted] == actual:
                return True
            self.fail(reader, lambda: f"it reads another value where the pattern has {wanted!r:.60} again")
            return False
        self.bound[wanted] = actual
        if actual is not None:
            if wanted.spec is None and not isinstance(wanted, Input):
                return True
            if isinstance(actual, tuple):
                return all(self.type_fits(wanted, value, reader) for value in actual)
            return self.type_fits(wanted, actual, reader)
        if isinstance(wanted, Input) and wanted.optional:
            return True
        self.fail(reader, lambda: f"its operand {wanted!r:.60} is absent")
        return False

    def match_value(self, wanted: Value, actual: Found | None, reader: Operation) -> Iterator[None]:
        mark = len(self.bound)
        was_bound = wanted in self.bound
        if self.bind(wanted, actual, reader):
            if was_bound or actual is None:
                yield
            elif isinstance(wanted, Result):
                if (op := self.producer(wanted, actual, reader)) is not None:
                    yield from self.match_op(wanted.op, op)
            elif isinstance(wanted, Either):
                yield from self.match_either(wanted, actual, reader)
            else:
                yield
        self.undo(mark)

    def producer(self, wanted: Result, actual: Found, reader: Operation) -> DefinedOp | None:
        """The op that makes the value, if it is of the right kind and the value is the right one of its results."""
        op = tensors_in(actual)[0].owner
        if isinstance(op, DefinedOp) and op.DEFINITION is wanted.op.definition and result_of(wanted, op) == actual:
            return op
        name = getattr(op, "name", "a block argument")
        self.fail(reader, lambda: f"its operand comes from {name}, not {wanted.op.definition.name}")
        return None

    def match_either(self, wanted: Either, actual: Found, reader: Operation) -> Iterator[None]:
        """Values that take their spelling together share `which`, so it may be settled already."""
        if wanted.which in self.bound:
            yield from self.match_value(wanted.options[self.bound[wanted.which]], actual, reader)
            return
        for name, option in wanted.options.items():
            self.bound[wanted.which] = name
            yield from self.match_value(option, actual, reader)
            del self.bound[wanted.which]

    def type_fits(self, wanted: Value, actual: SSAValue, reader: Operation) -> bool:
        if is_absent(actual):
            return True
        tensor = meta_of(actual)
        if isinstance(wanted, Input) and wanted.dtype is not None and tensor.dtype != wanted.dtype:
            self.fail(reader, lambda: f"{wanted.name} is {tensor.dtype}, expected {wanted.dtype}")
            return False
        if wanted.spec is not None and not wanted.spec.bind(tensor.shape, self.bound):
            self.fail_shape(wanted, actual, reader)
            return False
        if isinstance(wanted, Input) and wanted.weight is not None and (actual in self.weights) != wanted.weight:
            cause = "is no weight: it depends on an input or on state that changes" if wanted.weight else "is a weight"
            self.fail(reader, lambda: f"{wanted.name} {cause}")
            return False
        return True

    def fail_shape(self, wanted: Value, actual: SSAValue, reader: Operation) -> None:
        spec = wanted.spec
        assert spec is not None
        if isinstance(wanted, Input):
            subject, op = wanted.name, reader
        else:
            subject, op = "its result", actual.op if isinstance(actual, OpResult) else reader
        known = {name: self.bound[name] for name in spec.names if name in self.bound and name != REST}
        sizes = "".join(f", {name} = {size}" for name, size in known.items())
        self.fail(op, lambda: f"{subject} is {show_shape(meta_of(actual).shape)}, expected {spec}{sizes}")

    def match_op(self, wanted: SourceOp, op: DefinedOp) -> Iterator[None]:
        if wanted in self.bound:
            if self.bound[wanted] is op:
                yield
            return
        is_new = op not in self.ops
        is_available = is_new and op.parent is self.root.parent
        if not is_available and not wanted.is_shared:
            self.fail(op, lambda: "it would play two parts in the pattern, or lies in another block")
            return

        mark = len(self.bound)
        self.bound[wanted] = op
        self.ops.setdefault(op, wanted)
        pairs = self.paired(wanted, op) if self.attributes_fit(wanted, op) else None
        if pairs is not None:
            yield from self.match_operands(pairs, 0, op)
            if op.DEFINITION.commutative:
                (first, left), (second, right) = pairs[:2]
                if left is not right:
                    yield from self.match_operands([(first, right), (second, left)], 0, op)
        if is_new:
            del self.ops[op]
        self.undo(mark)

    def attributes_fit(self, wanted: SourceOp, op: DefinedOp) -> bool:
        values = op.call.attributes
        for name, expected in wanted.attributes.items():
            actual = values[name]
            if actual is not expected and not self.attribute_fits(name, expected, actual, op):
                return False
        return True

    def attribute_fits(self, name: str, expected: Any, actual: Any, op: DefinedOp) -> bool:
        if actual is AT_RUN_TIME:
            self.fail(op, lambda: f"its {name} is known only at run time")
            return False
        if expected is ANY:
            return True
        required = expected
        if isinstance(expected, Capture):
            if expected.is_closed and actual not in expected.samples:
                self.fail(op, lambda: f"its {name} is {actual!r}, expected one of {list(expected.samples)}")
                return False
            required = self.bound.setdefault(expected, actual)
        if actual is required or actual == required:  # a NaN is only itself
            return True
        self.fail(op, lambda: f"its {name} is {actual!r}, expected {required!r}")
        return False

    def paired(self, wanted: SourceOp, op: DefinedOp) -> Pairs | None:
        pairs: Pairs = []
        entries = op.call.nest(operands_of(op))
        for spec, expected, actual in zip(op.DEFINITION.operands, wanted.operands, entries):
            if expected is None and actual is None:
                continue
            if spec.is_list and isinstance(expected, Value):
                pairs.append((expected, tuple(actual) if actual else None))
                continue
            if expected is None or (spec.is_list and len(expected) != len(actual or ())):
                self.fail_count(spec.name, op)
                return None
            if spec.is_list:
                pairs += zip(expected, actual)
            else:
                pairs.append((expected, actual))
        return pairs

    def fail_count(self, operand: str, op: DefinedOp) -> None:
        self.fail(op, lambda: f"its operand {operand} has another number of tensors than the pattern's")

    def match_operands(self, pairs: Pairs, start: int, op: Operation) -> Iterator[None]:
        """An input leaves nothing to choose, so only the other operands are points to backtrack to."""
        mark = len(self.bound)
        for index in range(start, len(pairs)):
            wanted, actual = pairs[index]
            if not isinstance(wanted, Input):
                for _ in self.match_value(wanted, actual, op):
                    yield from self.match_operands(pairs, index + 1, op)
                break
            if not self.bind(wanted, actual, op):
                break
        else:
            yield
        self.undo(mark)

    def conditions_hold(self) -> bool:
        for wanted, spec in self.pattern.arithmetic:
            for actual in tensors_in(self.bound.get(wanted)):
                if not spec.holds(meta_of(actual).shape, self.bound):
                    self.fail_shape(wanted, actual, self.root)
                    return False
        for condition, test in self.pattern.source.conditions:
            if not evaluate_in(self.bound, test):
                self.fail(self.root, lambda condition=condition: f"it needs {condition}", is_complete=True)
                return False
        return True
