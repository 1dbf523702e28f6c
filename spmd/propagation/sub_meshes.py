"""Choose the sub-mesh that each op runs on, from those that the user fixed.

Going forward, an op follows its operands. Going backward, an op whose operands were left open follows its readers, as
far as they agree. State is written where it is read. Control flow and unknown ops run on the whole mesh.
An op with regions may be given a sub-mesh, and then all within it runs there.
"""

from collections import Counter
from collections.abc import Container, Mapping

from xdsl.dialects import func

from ...analysis.cost.sizes import assumed_bytes
from ...dialects.define.definition import dist, pd
from ...dialects.dist.jobs import PIPELINE, is_pipelined
from ...dialects.dist.program import has_sub_meshes, mesh_of
from ...dialects.dist.submeshes import EVERYWHERE, SubMesh, sub_mesh_of
from ...dialects.errors import PirkitError
from ...dialects.interface import interface
from ...dialects.ir.builder import ON
from ...dialects.ir.operation import DefinedOp, is_op
from ...dialects.ir.places import describe
from ...dialects.ir.program import ops_in
from ...dialects.types import meta_of_type
from ..annotation.constraints import annotation_of

SubMeshes = Mapping[object, SubMesh]
"""By op. An op that is not listed runs on the whole mesh."""
_STATE_WEIGHT = 1 << 32
"""A byte of state outweighs any activation: ops go to their parameters, never the other way."""


def assign_sub_meshes(function: func.FuncOp) -> SubMeshes:
    """The ops that run on less than the whole mesh."""
    if not has_sub_meshes(function):
        return {}
    if is_pipelined(function) or PIPELINE in function.attributes:
        raise PirkitError(f"{describe(function)}: a pipeline assigns its own stages, so it cannot have sub-meshes")
    ops = [op for op in ops_in(function.body.block) if isinstance(op, DefinedOp)]
    named = interface(function)
    state_ops: set[object] = {entry.op for entry in named.state.values()}
    replaced_state = {write.op: named.state[name].op for name, write in named.writes.items() if name in named.state}
    mesh = mesh_of(function)
    trivial_axes = [axis for axis, size in zip(mesh.names, mesh.sizes) if size == 1]
    position: dict[object, int] = {op: index for index, op in enumerate(ops_in(function.body.block))}

    assigned: dict[object, SubMesh] = {}
    for op in function.body.block.ops:
        if op.regions and ON in op.attributes:
            assigned.update(dict.fromkeys(op.walk(), sub_mesh_of(op).without(trivial_axes)))
    for op in ops:
        if op in assigned:
            continue
        sub_mesh = sub_mesh_of(op) if ON in op.attributes else _near_operands(op, assigned, state_ops, position)
        if sub_mesh is not None:
            assigned[op] = _widened_for_constraint(op, sub_mesh.without(trivial_axes))
        if is_op(op, dist.shard_tensor) and op.operands[0].owner in state_ops:
            state_ops.add(op)
    for op in reversed(ops):
        if op in assigned or op in replaced_state:
            continue
        sub_mesh = _around_readers(op, assigned, ignored=replaced_state)
        if sub_mesh is not None:
            assigned[op] = _widened_for_constraint(op, sub_mesh)
    for write, read in replaced_state.items():
        assigned[write] = assigned.get(read, EVERYWHERE)
    return {op: sub_mesh for op, sub_mesh in assigned.items() if sub_mesh != EVERYWHERE}


def _near_operands(
    op: DefinedOp, assigned: SubMeshes, state_ops: set[object], position: Mapping[object, int]
) -> SubMesh | None:
    """Where the op's state is, or else most of the bytes that it reads, or else the newest of them."""
    weight = Counter[SubMesh]()
    newest: dict[SubMesh, int] = {}
    for index, value in enumerate(op.operands):
        sub_mesh = assigned.get(value.owner)
        if sub_mesh is None or meta_of_type(value.type) is None:
            continue
        newest[sub_mesh] = max(newest.get(sub_mesh, 0), position[value.owner])
        if index not in op.call.shape_only:
            byte_weight = _STATE_WEIGHT if value.owner in state_ops else 1
            weight[sub_mesh] += assumed_bytes(value) * byte_weight

    def attraction(sub_mesh: SubMesh) -> tuple[bool, int, int]:
        # What every rank holds need not move, so it draws the op nowhere.
        return sub_mesh != EVERYWHERE, weight[sub_mesh], newest[sub_mesh]

    return max(newest, key=attraction, default=None)


def _around_readers(op: DefinedOp, assigned: SubMeshes, ignored: Container[object]) -> SubMesh | None:
    """The smallest sub-mesh that holds those of all the op's readers."""
    readers = [use.operation for value in op.results for use in value.uses if use.operation not in ignored]
    if not readers:
        return None
    positions = [assigned.get(reader, EVERYWHERE) for reader in readers]
    return SubMesh(frozenset.intersection(*positions))


def _widened_for_constraint(op: DefinedOp, sub_mesh: SubMesh) -> SubMesh:
    """An annotation, and the input or state that it is on, need every rank along the axes of its placement."""
    annotation = annotation_of(op.results[0]) if is_op(op, pd.data, pd.parameter) else op
    if annotation is None or not is_op(annotation, dist.shard_tensor, dist.reshard):
        return sub_mesh
    split_axes = annotation["placement"].axes
    conflicting = [axis for axis in sub_mesh.axes if axis in split_axes]
    if conflicting and ON in op.attributes:
        what = "it" if annotation is op else repr(op["name"])
        raise PirkitError(f"{describe(op)}: {what} is on {sub_mesh}, so it cannot be split over {conflicting[0]!r}")
    return sub_mesh.without(split_axes)
