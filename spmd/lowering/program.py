"""Turn a program with placements into the one program that every rank runs."""

from xdsl.dialects import builtin, func

from ...dialects.dist.attributes import OpPlacementAttr
from ...dialects.dist.placement import OpPlacement
from ...dialects.dist.program import DIST_ATTR, LOCAL, has_sub_meshes, mesh_of
from ...dialects.errors import PirkitError
from ...dialects.ir.places import describe
from ...dialects.ir.program import ops_in
from ..propagation.solver import Placements, whole
from ..propagation.sub_meshes import homes_of
from .crossing import SubMeshLowering
from .local_ops import Fallback, Lowering


def lower(function: func.FuncOp, explain: bool = False) -> list[Fallback]:
    """Rewrite the function as one rank's. On an error it is left as it was. `explain` gives collectives reasons."""
    block, placements = function.body.block, Placements()
    for op in ops_in(block):
        attribute = op.attributes.get(DIST_ATTR)
        if isinstance(attribute, OpPlacementAttr):
            placements[op] = attribute.data
        elif op is block.last_op:
            placements[op] = OpPlacement(tuple(map(whole, op.operands)), ())
        else:
            raise PirkitError(f"{describe(op)}: it has no dist_attr; run spmd-propagate just before spmd-lower")
    mesh = mesh_of(function)
    if has_sub_meshes(function):
        lowering = SubMeshLowering(mesh, block, explain, homes_of(function))
    else:
        lowering = Lowering(mesh, block, explain)
    with lowering.builder:
        local = lowering.lower_block(block, None, placements)
    function.body.detach_block(block)
    function.body.add_block(local)
    function.attributes[LOCAL] = builtin.UnitAttr()
    return lowering.fallbacks
