"""Turn a program with placements into the one program that every rank runs."""

from xdsl.dialects import builtin, func
from xdsl.ir import Block

from ...analysis.dead_code import remove_dead_code
from ...dialects.dist.attributes import OpPlacementAttr
from ...dialects.dist.placement import OpPlacement
from ...dialects.dist.program import DIST_ATTR, LOCAL, has_sub_meshes, mesh_of
from ...dialects.errors import PirkitError
from ...dialects.ir.places import describe
from ...dialects.ir.program import ops_in
from ..propagation.placements import Placements, replicated
from ..propagation.sub_meshes import assign_sub_meshes
from .fallbacks import Fallback
from .local_ops import Lowering
from .sub_meshes import SubMeshLowering


def _read_placements(block: Block) -> Placements:
    placements: Placements = {}
    for op in ops_in(block):
        attribute = op.attributes.get(DIST_ATTR)
        if isinstance(attribute, OpPlacementAttr):
            placements[op] = attribute.data
        elif op is block.last_op:
            placements[op] = OpPlacement(tuple(map(replicated, op.operands)), ())
        else:
            raise PirkitError(f"{describe(op)}: it has no dist_attr; run spmd-propagate just before spmd-lower")
    return placements


def lower(function: func.FuncOp, explain: bool = False) -> list[Fallback]:
    """Rewrite the function as one rank's. On an error it is left as it was. `explain` gives collectives reasons."""
    block = function.body.block
    placements = _read_placements(block)
    mesh = mesh_of(function)
    if has_sub_meshes(function):
        lowering = SubMeshLowering(mesh, block, explain, assign_sub_meshes(function))
    else:
        lowering = Lowering(mesh, block, explain)
    with lowering.builder:
        local = lowering.lower_block(block, placements)
    if lowering.dynamic.holders:
        remove_dead_code(local)  # whole sizes, where a rank's own have taken their place
    function.body.detach_block(block)
    function.body.add_block(local)
    function.attributes[LOCAL] = builtin.UnitAttr()
    return lowering.fallbacks.entries
