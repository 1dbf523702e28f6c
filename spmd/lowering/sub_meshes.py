"""Lower a program whose ops run on sub-meshes: each operand first goes to the ranks that read it."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache

from xdsl.ir import Block, Operation, SSAValue

from ...analysis.dataflow import outer_reads
from ...dialects.dist.placement import Mesh, OpPlacement, Placement
from ...dialects.dist.submeshes import EVERYWHERE, SubMesh, SubMeshAttr
from ...dialects.errors import require
from ...dialects.ir.builder import ON
from ...dialects.types import meta_of
from ..propagation.placements import Placements, data_needs
from ..propagation.sub_meshes import SubMeshes
from ..routes import resharding_cost, route
from .local_ops import Lowering, Positions
from .resharding import Copies

_shared_attribute = lru_cache(maxsize=1 << 10)(SubMeshAttr)


class SubMeshLowering(Lowering):
    """While an op is lowered, `copies` shows only what its own sub-mesh holds of its operands."""

    def __init__(self, mesh: Mesh, block: Block, explain: bool, sub_meshes: SubMeshes) -> None:
        super().__init__(mesh, block, explain, on_sub_meshes=bool(sub_meshes))
        self._sub_meshes = sub_meshes
        self._copies_by_sub_mesh: dict[SSAValue, dict[SubMesh, Copies]] = {}

    def first_need(self, value: SSAValue, order: Positions, placements: Placements) -> Placement | None:
        """A value for another sub-mesh is not reduced early: its route decides on which side that is cheaper."""
        first = self._first_data_use(value, order)
        if first is None or self._sub_mesh_of(value.owner) != self._sub_mesh_of(first[0]):
            return None
        return super().first_need(value, order, placements)

    def lower_op(self, op: Operation, placements: Placements, order: Positions) -> None:
        here = self._sub_mesh_of(op)
        placement = placements[op]
        used = {axis for at in (*placement.operands, *placement.results) if at for axis in at.axes}
        require(used.isdisjoint(here.axes), f"its dist_attr {placement} needs ranks outside {here}")
        if op.regions and here != EVERYWHERE:
            self._bring_outer_reads(op, here)
        self._bring_operands(op, placement, here)
        with self._running_on(here):
            super().lower_op(op, placements, order)

    def _sub_mesh_of(self, op: object) -> SubMesh:
        return self._sub_meshes.get(op, EVERYWHERE)

    def _bring_operands(self, op: Operation, placement: OpPlacement, here: SubMesh) -> None:
        read_for_data = {value for value, _ in data_needs(op, placement)}
        for value, need in zip(op.operands, placement.operands):
            made_on = self._sub_mesh_of(value.owner)
            held = self._copies_by_sub_mesh.setdefault(value, {made_on: self.copies[value]})
            self.copies[value] = held.setdefault(here, {})
            if need is None or made_on == here:
                continue
            if value in read_for_data or not meta_of(value).is_static:
                self._bring(value, need, here)
            else:
                with self._running_on(here):
                    self.copies[value] = {need: self.resharder.shape_at(value, need)}

    def _bring_outer_reads(self, op: Operation, here: SubMesh) -> None:
        """Other ranks do not enter the op's regions, so they send first. Any reduction waits for its reader."""
        for value in outer_reads(op):
            made_on = self._sub_mesh_of(value.owner)
            held = self._copies_by_sub_mesh.setdefault(value, {made_on: self.copies[value]})
            made = next(iter(held[made_on]))
            if made is not None and made_on != here:
                dims = tuple(tuple(axis for axis in axes if axis not in here.axes) for axes in made.dims)
                partial = tuple(entry for entry in made.partial if entry[0] not in here.axes)
                self._bring(value, Placement(dims, partial), here)

    def _bring(self, value: SSAValue, target: Placement, goal: SubMesh) -> None:
        """From the nearest copy on any sub-mesh, once for all readers."""
        held = self._copies_by_sub_mesh[value]
        tensor = meta_of(value)
        target.check(self.mesh, tensor.ndim)

        def cost_from(origin: tuple[Placement, SubMesh]) -> float:
            placement, sub_mesh = origin
            return resharding_cost(self.mesh, tensor, placement, target, sub_mesh, goal)

        origins = [(at, sub_mesh) for sub_mesh, copies in held.items() for at in copies if at is not None]
        if self._sub_mesh_of(self.resharder.current_op.parent_op()) != EVERYWHERE:
            origins = [(at, sub_mesh) for at, sub_mesh in origins if sub_mesh == goal]
        source, start = min(origins, key=cost_from)
        current = held[start][source]
        for move in route(self.mesh, source, target, start, goal).moves:
            copies = held.setdefault(move.sub_mesh, {})
            if move.result not in copies:
                # Senders and receivers both take part.
                with self._running_on(move.sub_mesh.without(move.axes)):
                    moved = self.resharder.emit(move, value, current, source, target)
                self.resharder.add_copy(copies, move.result, moved)
            current = copies[move.result]

    @contextmanager
    def _running_on(self, sub_mesh: SubMesh) -> Iterator[None]:
        """Put the ops that are built meanwhile on a sub-mesh. Those within their regions have their own."""
        start = len(self.builder.ops)
        yield
        for op in self.builder.ops[start:]:
            if op.parent is self.builder.at:
                op.attributes.pop(ON, None)
                if sub_mesh != EVERYWHERE:
                    op.attributes[ON] = _shared_attribute(sub_mesh)
