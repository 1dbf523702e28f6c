"""Make pirkit's patterns of a rule in Paddle's spelling, and apply them."""

import itertools
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from xdsl.dialects import func
from xdsl.ir import Operation, SSAValue

from ...dialects.define.definition import active_builder
from ...dialects.define.dims import flatten
from ...dialects.errors import PirkitWarning, ShapeError
from ...dialects.ir.builder import Symbol
from ...dialects.ir.operation import DefinedOp
from ...dialects.ir.places import describe
from ...dialects.types import meta_of_type
from ...drr.errors import PatternError
from ...drr.graph import Computed, Value, reachable
from ...drr.language import Pattern, Source
from ...drr.rewriter import Outcome, apply_patterns
from ..objects.index import Index
from .calls import Graph, Match, OpCall
from .result import ResultGraph, as_tensors, check_result
from .source import SourceGraph, TooShort, check_source, computing_calls, open_lists

Lengths = tuple[tuple[str, int], ...]


@dataclass(frozen=True)
class Rule:
    """The author's functions take a `Match` here; `drr.py` gives them Paddle's view of it."""

    name: str
    source: Graph
    result: Graph
    constraints: Sequence[Callable[[Match], object]]
    post_processes: Sequence[Callable[[Match], object]]

    def check(self) -> None:
        if not self.source.calls:
            raise PatternError(f"rule {self.name} has no source ops")
        check_source(self.source)
        check_result(self.result, self.source)
        if not self.outputs and not any(call.definition and call.definition.in_place for call in self.source.calls):
            unread = ", ".join(repr(name) for name in self.source.producers if name not in self.source.readers)
            self.source.calls[-1].refuse(f"the result pattern makes none of the source's outputs ({unread})")
        # Long enough for any slice that the rule takes.
        self.pattern(dict.fromkeys(open_lists(self.source), 256), iter(()))

    @property
    def outputs(self) -> list[str]:
        """As in Paddle, a tensor that a source op reads is inner: outside readers block the match."""
        return [name for name in self.result.producers if name in self.source.producers.keys() - self.source.readers]

    def apply(self, root: func.FuncOp, explain: bool = False) -> Outcome:
        """A pattern has lists of known lengths, so there is one for each choice among those in the program."""
        lists, tried, total = open_lists(self.source), set[Lengths](), Outcome()
        keys = _fresh_keys(root)
        while (choices := _lengths(root, lists)) - tried:
            tried.update(choices)
            patterns = [self.pattern(dict(choice), keys) for choice in sorted(choices)]
            outcome = apply_patterns(root, filter(None, patterns), explain=explain, fold=False)
            total.applied += outcome.applied
            total.with_backward += outcome.with_backward
            total.near_misses = outcome.near_misses
        return total

    def pattern(self, lengths: Mapping[str, int], fresh_keys: Iterator[int]) -> Pattern | None:
        try:
            graph = SourceGraph(self.source, lengths)
        except TooShort:
            return None
        source, match = Source(), Computed(graph.bind, [graph.values()])
        source.ops = list(graph.ops.values())
        source.require("the attributes, constants and operand order of the rule", bool, match)
        for constraint in self.constraints:
            source.require(f"constraint {getattr(constraint, '__name__', '')} to hold", constraint, match)
        for function in self.post_processes:
            source.on_rewrite(function, match)
        olds, rewritten = self.replaced(graph)
        for call in self.kept(rewritten) & graph.ops.keys():
            graph.ops[call].is_kept = True
        made = Computed(lambda found: self.build(found, fresh_keys), [match])
        table = {old: Computed(_replacement, [made, old]) for old in _in_matching_order(graph, olds)}
        return Pattern(self.name, source, (), table)

    def replaced(self, graph: SourceGraph) -> tuple[list[Value], list[OpCall]]:
        """The values that the result may replace, and the calls that make them."""
        olds = list(flatten(graph.terms[name] for name in self.outputs))
        calls = [self.source.producers[name][0] for name in self.outputs]
        for call, op in graph.ops.items():
            if op.definition.in_place:
                pairs = zip(op.definition.results, graph.results[call])
                olds += flatten(entry for spec, entry in pairs if spec.name in op.definition.overwrites)
                calls.append(call)
        return olds, calls

    def kept(self, rewritten: Sequence[OpCall]) -> set[OpCall]:
        """The ops whose outputs the result reads, those that are only looked for, and all that feed them."""
        leading = self.source.above(rewritten)
        read = (self.source.producer(name) for name in self.result.readers if name not in self.result.producers)
        beside = (call for call in computing_calls(self.source) if call not in leading)
        return self.source.above([*filter(None, read), *beside])

    def build(self, match: Match, fresh_keys: Iterator[int]) -> dict[SSAValue, Symbol]:
        builder = active_builder.get()
        assert builder is not None
        result = ResultGraph(self.result, match, builder, fresh_keys)
        try:
            result.build()
            made = dict(_state_updates(match.ops, result.updated))
            for name in self.outputs:
                old, (new,) = match.tensors[name], as_tensors([result.tensor(name)])
                if isinstance(old, list) != isinstance(new, list) or len([*flatten([old])]) != len([*flatten([new])]):
                    raise ShapeError(f"tensor {name!r} is not as many tensors as in the source")
                made.update((a.value, b) for a, b in zip(flatten([old]), flatten([new])) if a and b)
            for old, new in made.items():
                if old.first_use and (tensor := meta_of_type(old.type)) and not tensor.admits(new.shape, new.dtype):
                    raise ShapeError(f"a {new.value.type} cannot replace a {tensor}")
        except ShapeError as error:
            cause = f"rule {self.name} matches, but its result cannot be built: {error}"
            warnings.warn(f"{describe(match.ops[-1])}: {cause}", PirkitWarning, stacklevel=2)
            raise
        return made


def _replacement(made: Mapping[SSAValue, Symbol], old: Symbol | None) -> Symbol | None:
    return old and made.get(old.value)


def _state_updates(ops: Sequence[DefinedOp], updated: Mapping[SSAValue, Symbol]) -> Iterator[tuple[SSAValue, Symbol]]:
    """Paddle leaves the results of an op such as `adamw_` unread. Here they are read, to be stored."""
    for op in (op for op in ops if op.DEFINITION.in_place):
        for spec, entry in zip(op.DEFINITION.results, op.nested_results()):
            if operand := op.DEFINITION.overwrites.get(spec.name):
                pairs = zip(flatten([entry]), flatten([op[operand]]))
                yield from ((result, updated[old]) for result, old in pairs if old in updated)


def _in_matching_order(graph: SourceGraph, olds: Sequence[Value]) -> list[Value]:
    """The replaced values, and a result of each op that is above none. Each must share a value with one before it."""
    operands = reachable([op.operands for op in graph.ops.values()])
    waiting = [call for call, op in reversed(graph.ops.items()) if op not in operands]
    roots: list[Value] = []
    while waiting:
        known = reachable(roots)
        call = next((call for call in waiting if not known.keys().isdisjoint(reachable(graph.ops[call]))), None)
        if call is None and roots:
            waiting[0].refuse("it shares no tensor with the other source ops, but for constants")
        waiting.remove(call := call or waiting[0])
        own = list(flatten(graph.results[call]))
        roots.append(next((value for value in own if value in olds), own[0]))
    return list(dict.fromkeys([*roots, *olds]))


def _lengths(root: Operation, lists: Mapping[str, tuple[OpCall, str]]) -> set[Lengths]:
    """Each way to give the lists lengths that the program's ops have."""
    ways: dict[OpCall, set[Lengths]] = {call: set() for call, _ in lists.values()}
    for op in root.walk() if lists else ():
        for call in ways:
            if isinstance(op, DefinedOp) and (definition := op.DEFINITION) is call.definition:
                pairs = (*zip(definition.operands, op.call.sizes), *zip(definition.results, op.result_sizes))
                sizes = {spec.name: size for spec, size in pairs}
                ways[call].add(tuple((name, sizes[slot]) for name, (own, slot) in lists.items() if own is call))
    return {tuple(itertools.chain(*choice)) for choice in itertools.product(*ways.values())}


def _fresh_keys(root: func.FuncOp) -> Iterator[int]:
    yield from itertools.count(Index(root.body.block).new_key())
