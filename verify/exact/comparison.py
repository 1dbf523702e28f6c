"""Hold each result of a second program against the first's."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import zip_longest
from typing import NamedTuple

from xdsl.dialects import func
from xdsl.ir import Operation, SSAValue

from ...analysis.dataflow import backward_slice
from ...analysis.training_step import BAD_STEPS, GOOD_STEPS, LOSS_SCALE
from ...dialects.interface import Interface, Variable, stored_state
from ...dialects.ir.places import describe, place
from ...dialects.types import DYNAMIC, Meta
from .algebra.terms import Term
from .meanings.atoms import kind_of
from .meanings.evaluation import Meanings
from .meanings.sizes import SameSize
from .ranks.values import Fault, Held, Lost, listed
from .steps import Program, Result, Source, State, Step


class Difference(NamedTuple):
    name: str
    """As a sentence names it."""
    op: Operation
    got: Term | Lost
    wanted: Term | Lost | None
    value: SSAValue | None = None
    wanted_value: SSAValue | None = None


@dataclass
class Comparison:
    step: Step
    differences: list[Difference]
    count: int
    moved: list[Difference]
    """An unknown op that does not run as it did."""


class Reference:
    """The first program, with its values numbered. Any number of others can be held against it."""

    def __init__(self, source: Source) -> None:
        equal_sizes: dict[int, int] = {}
        while True:
            self.meanings = Meanings(equal_sizes)
            self.program = Program(self.meanings, source)
            self.inputs = self.program.inputs()
            variables = self.program.variables
            folded = {name for name, variable in variables.items() if variable.derivation}
            self.stored = {name: self.program.any_value(x) for name, x in variables.items() if name not in folded}
            self.state = self.program.first_state(self.stored, is_merging=False)
            try:
                self.step = self.program.step(self.inputs, self.state)
                break
            except SameSize as found:
                equal_sizes[found.size] = found.equal
        self.meanings.sizes.may_learn = self.meanings.sizes.is_watching = False

    def program_of(self, source: Source) -> Program:
        return Program(self.meanings, source, {name: x.meta for name, x in self.program.variables.items()})

    def compare(self, program: Program, steps: int, replaced: Mapping[SSAValue, Term] = {}) -> Comparison:
        """The program takes this many steps for one of the reference's."""
        first = program.first_state(self.stored, is_merging=steps > 1)
        step = program.step(self.inputs, first, replaced)
        differences = list(self._fetches(step, self.step))
        effects = list(_effects(step, self.step))
        if steps > 1 and not differences:
            step, differences = self._merged(program, first, step, steps, replaced)
        if steps == 1 or not differences:
            # A parameter says more to a reader than its optimizer's state does.
            differences += sorted(self._state(program, step), key=lambda difference: len(difference.name))
        written = program.interface.writes.keys() | self.program.interface.writes.keys()
        return Comparison(step, differences or effects, len(step.fetches) + len(written), effects)

    def _differing(self, name: str, got: Result, wanted: Term | Lost, source: Variable | None) -> list[Difference]:
        if isinstance(got.term, Term) and isinstance(wanted, Term) and self.meanings.terms.are_equal(got.term, wanted):
            return []
        return [Difference(name, got.variable.op, got.term, wanted, got.variable.value, source and source.value)]

    def _fetches(self, step: Step, wanted: Step) -> Iterator[Difference]:
        for name, got in step.fetches.items():
            source, term = wanted.fetches[name]
            yield from self._differing(f"fetch {name!r}", got, term, source)

    def _state(self, program: Program, step: Step) -> Iterator[Difference]:
        """Derived state must be again what it is derived from, or the next step would read a stale copy."""
        old, new = self.program.interface, program.interface
        last = {**self.state, **{name: x.term for name, x in self.step.state.items() if isinstance(x.term, Term)}}
        for name, write in old.writes.items():
            if name in step.state:
                yield from self._differing(f"state {name!r}", step.state[name], self.step.state[name].term, write)
            elif isinstance(lost := self.step.state[name].term, Lost):
                yield Difference(f"state {name!r}", write.op, lost, lost)
            elif not self._has_copy(program, name):
                yield _unmatched(write, program.function)
        for name, got in step.state.items():
            variable = new.state.get(name)
            if name in old.writes:
                continue
            if variable is None:
                yield _unmatched(got.variable, self.program.function)
            elif name in self.stored:
                yield from self._differing(f"state {name!r}", got, last[name], None)
            elif copy := program.derived(variable, last):
                source = old.writes.get(variable.op["initial_from"])
                yield from self._differing(f"the derived state {name!r}", got, copy, source)
            elif isinstance(got.term, Lost):
                yield Difference(f"state {name!r}", got.variable.op, got.term, None)

    def _has_copy(self, program: Program, name: str) -> bool:
        copies = (x for x in program.interface.state.values() if x.is_added and x.op["initial_from"] == name)
        return any(program.derived(copy, self.stored) for copy in copies)

    def _merged(
        self, program: Program, first: State, step: Step, steps: int, replaced: Mapping[SSAValue, Term]
    ) -> tuple[Step, list[Difference]]:
        """Each later step gets another batch, and sums that make up for it. So only the sum may matter."""
        terms, variables = self.meanings.terms, program.interface
        other_inputs = self.program.inputs(batch=1)
        other = program.step(other_inputs, first, replaced)
        added = [name for name in variables.writes if name not in self.stored and name in variables.state]
        fresh = [name for name in added if variables.state[name].op["initial"]]
        fresh = [name for name in fresh if name not in (LOSS_SCALE, GOOD_STEPS, BAD_STEPS)]
        sums = [name for name in fresh if kind_of(variables.state[name].meta.dtype) == "real"]
        shares = {name: (step.state[name].term, other.state[name].term) for name in sums}
        for done in range(1, steps + 1):
            wanted = {name: first[name] for name in variables.state if name not in fresh}
            if done == steps:
                wanted = {name: first[name] for name in fresh}
            else:
                wanted |= {name: own.times(done) for name, (own, _) in shares.items() if isinstance(own, Term)}
            differences = [] if done == 1 else list(self._fetches(step, other))
            if done > 1:
                differences += _effects(step, other)
            for name, got in step.state.items():
                if name in wanted or (isinstance(got.term, Lost) and name in fresh):
                    when = f"state {name!r}, after {done} of {steps} merged steps,"
                    differences += self._differing(when, got, wanted.get(name, got.term), None)
            if differences or done == steps:
                return step, differences
            state = {name: got.term for name, got in step.state.items() if isinstance(got.term, Term)}
            for name, (own, others) in shares.items():
                assert isinstance(own, Term) and isinstance(others, Term)
                state[name] = terms.add(own.times(done + 1), others.times(-1))
            step = program.step(other_inputs, state, replaced)
        raise AssertionError


def _effects(step: Step, other: Step) -> Iterator[Difference]:
    """The first unknown op that does not run alike in both."""
    for own, wanted in zip_longest(step.walk.effects, other.walk.effects):
        op, got = own or wanted
        if not (own and wanted and isinstance(got, Held) and got == wanted[1]):
            fault = Fault("nobody knows what it does, and the programs differ in when or on what they run it")
            yield Difference("an unknown op", op, got if isinstance(got, Lost) else Lost(op, fault), None)
            return


def _unmatched(write: Variable, other: func.FuncOp) -> Difference:
    fault = Fault(f"{listed([file_of(other)])} does not write {listed([repr(write.name)])}", is_certain=True)
    return Difference(f"state {write.name!r}", write.op, Lost(write.op, fault), None)


def file_of(function: func.FuncOp) -> str:
    return re.sub(r"(:\d+)+$", "", place(function))


def interface_difference(earlier: Source, later: Source) -> str | None:
    """The first input, fetch or stored state that only one program has, or that they declare differently."""
    (before, old), (after, new) = earlier, later
    old_state, new_state = stored_state(old.state), stored_state(new.state)
    copied = {x.op["initial_from"] for x in new.state.values() if x.is_added}
    excused = {*new.state, *copied, *_unread(old, old_state.keys() - new_state.keys())}
    old_state = {name: x for name, x in old_state.items() if name in new_state or name not in excused}
    old_state |= {name: old.state[name] for name in new_state if name in old.state}
    tables = [("input", old.inputs, new.inputs), ("fetch", old.fetches, new.fetches), ("state", old_state, new_state)]
    for kind, first, second in tables:
        for own, other, function in ((first, second, after), (second, first, before)):
            if name := next((name for name in own if name not in other), None):
                return f"{describe(own[name].op)}: {file_of(function)} has no {kind} {name!r}"
        for name, variable in second.items():
            if not _agree(first[name].meta, variable.meta, kind):
                return f"{describe(variable.op)}: {kind} {name!r} is {variable.meta}, but was {first[name].meta}"
    for name in old.state.keys() & new.state.keys():
        if old.state[name].is_added and new.state[name].is_added and _start(old.state[name]) != _start(new.state[name]):
            return f"{describe(new.state[name].op)}: state {name!r} starts from another value"
    return None


def _start(variable: Variable) -> tuple[object, ...]:
    return variable.op["initial"], variable.op["initial_from"], variable.meta.shape


def _unread(variables: Interface, names: set[str]) -> set[str]:
    if not names:
        return names
    live = backward_slice([x.op for x in (*variables.fetches.values(), *variables.writes.values())])
    return {name for name in names if name not in variables.state or variables.state[name].op not in live}


def _agree(old: Meta, new: Meta, kind: str) -> bool:
    """State may change its precision, and a fetch's sizes may become known."""
    if kind == "state":
        return old.shape == new.shape and kind_of(old.dtype) == kind_of(new.dtype)
    if kind == "input":
        narrowed = any(a == DYNAMIC and b != DYNAMIC for a, b in zip(old.shape, new.shape))
        return old.admits(new.shape, new.dtype) and not narrowed
    return old.admits(new.shape, new.dtype)
