"""What a function and its ops record about the mesh."""

from xdsl.dialects import func
from xdsl.ir import Operation

from ..ir.bodies import expand
from ..ir.builder import ON
from ..ir.operation import DefinedOp
from ..ir.program import copy_of, ops_in
from .attributes import MeshAttr
from .placement import Mesh
from .submeshes import is_transfer, transfer

MESH = "mesh"
"""On a function: its mesh."""
LOCAL = "local"
"""On a function: it is lowered, so its values are one rank's shards."""
SHARDED = "sharded"
"""On a lowered input, state or fetch: its whole shape and its placement."""
DIST_ATTR = "dist_attr"
"""On an op: the placements of its operands and results."""


def mesh_of(function: Operation) -> Mesh:
    found = function.attributes.get(MESH)
    return found.data if isinstance(found, MeshAttr) else Mesh()


def is_local(function: Operation) -> bool:
    return LOCAL in function.attributes


def has_sub_meshes(function: func.FuncOp) -> bool:
    transfers = transfer.cls
    for op in ops_in(function.body.block):
        if ON in op.attributes or type(op) is transfers:
            return True
    return False


def on_whole_mesh(function: func.FuncOp) -> func.FuncOp:
    """A copy of a lowered function in which every rank holds all state and runs every op."""
    copy = copy_of(function)
    for op in ops_in(copy.body.block):
        op.attributes.pop(ON, None)
        if isinstance(op, DefinedOp) and is_transfer(op):
            expand(op)
    return copy
