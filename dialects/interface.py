"""A program's inputs, state and results, which are named ops in its function."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from xdsl.dialects import func
from xdsl.ir import SSAValue

from .define.definition import pd
from .define.kinds import python_value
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
from .types import Meta, meta, meta_of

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

    def shard_of(self, whole: np.ndarray, mesh: Mesh, rank: int) -> np.ndarray:
        """Of a partial value, the first rank holds all."""
        slices = self.placement.piece(whole.shape, mesh, rank)
        shard = whole[(*slices, ...)]
        coordinates = mesh.coordinates(rank)
        for axis, kind in self.placement.partial:
            if coordinates[axis] != 0:
                return np.full_like(shard, identity_of(kind, shard.dtype))
        return shard

    @property
    def is_added(self) -> bool:
        """Whether it is state that carries its own first value."""
        return self.op.DEFINITION is pd.data and bool(self.op["initial"] or self.op["initial_from"])

    def value_in(self, given: Mapping[str, np.ndarray]) -> np.ndarray | None:
        if self.name in given or not self.is_added:
            return given.get(self.name)
        if self.op["initial"]:
            return np.full(self.meta.shape, self.op["initial"][0]).astype(self.meta.dtype)
        source = given.get(self.op["initial_from"])
        return None if source is None else source.astype(self.meta.dtype)


def is_state(op: object) -> bool:
    """Whether the op reads a parameter or another persistable."""
    if not isinstance(op, DefinedOp):
        return False
    return op.DEFINITION is pd.parameter or (op.DEFINITION is pd.data and op["persistable"])


def _variable_of(op: DefinedOp) -> Variable:
    name = op.call.attributes["name"]
    value = next(iter(op.results or operands_of(op)))
    local = meta_of(value)
    sharded = op.attributes.get(SHARDED)
    if sharded is None or not isinstance(sharded, ShardedAttr):
        return Variable(name, op, value, local, Placement.replicated(local.ndim))
    return Variable(name, op, value, meta(sharded.data.shape, local.dtype), sharded.data.placement)


@dataclass(frozen=True)
class Interface:
    inputs: dict[str, Variable]
    state: dict[str, Variable]
    """Parameters and other persistables that the program reads."""
    fetches: dict[str, Variable]
    writes: dict[str, Variable]


def interface(function: func.FuncOp) -> Interface:
    found = Interface({}, {}, {}, {})
    tables = {pd.data: found.inputs, pd.parameter: found.state, pd.fetch: found.fetches, pd.write_back: found.writes}
    for op in ops_of_block(function.body.block):
        if not isinstance(op, DefinedOp) or op.DEFINITION not in tables:
            continue
        table = found.state if is_state(op) else tables[op.DEFINITION]
        variable = _variable_of(op)
        if op.results:  # inputs and state share their names
            is_taken = variable.name in found.inputs or variable.name in found.state
        else:
            is_taken = variable.name in table
        if is_taken:
            raise PirkitError(f"{describe(op)}: the name {variable.name!r} is used twice")
        table[variable.name] = variable
    return found


def saved_state(function: func.FuncOp) -> Sequence[str]:
    """The names of the tensors in the program's `.pdiparams`, in the file's order."""
    state = interface(function).state
    if SAVED_STATE in function.attributes:
        names = python_value(function.attributes[SAVED_STATE])
    else:
        names = [name for name, variable in state.items() if not variable.is_added]
    return sorted(names, key=str.encode)
