"""Sub-meshes: the ranks at fixed positions along some axes, written `on = #dist.on<pp = 1>` on an op.

Before lowering, `on` asks for an op to run there. After it, the other ranks skip the op and never hold its results,
and only a `dist.transfer` takes a value to ranks that lack it.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from xdsl.ir import Data, Operation, SSAValue
from xdsl.irdl import irdl_attr_definition
from xdsl.parser import AttrParser
from xdsl.printer import Printer

from ..define.definition import dist, op
from ..define.dims import REDUCTIONS, Dims, Shaped, axis_of, replaced
from ..define.kinds import Ints, Tensor
from ..errors import PirkitError, ShapeError, require
from ..ir.builder import ON
from ..ir.operation import DefinedOp
from ..literals import parse_name, show_name
from .attributes import Group
from .placement import MICRO, Axes, Mesh, Placement, gathered_size, shard_size

EVERY = -1
"""As the source or the target of a transfer: each rank of the group."""


class SubMesh(frozenset[tuple[str, int]]):
    """Axes, each with a position along it. More of them mean fewer ranks; none, the whole mesh."""

    @property
    def axes(self) -> Axes:
        return tuple(sorted(axis for axis, _ in self))

    def holds(self, coordinates: Mapping[str, int]) -> bool:
        return all(coordinates.get(axis, position) == position for axis, position in self)

    def without(self, axes: Iterable[str]) -> SubMesh:
        freed = set(axes)
        return SubMesh(entry for entry in self if entry[0] not in freed)

    def at(self, axis: str, position: int) -> SubMesh:
        others = self.without([axis])
        return others if position == EVERY else SubMesh([*others, (axis, position)])

    def check(self, mesh: Mesh) -> None:
        Placement((self.axes,)).check(mesh, 1)
        for axis, position in sorted(self):
            is_position = type(position) is int and 0 <= position < mesh.ways([axis]) and axis != MICRO
            require(is_position, f"axis {axis!r} of the mesh {mesh} has no position {position!r}")

    def __str__(self) -> str:
        entries = [f"{show_name(axis)} = {position}" for axis, position in sorted(self)]
        return f"<{', '.join(entries)}>"


EVERYWHERE = SubMesh()


@irdl_attr_definition
class SubMeshAttr(Data[SubMesh]):
    """`#dist.on<pp = 1>`"""

    name = "dist.on"

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> SubMesh:
        def entry() -> tuple[str, int]:
            axis = parse_name(parser)
            parser.parse_punctuation("=")
            return axis, parser.parse_integer(allow_boolean=False)

        return SubMesh(parser.parse_comma_separated_list(parser.Delimiter.ANGLE, entry))

    def print_parameter(self, printer: Printer) -> None:
        printer.print_string(str(self.data))


@op(name="dist.transfer", exact=True)
def transfer(x: Tensor, *, over: Group, source: int, target: int, dim: Ints = (), kind: str = "") -> Tensor:
    """Send along one axis, from one position to another; -1 stands for every position.

    One source scatters along `dim`, or else sends copies. One target gathers along `dim`, or reduces by `kind`.
    """
    raise PirkitError("dist.transfer runs only in a program on a mesh")


@transfer.dims
def _(x: Shaped, *, over: Mesh, source: int, target: int, dim: Ints, kind: str) -> Dims:
    require(len(over.names) == 1, f"it goes along one axis, not {over}")
    fits = source != target and all(EVERY <= position < over.size for position in (source, target))
    require(fits, f"source {source} and target {target} are not two positions in {over}")
    require(kind in ("", *REDUCTIONS), f"kind {kind!r} is not one of {', '.join(REDUCTIONS)}")
    if source == EVERY:
        require(len(dim) + bool(kind) == 1, "from every position, it needs one dim to gather or a kind to reduce by")
    else:
        most_dims = 1 if target == EVERY else 0
        require(not kind and len(dim) <= most_dims, "from one position, it can only scatter one dim to all")
    if not dim:
        return Dims(x.like())
    size = x.shape[axis_of(dim[0], x.ndim)]
    size = gathered_size(size, over.size) if source == EVERY else shard_size(size, over.size)
    return Dims(x.like(replaced(x.dims, dim[0], size)))


@transfer.body
def _(x: Tensor, *, over: Mesh, source: int, target: int, dim: Ints, kind: str) -> Tensor:
    """What it comes to if every rank runs every op."""
    if source == EVERY:
        return dist.all_gather(x, over=over, dim=dim[0]) if dim else dist.all_reduce(x, over=over, kind=kind)
    copy = dist.broadcast(x, over=over, root=source)
    return dist.slice(copy, over=over, dim=dim[0]) if dim else copy


def is_transfer(op: object) -> bool:
    return getattr(op, "DEFINITION", None) is transfer


def sub_mesh_of(op: Operation) -> SubMesh:
    """The ranks that run an op."""
    found = op.attributes.get(ON)
    return found.data if isinstance(found, SubMeshAttr) else EVERYWHERE


def holders_of(value: SSAValue) -> SubMesh:
    """The ranks of a lowered program that hold a value."""
    maker: Any = value.owner if isinstance(value.owner, Operation) else value.owner.parent_op()
    runners = sub_mesh_of(maker)
    if is_transfer(maker):
        return runners.at(maker["over"].names[0], maker["target"])
    return runners


def check_reads(op: Operation) -> None:
    """In a lowered program, each rank that runs the op must hold its operands, and so must the rest of its group."""
    readers = sub_mesh_of(op)
    if isinstance(op, DefinedOp) and isinstance(over := op.call.attributes.get("over"), Mesh):
        require(not set(over.names) & set(readers.axes), f"it runs on {readers}, which is only a part of {over}")
        if is_transfer(op):
            readers = readers.at(over.names[0], op["source"])
    for index, value in enumerate(op.operands):
        if not holders_of(value) <= readers:
            where = f"on {readers}" if readers else "on every rank"
            raise ShapeError(f"it reads operand {index} {where}, but only {holders_of(value)} holds it")
