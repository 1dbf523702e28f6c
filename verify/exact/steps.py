"""What a program must give: its fetches and its new state, for any inputs and any state that it can be in."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from xdsl.dialects import func
from xdsl.ir import SSAValue

from ...analysis.stacks import without_stacks
from ...analysis.training_step import BAD_STEPS, GOOD_STEPS, LOSS_SCALE
from ...dialects.define.call import Call
from ...dialects.define.definition import pd
from ...dialects.dist.jobs import holders
from ...dialects.dist.placement import MICRO
from ...dialects.dist.submeshes import sub_mesh_of
from ...dialects.interface import Interface, Variable, interface, stored_state
from ...dialects.types import DYNAMIC, Meta
from .algebra.numbers import exact
from .algebra.terms import Term
from .meanings.evaluation import Meanings
from .meanings.movement import stored_as
from .ranks.collectives import expect_reducible
from .ranks.values import Fault, Held, Lost, Value
from .walk import Walk, ranks_of

State = Mapping[str, Term]


class Result(NamedTuple):
    """A fetch or a state after a step: a whole tensor, or why it is none."""

    variable: Variable
    term: Term | Lost


@dataclass
class Step:
    walk: Walk
    fetches: dict[str, Result] = field(default_factory=dict)
    state: dict[str, Result] = field(default_factory=dict)
    """Also the state that is not written."""


class Source(NamedTuple):
    """A function in the form in which it is walked."""

    function: func.FuncOp
    interface: Interface

    @staticmethod
    def of(function: func.FuncOp) -> "Source":
        function = without_stacks(function)
        return Source(function, interface(function))


class Program:
    def __init__(self, meanings: Meanings, source: Source, stored: Mapping[str, Meta] = {}) -> None:
        """`stored` is the state of which it may hold only a copy."""
        self.meanings, self.terms = meanings, meanings.terms
        self.function, self.interface = source
        self.ranks = ranks_of(meanings, self.function)
        self.variables = stored_state(self.interface.state) | self.interface.state
        self._declared = {**stored, **{name: x.meta for name, x in self.variables.items()}}

    def inputs(self, batch: int = 0) -> dict[str, Term]:
        sizes = self.meanings.sizes
        shapes = {name: sizes.of_input(name, x.meta.shape) for name, x in self.interface.inputs.items()}
        return {name: self.terms.atom(("input", name, batch), [], shape) for name, shape in shapes.items()}

    def any_value(self, variable: Variable) -> Term:
        name, shape = variable.name, variable.meta.shape
        sizes = [self.terms.size(("state", name, dim)) if size == DYNAMIC else size for dim, size in enumerate(shape)]
        return self.terms.atom(("state", name), [], sizes)

    def derived(self, variable: Variable, state: State, within: tuple[str, ...] = ()) -> Term | None:
        """A copy or a folded weight, from what it is derived from. None for state of any other kind."""
        if not variable.is_added or variable.op["initial"] or variable.name in within:
            return None
        derivation, within = variable.derivation, (*within, variable.name)
        if derivation is None:
            name = variable.op["initial_from"]
            source = state.get(name) or self._source(self.interface.state.get(name), state, within)
            return source and self._copied(source, self._declared.get(name), variable.meta)
        values = {x.value: self._read(x, state, within) for x in variable.sources}
        return self.meanings.of_ops(derivation.steps, values, [derivation.result])[0] if all(values.values()) else None

    def _copied(self, source: Term, tensor: Meta | None, copy: Meta) -> Term | None:
        if tensor is None or tensor.shape != copy.shape:
            return None
        return self.meanings.apply(Call.of(pd.cast, [tensor], {"dtype": copy.dtype.name}), [source])[0]

    def _read(self, source: Variable, state: State, within: tuple[str, ...]) -> Term | None:
        return (not source.derivation and state.get(source.name)) or self._source(source, state, within)

    def _source(self, variable: Variable | None, state: State, within: tuple[str, ...]) -> Term | None:
        return variable and (self.derived(variable, state, within) or self._initial(variable))

    def _initial(self, variable: Variable) -> Term | None:
        if not variable.is_added or not variable.op["initial"]:
            return None
        dtype = variable.meta.dtype
        value = stored_as(exact(variable.op["initial"][0], is_double=dtype == "float64"), dtype)
        return None if value is None else self.terms.constant(value, variable.meta.shape)

    def first_state(self, original: State, is_merging: bool) -> dict[str, Term]:
        """Added state may be anything if it changes. Only a count of merged steps and their sums start afresh."""
        state = dict(original)
        for name, variable in self.interface.state.items():
            if name not in state:
                is_fresh = is_merging and name not in (LOSS_SCALE, GOOD_STEPS, BAD_STEPS)
                initial = self._initial(variable) if is_fresh or name not in self.interface.writes else None
                state[name] = self.derived(variable, original) or initial or self.any_value(variable)
        return state

    def step(self, inputs: State, state: State, replaced: Mapping[SSAValue, Term] = {}) -> Step:
        variables = self.interface
        given: dict[SSAValue, Value] = {x.value: self._held(x, inputs[name]) for name, x in variables.inputs.items()}
        given |= {x.value: self._held(x, state[name]) for name, x in variables.state.items()}
        step = Step(Walk(self.meanings, self.ranks, self.function, given, replaced))
        step.fetches = {name: self._result(x, step.walk) for name, x in variables.fetches.items()}
        step.state = {name: Result(x, state[name]) for name, x in variables.state.items()}
        for name, write in variables.writes.items():
            step.state[name] = self._result(write, step.walk, is_stored=True)
            if name in variables.state and not _reaches(write, variables.state[name]):
                fault = Fault("it leaves a stale copy on a stage that holds this state", is_certain=True)
                step.state[name] = Result(write, Lost(write.op, fault))
        return step

    def _expect_followed(self, variable: Variable) -> None:
        placement = variable.placement
        elsewhere = {MICRO, *sub_mesh_of(variable.op).axes}
        if any(axis in elsewhere or axis not in self.ranks.ways for axis in placement.axes):
            raise Fault(
                "it is split or partial over stages, over a sub-mesh's axis, or in a function that is not local"
            )
        for _, kind in placement.partial:
            expect_reducible(kind, variable.meta)

    def _held(self, variable: Variable, term: Term) -> Value:
        try:
            self._expect_followed(variable)
            return self.ranks.settled(self.ranks.placed(term, variable.placement.dims, variable.placement.partial))
        except Fault as fault:
            return Lost(variable.op, fault)

    def _result(self, variable: Variable, walk: Walk, is_stored: bool = False) -> Result:
        """The ranks' shards are put together as the program declares."""
        found, placement, ranks = walk.values[variable.value], variable.placement, self.ranks
        if isinstance(found, Lost):
            return Result(variable, found)
        try:
            self._expect_followed(variable)
            if not isinstance(found, Held):
                raise Fault("{0} depends on the rank's position")
            if len(found.local) != len(placement.dims):
                raise Fault("{0} has another number of dimensions than it declares")
            axes = [ranks.real(own) for own in placement.dims]
            shape = [ranks.whole(local, own) for local, own in zip(found.local, axes)]
            like = ranks.placed(self.terms.constant(0, shape), axes, placement.partial)
            term = ranks.fitted(found, like._replace(local=found.local)).term
            for size, wanted, own in zip(variable.meta.shape, like.local, found.local):
                # Only a fetch of a dynamic size is joined from shards of any lengths.
                if own != wanted and (is_stored or size != DYNAMIC):
                    raise Fault("the shards of {0} are not cut as it declares")
            return Result(variable, term)
        except Fault as fault:
            return Result(variable, Lost(variable.op, fault))


def _reaches(write: Variable, read: Variable) -> bool:
    written, held = holders(write.op), holders(read.op)
    return written is None or (held is not None and set(held) <= set(written))
