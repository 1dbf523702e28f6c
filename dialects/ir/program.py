"""A program is a module with one function. Its inputs, state and results are named ops in that function."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple, cast

import numpy as np
from xdsl.dialects import builtin, func
from xdsl.ir import Block, Operation, Region, SSAValue
from xdsl.utils.exceptions import DiagnosticException

from ..define.bodies import expand
from ..define.definition import pd
from ..define.kinds import TEXT, python_value
from ..dist.attributes import MeshAttr, ShardedAttr
from ..dist.jobs import MICRO_BATCHES, holders, is_pipelined, settings_of
from ..dist.ops import identity_of
from ..dist.pipeline import Pipeline
from ..dist.placement import MICRO, Mesh, Placement
from ..dist.submeshes import SubMeshAttr, check_reads, is_transfer, sub_mesh_of
from ..errors import PirkitError, ShapeError, require
from .builder import LAYER_PATH, ON
from .opaque import OpaqueOp
from .operation import DefinedOp
from .types import Meta, meta, meta_of

MESH, LOCAL, SHARDED, DIST_ATTR = "mesh", "local", "sharded", "dist_attr"
"""The function's mesh, and its mark once lowered; a lowered input's whole form; an op's placements."""
SAVED_STATE = "saved_state"
"""The names in the program's weights file, recorded once they differ from the program's own state."""


def new_program(block: Block) -> builtin.ModuleOp:
    block.add_op(func.ReturnOp())
    return builtin.ModuleOp([func.FuncOp("main", ((), ()), Region(block))])


def functions(module: builtin.ModuleOp) -> list[func.FuncOp]:
    found: list[func.FuncOp] = []
    for op in module.ops:
        if isinstance(op, builtin.ModuleOp):
            found += functions(op)
        elif isinstance(op, func.FuncOp) and op.body.blocks:
            found.append(op)
    return found


def main_function(module: builtin.ModuleOp) -> func.FuncOp:
    found = functions(module)
    if len(found) != 1:
        found = [function for function in found if function.sym_name.data == "main"]
    if len(found) != 1 or len(found[0].body.blocks) != 1:
        raise PirkitError(f"{place(module)}: a program is one func.func of one block, or has one named @main")
    return found[0]


def mesh_of(function: Operation) -> Mesh:
    found = function.attributes.get(MESH)
    return found.data if isinstance(found, MeshAttr) else Mesh()


def is_local(function: Operation) -> bool:
    return LOCAL in function.attributes


def ops_of_block(block: Block) -> Iterator[Operation]:
    """As `block.ops`, in a third of the time."""
    op = block.first_op
    while op is not None:
        following = op._next_op
        yield op
        op = following


def ops_in(block: Block) -> Iterator[Operation]:
    """Every op, each before those in its regions. The current op may be removed."""
    op = block.first_op
    while op is not None:
        following = op._next_op
        yield op
        for region in op.regions:
            for inner in region.blocks:
                yield from ops_in(inner)
        op = following


@lru_cache(maxsize=1 << 17)
def _number(value: int) -> builtin.IntAttr:
    made = object.__new__(builtin.IntAttr)
    vars(made)["data"] = value
    return made


_file_name = lru_cache(TEXT.encode)


def location(file: str, line: int, column: int) -> builtin.FileLineColLoc:
    """Column 0 means that `line` counts ops, as in a JSON file. xDSL's checked constructors are too slow per op."""
    made = object.__new__(builtin.FileLineColLoc)
    cast(Any, made).__dict__.update(filename=_file_name(file), line=_number(line), column=_number(column))
    return made


def place(op: Operation) -> str:
    """The file, and the line or the op's number in it."""
    at: Any = op
    while at is not None and not isinstance(at.location, builtin.FileLineColLoc):
        at = at.parent_op()
    if at is None:
        return "<program>"
    file, line, column = python_value(at.location.filename), at.location.line.data, at.location.column.data
    return file if not line else f"{file}:{line}:{column}" if column else f"{file}: op {line}"


def describe(op: Operation) -> str:
    """An op as errors name it: its place, its name and its layer."""
    name = op.paddle_name if isinstance(op, OpaqueOp) and "op_name" in op.properties else op.name
    layer = op.attributes.get(LAYER_PATH)
    return f"{place(op)}: {name}" + (f" in {python_value(layer)}" if layer is not None else "")


class Port(NamedTuple):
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

    def piece_of(self, whole: np.ndarray, mesh: Mesh, rank: int) -> np.ndarray:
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


def _port(op: DefinedOp, value: SSAValue) -> Port:
    name, own, sharded = op.call.attributes["name"], meta_of(value), op.attributes.get(SHARDED)
    if sharded is None or not isinstance(sharded, ShardedAttr):
        return Port(name, op, value, own, Placement.replicated(len(own.shape)))
    return Port(name, op, value, meta(sharded.data.shape, own.dtype), sharded.data.placement)


@dataclass(frozen=True)
class Interface:
    inputs: dict[str, Port]
    state: dict[str, Port]
    """Parameters and other persistables that the program reads."""
    fetches: dict[str, Port]
    writes: dict[str, Port]


def interface(function: func.FuncOp) -> Interface:
    found = Interface({}, {}, {}, {})
    tables = {pd.data: found.inputs, pd.parameter: found.state, pd.fetch: found.fetches, pd.write_back: found.writes}
    for op in ops_of_block(function.body.block):
        if isinstance(op, DefinedOp) and (table := tables.get(op.DEFINITION)) is not None:
            if table is found.inputs and op["persistable"]:
                table = found.state
            port = _port(op, next(iter(op.results or op._operands)))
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


def verify(module: builtin.ModuleOp) -> None:
    """Check every op, and that each value is defined before it is used. Errors name one op, not the module."""
    _verify_block(module.body.block, set(), Mesh())
    for function in functions(module):
        if len(function.body.blocks) == 1:
            _verify_interface(function)
            _verify_sub_meshes(function)
        if is_pipelined(function):
            try:
                Pipeline.of(function).check(function, mesh_of(function))
            except ShapeError as error:
                raise PirkitError(f"{describe(function)}: {error}") from None


def _verify_interface(function: func.FuncOp) -> None:
    ports = interface(function)
    for name, write in ports.writes.items():
        read = ports.state.get(name)
        if read and not (read.meta.admits(write.meta.shape, write.meta.dtype) and read.placement == write.placement):
            raise PirkitError(f"{describe(write.op)}: {name!r} is {read.meta}, but {write.meta} is written to it")


def has_sub_meshes(function: func.FuncOp) -> bool:
    return any(ON in op.attributes or is_transfer(op) for op in ops_in(function.body.block))


def on_whole_mesh(function: func.FuncOp) -> func.FuncOp:
    """A copy of a lowered function in which every rank holds all state and runs every op."""
    copy = function.clone()
    for op in ops_in(copy.body.block):
        op.attributes.pop(ON, None)
        if isinstance(op, DefinedOp) and is_transfer(op):
            expand(op)
    return copy


def _verify_sub_meshes(function: func.FuncOp) -> None:
    if not has_sub_meshes(function):
        return
    ports = interface(function)
    stored: dict[Operation, Operation]
    stored = {write.op: ports.state[name].op for name, write in ports.writes.items() if name in ports.state}
    for op in ops_in(function.body.block):
        try:
            require(not is_pipelined(function), "a pipeline assigns its own stages, so it cannot have sub-meshes")
            is_valid = ON not in op.attributes or isinstance(op.attributes[ON], SubMeshAttr)
            require(is_valid, "its attribute on must be a sub-mesh, such as #dist.on<pp = 1>")
            sub_mesh_of(op).check(mesh_of(function))
            if is_local(function):
                check_reads(op)
                home = sub_mesh_of(stored.get(op, op))
                require(home == sub_mesh_of(op), f"the state is on {home}, so it must be written there")
            else:
                require(not is_transfer(op), "transfers belong in a function that is marked local")
        except ShapeError as error:
            raise PirkitError(f"{describe(op)}: {error}") from None


def _verify_block(block: Block, defined: set[SSAValue], mesh: Mesh) -> None:
    own = list[SSAValue](block.args)
    defined.update(own)
    for op in ops_of_block(block):
        try:
            if not defined.issuperset(op._operands):
                index = next(i for i, operand in enumerate(op.operands) if operand not in defined)
                raise ShapeError(f"operand {index} is used before it is defined, or outside its region")
            if isinstance(op, DefinedOp):
                op.check()
                if op.name.startswith("dist.") or SHARDED in op.attributes:
                    _verify_axes(op, mesh)
                if op.DEFINITION.effect and "name" in op.DEFINITION.attribute and _is_nested(block):
                    raise ShapeError("inputs, state and fetches belong in the function's own block")
            else:
                for region in op.regions:
                    if len(region.blocks) == 1:
                        _verify_block(region.block, defined, _axes_within(op) if MESH in op.attributes else mesh)
                    else:
                        region.verify()
                op.verify_()
        except (ShapeError, DiagnosticException) as error:
            raise PirkitError(f"{describe(op)}: {str(error).splitlines()[0]}") from None
        defined.update(op.results)
        own += op.results
    defined.difference_update(own)


def _axes_within(function: Operation) -> Mesh:
    mesh, count = mesh_of(function), python_value(function.attributes.get(MICRO_BATCHES))
    return Mesh((*mesh.names, MICRO), (*mesh.sizes, count)) if isinstance(count, int) else mesh


def _is_nested(block: Block) -> bool:
    return not isinstance(block.parent_op(), func.FuncOp | builtin.ModuleOp)


def _verify_axes(op: DefinedOp, mesh: Mesh) -> None:
    for value in op.call.attributes.values():
        if isinstance(value, Placement):
            value.check(mesh, len(value.dims))
        elif isinstance(value, Mesh):
            Placement((value.names,)).check(mesh, 1)
            if mesh.along(value.names) != value:
                raise ShapeError(f"the group {value} does not fit the mesh {mesh}")
    if isinstance(sharded := op.attributes.get(SHARDED), ShardedAttr):
        own, (shape, placement) = meta_of(op.results[0] if op.results else op.operands[0]), sharded.data
        placement.check(mesh, len(shape))
        if not own.admits(placement.local_shape(shape, mesh), own.dtype):
            raise ShapeError(f"{own} is not a piece of {sharded.data}")
