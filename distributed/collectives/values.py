"""The collectives on IR values. They add `dist` ops, and make the program one that every rank runs on its own values.

The IR is pure, so a result lands in an argument by making that `Value` object stand for the new op's result.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

from xdsl.dialects.builtin import UnitAttr

from ... import pir
from ...dialects.define.definition import dist, pd
from ...dialects.dist.meshes import Grid
from ...dialects.dist.placement import Mesh
from ...dialects.dist.program import LOCAL, is_local
from ...dialects.errors import ShapeError, require
from ...dialects.ir.builder import Symbol
from ...dialects.ir.operation import is_op
from ...dialects.ir.program import main_function, ops_in
from ...dialects.types import DYNAMIC, is_float, meta_of, wide
from ...pir import Value
from ...pir.building.builder import state_name
from ...pir.building.calls import ProgramBuilder
from ...pir.objects.handles import rebind
from ..auto_parallel.meshes import Placement, ProcessMesh, entered_mesh, read_placements
from ..auto_parallel.views import called_as, grid_of, set_grid
from .groups import Group, get_world_size
from .tasks import Task


def is_value(tensor: Any) -> bool:
    return isinstance(tensor, Value)


def refuse_transfer(caller: str, tensor: Any) -> None:
    if is_value(tensor):
        with called_as(caller):
            raise ShapeError("all ranks run one program, so it has no transfers; reshard the value to another mesh")


class _Call:
    """One collective: its builder, the mesh axes of its group, and the global ranks along them."""

    def __init__(self, builder: ProgramBuilder, group: Group | None) -> None:
        require(group is None or isinstance(group, Group), f"group must be a Group, not {group!r}")
        self.builder, self.function = builder, main_function(builder.module)
        own, entered = grid_of(self.function), entered_mesh()
        if group and group.axes:
            (self.grid, self.over), self.ranks = group.axes, group.ranks
        else:
            world = Grid(Mesh(("world",), (get_world_size(),)), tuple(range(get_world_size())))
            self.grid = entered._grid if entered else own or world
            self.over, self.ranks = self.grid.mesh, list(self.grid.processes)
            require(
                group is None or group.ranks == self.ranks,
                "all ranks run one program, so its groups must lie along a mesh; use ProcessMesh.get_group",
            )
        require(own in (None, self.grid), f"the group is of the mesh {self.grid}, but the program has {own}")
        if not is_local(self.function):
            require(
                not any(is_op(op, dist.shard_tensor, dist.reshard) for op in ops_in(self.function.body.block)),
                "the program's values are annotated whole tensors, and lowering adds their collectives; "
                "use reshard, or else dtensor_to_local in place of shard_tensor",
            )

    def read(self, tensor: Any) -> Symbol:
        require(is_value(tensor), f"expected a Value, got {type(tensor).__name__}")
        ssa = self.builder.admit(tensor)
        require(ssa is not None, "a fake value holds no tensor")
        return Symbol(ssa)

    def place(self, rank: Any) -> int:
        require(rank in self.ranks, f"{rank!r} is not one of the group's global ranks, {self.ranks}")
        return self.ranks.index(rank)

    def rows(self, given: Any) -> Symbol:
        """A tensor with a part of its rows for each member: a list's tensors, stacked, or the one that is given."""
        if isinstance(given, list | tuple):
            require(len(given) == self.over.size, f"the list needs {self.over.size} values, but has {len(given)}")
            return pd.stack([self.read(item) for item in given])
        x = self.read(given)
        fits = x.shape and (x.shape[0] == DYNAMIC or x.shape[0] % self.over.size == 0)
        require(fits, f"cannot cut the rows of a {meta_of(x.value)} into {self.over.size} equal parts")
        return x

    def reduced(self, x: Symbol, kind: str, op: Any = dist.all_reduce, **attributes: Any) -> Symbol:
        if kind != "avg":
            return op(x, over=self.over, kind=kind, **attributes)
        require(is_float(x.dtype), f"cannot take the avg of {x.dtype} tensors")
        is_narrow = wide(x.dtype) != x.dtype
        mean = op(pd.cast(x, dtype=wide(x.dtype)) if is_narrow else x, over=self.over, **attributes) / self.over.size
        return pd.cast(mean, dtype=x.dtype) if is_narrow else mean

    def land(self, targets: Sequence[Any], results: Sequence[Symbol]) -> None:
        """State is written back too, as it would be by an op that works in place."""
        old = [self.read(target).value for target in targets]
        require(len(set(old)) == len(old) == len(results), f"the list needs {len(results)} different values")
        for before, result in zip(old, results):
            given, made = meta_of(before), meta_of(result.value)
            fits = given.admits(made.shape, made.dtype) or made.admits(given.shape, given.dtype)
            require(fits, f"a result is {made}, but the value for it is {given}")
            require(before.owner.parent is self.builder.block, "a value from outside a region cannot change within it")
        for target, before, result in zip(targets, old, results):
            if name := state_name(before):
                self.builder.store(result, name)
            rebind(target, result.value)

    def land_list(self, out: Any, stacked: Symbol) -> None:
        require(isinstance(out, list), f"the results of a list land in a list, not in a {type(out).__name__}")
        if out:
            self.land(out, pd.unbind(stacked))
        else:
            out += pir.wrap(pd.unbind(stacked))


@contextmanager
def _calling(caller: str, group: Group | None) -> Iterator[_Call]:
    """An error leaves the program as it was."""
    with called_as(caller), pir.builder() as builder:
        call = _Call(builder, group)
        yield call
    set_grid(call.function, call.grid)
    call.function.attributes[LOCAL] = UnitAttr()


class _Started(Task):
    """The ops that are added before its `wait` may run while the all-reduce does."""

    def __init__(self, tensor: Value) -> None:
        self._tensor = tensor

    def is_completed(self) -> bool:
        return not is_op(self._tensor.ssa.owner, dist.all_reduce_start)

    def wait(self, timeout: timedelta | float | None = None) -> bool:
        wait(self._tensor)
        return True


def wait(tensor: Value) -> None:
    if is_op(tensor.ssa.owner, dist.all_reduce_start):
        with pir.builder():
            rebind(tensor, dist.wait(tensor).value)


def all_reduce(group: Group | None, tensor: Value, kind: str, sync: bool) -> Task:
    with _calling("all_reduce", group) as call:
        x = call.read(tensor)
        is_started = not sync and kind != "avg" and not state_name(x.value)
        call.land([tensor], [call.reduced(x, kind, dist.all_reduce_start if is_started else dist.all_reduce)])
    return _Started(tensor) if is_started else Task()


def reduce(group: Group | None, tensor: Value, dst: int, kind: str) -> Task:
    with _calling("reduce", group) as call:
        x, index = call.read(tensor), dist.axis_index(over=call.over)
        is_root = pd.equal(pd.full_like(x, value=call.place(dst), dtype="int64"), index)
        call.land([tensor], [pd.where(is_root, call.reduced(x, kind), x)])
    return Task()


def broadcast(group: Group | None, tensor: Value, src: int) -> Task:
    with _calling("broadcast", group) as call:
        call.land([tensor], [dist.broadcast(call.read(tensor), over=call.over, root=call.place(src))])
    return Task()


def _land_gathered(call: _Call, out: Any, tensor: Value) -> None:
    x = call.read(tensor)
    is_stacked = not is_value(out) or len(out.shape) > len(x.shape)
    gathered = dist.all_gather(pd.unsqueeze(x, axis=[0]) if is_stacked else x, over=call.over, dim=0)
    if is_value(out):
        call.land([out], [gathered])
    else:
        call.land_list(out, gathered)


def all_gather(group: Group | None, out: Any, tensor: Value) -> Task:
    with _calling("all_gather", group) as call:
        _land_gathered(call, out, tensor)
    return Task()


def gather(group: Group | None, tensor: Value, out: Any, dst: int) -> Task:
    """All ranks run one program, so all get the results. A full list would have to keep its values on the others."""
    with _calling("gather", group) as call:
        call.place(dst)
        require(isinstance(out, list) and not out, "all ranks run one program, so each must give an empty list")
        _land_gathered(call, out, tensor)
    return Task()


def _own_part(rows: Symbol, given: Any) -> Symbol:
    return rows if is_value(given) else pd.squeeze(rows, axis=[0])


def scatter(group: Group | None, tensor: Value, given: Any, src: int) -> Task:
    with _calling("scatter", group) as call:
        require(given is not None, "all ranks run one program, so each must give the list; that of src counts")
        whole = dist.broadcast(call.rows(given), over=call.over, root=call.place(src))
        call.land([tensor], [_own_part(dist.slice(whole, over=call.over, dim=0), given)])
    return Task()


def reduce_scatter(group: Group | None, tensor: Value, given: Any, kind: str) -> Task:
    with _calling("reduce_scatter", group) as call:
        call.land([tensor], [_own_part(call.reduced(call.rows(given), kind, dist.reduce_scatter, dim=0), given)])
    return Task()


def alltoall(group: Group | None, caller: str, out: Any, given: Any, *sizes: Sequence[int] | None) -> Task:
    with _calling(caller, group) as call:
        x = call.rows(given)
        for cuts in (list(cuts) for cuts in sizes if cuts is not None and len(cuts)):
            is_even = cuts == cuts[:1] * call.over.size and x.shape[0] in (DYNAMIC, sum(cuts))
            require(is_even, f"in a program the parts must be equal and cover the rows, unlike {cuts}")
        exchanged = dist.all_to_all(x, over=call.over, split_dim=0, concat_dim=0)
        if is_value(given):
            call.land([out], [exchanged])
        else:
            call.land_list(out, exchanged)
    return Task()


def _along_mesh(
    call: _Call, x: Symbol, mesh: ProcessMesh, placements: Sequence[Placement]
) -> tuple[list[tuple[Mesh, int]], list[tuple[Mesh, str]]]:
    """The axes that split each dimension, and those along which the tensor is partial."""
    splits, partial = read_placements(mesh, placements, len(x.shape))
    axes = [(call.over.along(mesh.dim_names[i] for i in own), dim) for dim, own in enumerate(splits) if own]
    return axes, [(call.over.along([mesh.dim_names[i]]), kind) for i, kind in partial]


def _whole_group(mesh: Any) -> Group:
    require(isinstance(mesh, ProcessMesh), f"expected a ProcessMesh, got {type(mesh).__name__}")
    return Group(-1, mesh.process_ids, axes=(mesh._grid, mesh._grid.mesh))


def dtensor_to_local(dist_tensor: Value, mesh: ProcessMesh, placements: Sequence[Placement]) -> Value:
    """Each rank's shard of a value that all ranks hold whole, such as an input. Nothing is sent."""
    with _calling("dtensor_to_local", _whole_group(mesh)) as call:
        x = call.read(dist_tensor)
        splits, partial = _along_mesh(call, x, mesh, placements)
        for over, dim in splits:
            x = dist.slice(x, over=over, dim=dim)
        for over, kind in partial:
            x = dist.to_partial(x, over=over, kind=kind)
        return pir.wrap(x if splits or partial else pd.assign(x))


def dtensor_from_local(local_tensor: Value, mesh: ProcessMesh, placements: Sequence[Placement]) -> Value:
    """On every rank, the whole tensor of which each rank's value is that shard. A fetch needs the same on all."""
    with _calling("dtensor_from_local", _whole_group(mesh)) as call:
        x = call.read(local_tensor)
        splits, partial = _along_mesh(call, x, mesh, placements)
        for over, kind in partial:
            x = dist.all_reduce(x, over=over, kind=kind)
        for over, dim in splits:
            x = dist.all_gather(x, over=over, dim=dim)
        return pir.wrap(x if splits or partial else pd.assign(x))
