"""Lower a program whose ops run on sub-meshes: each operand first goes to the ranks that read it."""

from collections.abc import Iterable, Sequence
from functools import lru_cache

from xdsl.ir import Block, Operation, SSAValue

from ...dialects.dist.placement import Mesh, Placement
from ...dialects.dist.submeshes import EVERYWHERE, SubMesh, SubMeshAttr
from ...dialects.errors import require
from ...dialects.ir.builder import ON
from ...dialects.types import meta_of
from ..propagation.choice import moving_cost
from ..propagation.solver import Placements, data_needs
from ..propagation.sub_meshes import Homes
from ..routes import route
from .local_ops import Copies, Lowering, Needs

_attribute = lru_cache(SubMeshAttr)


def _run_on(ops: Iterable[Operation], home: SubMesh) -> None:
    for op in ops:
        op.attributes.pop(ON, None)
        if home:
            op.attributes[ON] = _attribute(home)


class SubMeshLowering(Lowering):
    """While an op is lowered, `copies` shows only what its own sub-mesh holds."""

    def __init__(self, mesh: Mesh, block: Block, explain: bool, homes: Homes) -> None:
        super().__init__(mesh, block, explain)
        self.homes = homes
        self.held: dict[SSAValue, dict[SubMesh, Copies]] = {}

    def home(self, op: object) -> SubMesh:
        return self.homes.get(op, EVERYWHERE)

    def first_needs(self, ops: Sequence[Operation], placements: Placements) -> Needs:
        needs = ((op, *need) for op in reversed(ops) for need in data_needs(op, placements[op]))
        return {value: need if self.home(op) == self.home(value.owner) else None for op, value, need in needs}

    def lower_op(self, op: Operation, placements: Placements, first_needs: Needs, is_body: bool) -> None:
        if is_body:
            return super().lower_op(op, placements, first_needs, is_body)
        here, placement = self.home(op), placements[op]
        used = {axis for at in (*placement.operands, *placement.results) if at for axis in at.axes}
        require(used.isdisjoint(here.axes), f"its dist_attr {placement} needs ranks outside {here}")
        read = {value for value, _ in data_needs(op, placement)}
        for value, need in zip(op.operands, placement.operands):
            held = self.held.setdefault(value, {self.home(value.owner): self.copies[value]})
            self.copies[value] = held.setdefault(here, {})
            if need is None or self.home(value.owner) == here:
                continue
            if value in read or not meta_of(value).is_static:
                self.bring(value, need, here)
            else:
                mark = len(self.builder.ops)
                self.copies[value] = {need: self.need_shape(value, need)}
                _run_on(self.builder.ops[mark:], here)
        mark = len(self.builder.ops)
        super().lower_op(op, placements, first_needs, is_body)
        # The ops in a region have sub-meshes of their own.
        _run_on((made for made in self.builder.ops[mark:] if made.parent is self.builder.at), here)

    def bring(self, value: SSAValue, target: Placement, goal: SubMesh) -> None:
        """From the nearest copy on any sub-mesh, once for all readers."""
        held, tensor = self.held[value], meta_of(value)
        self.local_meta(tensor, target)
        sources = ((at, home) for home, copies in held.items() for at in copies if at)
        source, start = min(sources, key=lambda own: moving_cost(self.mesh, tensor, own[0], target, own[1], goal))
        current = held[start][source]
        for move in route(self.mesh, source, target, start, goal).moves:
            copies, mark = held.setdefault(move.home, {}), len(self.builder.ops)
            if move.result not in copies:
                self.keep(copies, move.result, self.emit(move, value, current, source, target))
                _run_on(self.builder.ops[mark:], move.home.without(move.axes))
            current = copies[move.result]
