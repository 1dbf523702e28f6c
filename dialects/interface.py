"""A program's inputs, state and results, which are named ops in its function."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from xdsl.dialects import func
from xdsl.ir import SSAValue

from .define.definition import pd
from .define.kinds import TEXT, ListKind, python_value
from .derivation import Derivation, parse_derivation
from .dist.attributes import ShardedAttr
from .dist.jobs import holders, settings_of
from .dist.ops import identity_of
from .dist.placement import Mesh, Placement
from .dist.program import SHARDED
from .dist.submeshes import sub_mesh_of
from .errors import PirkitError
from .ir.operation import DefinedOp
from .ir.places import describe
from .ir.program import ops_of_block
from .ir.xdsl_internals import operands_of
from .types import Meta, as_stored, meta, meta_of, show_shape

SAVED_STATE = "saved_state"
"""The names in the program's weights file, recorded once they differ from the program's own state."""


class Variable(NamedTuple):
    """A named input, state or result. `meta` is the whole tensor's, whatever the passes did."""

    name: str
    op: DefinedOp
    value: SSAValue
    meta: Meta
    placement: Placement

    def is_on(self, mesh: Mesh, rank: int) -> bool:
        """A tensor may belong to a sub-mesh, or in a pipeline, to some of the stages."""
        coordinates = mesh.coordinates(rank)
        if not sub_mesh_of(self.op).holds(coordinates):
            return False
        stages = holders(self.op)
        function = self.op.parent_op()
        if stages is None or function is None:
            return True
        pipeline_axis = settings_of(function)["axis"]
        return coordinates[pipeline_axis] in stages

    def filler_on(self, mesh: Mesh, rank: int) -> Any:
        """Of a partial value, the first rank holds all, and the others this number. None for a rank that holds data."""
        coordinates = mesh.coordinates(rank)
        kinds = (kind for axis, kind in self.placement.partial if coordinates[axis] != 0)
        return next((identity_of(kind, self.meta.dtype) for kind in kinds), None)

    def shard_of(self, whole: np.ndarray, mesh: Mesh, rank: int) -> np.ndarray:
        shard = whole[(*self.placement.piece(whole.shape, mesh, rank), ...)]
        filler = self.filler_on(mesh, rank)
        return shard if filler is None else np.full_like(shard, filler)

    @property
    def is_added(self) -> bool:
        """Whether it is state that carries its own first value."""
        own = self.op.call.attributes.get
        return bool(own("initial") or own("initial_from") or own("derivation"))

    @property
    def derivation(self) -> Derivation | None:
        """Of folded state, the program that computes it."""
        text = self.op.call.attributes.get("derivation")
        return parse_derivation(text) if text else None

    @property
    def sources(self) -> list["Variable"]:
        """The state that its derivation reads, which the program itself may no longer hold."""
        derivation = self.derivation
        return [variable_of(op) for op in derivation.sources] if derivation else []

    def value_in(self, given: Mapping[str, np.ndarray], within: tuple[str, ...] = ()) -> np.ndarray | None:
        """The whole tensor: as it is given, or else as it is derived. None if something that it needs is missing."""
        if self.name in given or not self.is_added or self.name in within:
            return given.get(self.name)
        if self.op["initial"]:
            return np.full(self.meta.shape, self.op["initial"][0]).astype(self.meta.dtype)
        if derivation := self.derivation:
            return self._folded(derivation, given)
        source = given.get(self.op["initial_from"])
        if source is None and (original := self._state_named(self.op["initial_from"])):
            source = original.value_in(given, (*within, self.name))
        # A parameter given as uint16 is Paddle's bfloat16, whatever its copy is.
        return None if source is None else as_stored(source, self.meta.dtype).astype(self.meta.dtype)

    def _folded(self, derivation: Derivation, given: Mapping[str, np.ndarray]) -> np.ndarray | None:
        values: dict[str, np.ndarray] = {}
        for source in self.sources:
            value = source.value_in(given)
            if value is None:
                return None
            if np.shape(value) != source.meta.shape:
                found = show_shape(np.shape(value))
                raise PirkitError(f"parameter {source.name!r} is {found}, but {self.name!r} needs {source.meta}")
            values[source.name] = as_stored(value, source.meta.dtype).astype(source.meta.dtype, copy=False)
        return derivation.evaluate(values)

    def _state_named(self, name: str) -> "Variable | None":
        ops = ops_of_block(self.op.parent) if self.op.parent else ()
        reads = (op for op in ops if isinstance(op, DefinedOp) and is_state(op) and op["name"] == name)
        return next(map(variable_of, reads), None)


def is_state(op: object) -> bool:
    """Whether the op reads a parameter or another persistable."""
    if not isinstance(op, DefinedOp):
        return False
    return op.DEFINITION is pd.parameter or (op.DEFINITION is pd.data and op.call.attributes["persistable"])


def variable_of(op: DefinedOp) -> Variable:
    (value,) = op.results or operands_of(op)
    local = meta_of(value)
    sharded = op.attributes.get(SHARDED)
    if type(sharded) is not ShardedAttr:
        return Variable(op.call.attributes["name"], op, value, local, Placement.replicated(len(local.shape)))
    shape, placement = sharded.data
    return Variable(op.call.attributes["name"], op, value, meta(shape, local.dtype), placement)


@dataclass(frozen=True)
class Interface:
    inputs: dict[str, Variable]
    state: dict[str, Variable]
    """Parameters and other persistables that the program reads."""
    fetches: dict[str, Variable]
    writes: dict[str, Variable]


class NamedOps(NamedTuple):
    """The ops of an `Interface`, for those who need no more of it."""

    inputs: dict[str, DefinedOp]
    state: dict[str, DefinedOp]
    fetches: dict[str, DefinedOp]
    writes: dict[str, DefinedOp]


def named_ops(function: func.FuncOp) -> NamedOps:
    inputs, state, fetches, writes = found = NamedOps({}, {}, {}, {})
    tables = {pd.data.cls: inputs, pd.parameter.cls: state, pd.fetch.cls: fetches, pd.write_back.cls: writes}
    for op in ops_of_block(function.body.block):
        table = tables.get(type(op))
        if table is None:
            continue
        attributes = op.call.attributes  # pyright: ignore[reportAttributeAccessIssue]
        name = attributes["name"]
        # Inputs and state share their names.
        if (name in inputs or name in state) if op.results else name in table:
            raise PirkitError(f"{describe(op)}: the name {name!r} is used twice")
        if table is inputs and attributes["persistable"]:
            table = state
        table[name] = op  # pyright: ignore[reportArgumentType]
    return found


def variables_of(ops: Mapping[str, DefinedOp]) -> dict[str, Variable]:
    return dict(zip(ops, map(variable_of, ops.values())))


def interface(function: func.FuncOp) -> Interface:
    return Interface(*map(variables_of, named_ops(function)))


def stored_state(state: Mapping[str, Variable]) -> dict[str, Variable]:
    """What weights must give: the state that carries no first value, and that which folded state is derived from."""
    found: dict[str, Variable] = {}
    for name, variable in state.items():
        if not variable.is_added:
            found[name] = variable
        for source_name, source in stored_state({source.name: source for source in variable.sources}).items():
            found.setdefault(source_name, source)
    return found


def saved_state(function: func.FuncOp) -> Sequence[str]:
    """The names of the tensors in the program's `.pdiparams`, in the file's order."""
    if SAVED_STATE in function.attributes:
        names = python_value(function.attributes[SAVED_STATE])
    else:
        names = stored_state(interface(function).state)
    return sorted(names, key=str.encode)


def remember_saved_state(function: func.FuncOp) -> None:
    """Call this before state leaves a program, since its weights file holds no names."""
    function.attributes.setdefault(SAVED_STATE, ListKind(TEXT).encode(tuple(saved_state(function))))


def unfold(function: func.FuncOp) -> None:
    """Compute folded state in the step again, from the state that it was derived from."""
    state = interface(function).state
    held = {name: variable.value for name, variable in state.items()}
    waiting = [variable for variable in state.values() if variable.derivation]
    while waiting:
        variable = waiting.pop()
        derivation, block = variable.derivation, function.body.block
        assert derivation is not None and block.first_op is not None
        values: dict[SSAValue, SSAValue] = {}
        for source in variable.sources:
            # A source that is itself folded may be gone by now, so each reader gets its own.
            if source.derivation or source.name not in held:
                copy = source.op.clone()
                block.insert_op_before(copy, block.first_op)
                held[source.name] = copy.results[0]
                waiting += [variable_of(copy)] * bool(source.derivation)
            elif isinstance(read := held[source.name].owner, DefinedOp) and variable.op.is_before_in_block(read):
                read.detach()
                block.insert_op_before(read, variable.op)
            values[source.value] = held[source.name]
        for op in derivation.steps:
            block.insert_op_before(op.clone(values), variable.op)
        variable.value.replace_all_uses_with(values[derivation.result])
        block.erase_op(variable.op)
