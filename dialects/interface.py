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
        if not sub_mesh_of(self.op).holds(mesh.coordinates(rank)):
            return False
        stages, function = holders(self.op), self.op.parent_op()
        return stages is None or function is None or mesh.coordinates(rank)[settings_of(function)["axis"]] in stages

    def shard_of(self, whole: np.ndarray, mesh: Mesh, rank: int) -> np.ndarray:
        """Of a partial value, the first rank holds all."""
        piece, here = whole[(*self.placement.piece(whole.shape, mesh, rank), ...)], mesh.coordinates(rank)
        others = [kind for axis, kind in self.placement.partial if here[axis]]
        return np.full_like(piece, identity_of(others[0], piece.dtype)) if others else piece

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
    return isinstance(op, DefinedOp) and (
        op.DEFINITION is pd.parameter or (op.DEFINITION is pd.data and op["persistable"])
    )


def _port(op: DefinedOp, value: SSAValue) -> Variable:
    name, own, sharded = op.call.attributes["name"], meta_of(value), op.attributes.get(SHARDED)
    if sharded is None or not isinstance(sharded, ShardedAttr):
        return Variable(name, op, value, own, Placement.replicated(len(own.shape)))
    return Variable(name, op, value, meta(sharded.data.shape, own.dtype), sharded.data.placement)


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
        if isinstance(op, DefinedOp) and (table := tables.get(op.DEFINITION)) is not None:
            if table is found.inputs and op["persistable"]:
                table = found.state
            port = _port(op, next(iter(op.results or operands_of(op))))
            others = found.inputs if table is found.state else found.state if table is found.inputs else ()
            if port.name in table or port.name in others:
                raise PirkitError(f"{describe(op)}: the name {port.name!r} is used twice")
            table[port.name] = port
    return found


def saved_state(function: func.FuncOp) -> Sequence[str]:
    """The names of the tensors in the program's `.pdiparams`, in the file's order."""
    recorded = function.attributes.get(SAVED_STATE)
    own = (name for name, port in interface(function).state.items() if not port.is_added)
    return sorted(own if recorded is None else python_value(recorded), key=str.encode)
