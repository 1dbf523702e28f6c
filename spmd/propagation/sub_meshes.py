"""Choose the sub-mesh that each op runs on, from those that the user fixed."""

from collections import Counter
from collections.abc import Mapping

from xdsl.dialects import func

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
from ..routes import whole_bytes

Homes = Mapping[object, SubMesh]
"""By op."""


def _nearest(op: DefinedOp, homes: Homes, state: set[object], order: Mapping[object, int]) -> SubMesh | None:
    """Where the op's state is, or else most of the bytes that it reads, or else the newest of them."""
    weights, newest = Counter[SubMesh](), Counter[SubMesh]()
    for index, value in enumerate(op.operands):
        if (owner := value.owner) in homes and (tensor := meta_of_type(value.type)):
            weights[homes[owner]] += 0 if index in op.call.shape_only else whole_bytes(tensor) << 32 * (owner in state)
            newest[homes[owner]] = max(newest[homes[owner]], order[owner])
    # What every rank holds need not move, so it draws the op nowhere.
    return max(weights, key=lambda home: (bool(home), weights[home], newest[home]), default=None)


def _allowed(op: DefinedOp, home: SubMesh) -> SubMesh:
    """An annotation, and the input or state that it is on, need every rank along the axes of its placement."""
    annotation = annotation_of(op.results[0]) if is_op(op, pd.data, pd.parameter) else op
    if annotation is None or not is_op(annotation, dist.shard_tensor, dist.reshard):
        return home
    if ON in op.attributes and (both := sorted(set(home.axes) & set(annotation["placement"].axes))):
        what = "it" if annotation is op else repr(op["name"])
        raise PirkitError(f"{describe(op)}: {what} is on {home}, so it cannot be split over {both[0]!r}")
    return home.without(annotation["placement"].axes)


def homes_of(function: func.FuncOp) -> Homes:
    """The ops that run on less than the whole mesh. Control flow and unknown ops run everywhere.

    An op follows its operands. One whose operands were left open follows its readers, if they agree.
    """
    if not has_sub_meshes(function):
        return {}
    if is_pipelined(function) or PIPELINE in function.attributes:
        raise PirkitError(f"{describe(function)}: a pipeline assigns its own stages, so it cannot have sub-meshes")
    ops, ports = [op for op in ops_in(function.body.block) if isinstance(op, DefinedOp)], interface(function)
    homes, state = dict[object, SubMesh](), set[object](port.op for port in ports.state.values())
    trivial = [axis for axis, size in zip(*mesh_of(function)) if size == 1]
    order: dict[object, int] = {op: index for index, op in enumerate(ops)}
    writes = {port.op: ports.state[name].op for name, port in ports.writes.items() if name in ports.state}
    for op in ops:
        if (home := sub_mesh_of(op) if ON in op.attributes else _nearest(op, homes, state, order)) is not None:
            homes[op] = _allowed(op, home.without(trivial))
        if is_op(op, dist.shard_tensor) and op.operands[0].owner in state:
            state.add(op)
    for op in reversed(ops):
        if op not in homes and op not in writes:
            readers = [use.operation for value in op.results for use in value.uses if use.operation not in writes]
            if wanted := [homes.get(reader, EVERYWHERE) for reader in readers]:
                homes[op] = _allowed(op, SubMesh(frozenset.intersection(*wanted)))
    homes.update((write, homes.get(read, EVERYWHERE)) for write, read in writes.items())
    return {op: home for op, home in homes.items() if home}
