"""Fit each process mesh that a program meets into its function's one mesh."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from weakref import WeakKeyDictionary

from xdsl.dialects import func
from xdsl.ir import Operation

from ...dialects.define.definition import dist
from ...dialects.define.kinds import INT64, ListKind, python_value
from ...dialects.dist.attributes import MeshAttr, PlacementAttr
from ...dialects.dist.jobs import PIPELINE
from ...dialects.dist.meshes import Grid, View, unify
from ...dialects.dist.placement import Axes, Mesh, Placement
from ...dialects.dist.program import DIST_ATTR, MESH, is_local, mesh_of
from ...dialects.dist.submeshes import EVERYWHERE, SubMesh, SubMeshAttr, sub_mesh_of
from ...dialects.errors import ShapeError, require
from ...dialects.ir.builder import ON
from ...dialects.ir.operation import is_op
from ...dialects.ir.program import main_function, ops_in
from ...pir import Program
from ...pir.objects.handles import users_line

PROCESSES = "processes"
"""On a function: the process at each rank of its mesh, unless these are 0, 1, 2 and so on."""

_known = WeakKeyDictionary[Program, tuple[Grid, dict[Grid, View]]]()
"""The views found so far, for as long as the function keeps that mesh. Finding one reads the whole program."""


@contextmanager
def called_as(caller: str) -> Iterator[None]:
    """Errors name the user's line and the call."""
    try:
        yield
    except ShapeError as error:
        line = users_line()
        raise ShapeError(f"{line}: {caller}: {str(error).removeprefix(f'{line}: ')}") from None


def grid_of(function: func.FuncOp) -> Grid | None:
    mesh, recorded = mesh_of(function), function.attributes.get(PROCESSES)
    return Grid(mesh, tuple(python_value(recorded) if recorded else range(mesh.size))) if mesh.names else None


def set_grid(function: func.FuncOp, grid: Grid) -> None:
    function.attributes[MESH] = MeshAttr(grid.mesh)
    function.attributes.pop(PROCESSES, None)
    if grid.processes != tuple(range(grid.mesh.size)):
        function.attributes[PROCESSES] = ListKind(INT64).encode(grid.processes)


def _part(whole: Grid, on: SubMesh) -> Grid:
    mesh, processes = whole
    held = tuple(process for rank, process in enumerate(processes) if on.holds(mesh.coordinates(rank)))
    return Grid(mesh.along(name for name in mesh.names if name not in on.axes), held)


def _renamed(placement: Placement, axes: Mapping[str, Axes]) -> Placement:
    dims = tuple(tuple(new for old in entry for new in axes[old]) for entry in placement.dims)
    return Placement(dims, tuple(sorted((new, kind) for old, kind in placement.partial for new in axes[old])))


def view_of(program: Program, grid: Grid) -> tuple[View, bool]:
    """The view, and whether annotations must say which ranks they are on. The function's mesh may grow or be cut."""
    function = main_function(program.module)
    require(
        not is_local(function),
        "the program is lowered or calls collectives, so its values are each rank's own; "
        "dtensor_to_local takes a rank's shard of one",
    )
    whole, views = _known.get(program, (None, {}))
    if whole != grid_of(function) or grid not in views:
        views = _admit(function, grid, views if whole == grid_of(function) else {})
        _known[program] = grid_of(function) or grid, views
    return views[grid], any(view.on for view in views.values())


def _admit(function: func.FuncOp, grid: Grid, known: dict[Grid, View]) -> dict[Grid, View]:
    before, ops = grid_of(function), list(ops_in(function.body.block))
    placed = [op for op in ops if ON in op.attributes or is_op(op, dist.shard_tensor, dist.reshard)]
    sub_meshes = sorted({sub_mesh_of(op) for op in placed} or [EVERYWHERE], key=sorted)
    parts = {on: _part(before, on) for on in sub_meshes} if before else {}
    grids = [*parts.values(), grid]
    mesh, views = unify(grids)
    require(
        all(each in views for each in grids),
        f"the mesh {grid} cuts across the axes of the program's {before}; reshape or reorder one of them",
    )
    after = Grid(mesh, _processes(mesh, views))
    if after != before:
        require(PIPELINE not in function.attributes, f"the program is a pipeline on {before}, so it cannot take {grid}")
        set_grid(function, after)
        for op in ops:
            op.attributes.pop(DIST_ATTR, None)
    for op in placed if parts else ():
        part = parts[sub_mesh_of(op)]
        _move(op, part, views[part], any(view.on for view in views.values()))
    return known | views if after == before else views


def _processes(mesh: Mesh, views: Mapping[Grid, View]) -> tuple[int, ...]:
    found: dict[int, int] = {}
    for grid, view in views.items():
        over = mesh.along(axis for axes in view.axes for axis in axes)
        for place, process in enumerate(grid.processes):
            found[mesh.rank(dict(view.on) | over.coordinates(place))] = process
    return tuple(found[rank] for rank in range(mesh.size))


def _move(op: Operation, part: Grid, view: View, has_parts: bool) -> None:
    if is_op(op, dist.shard_tensor, dist.reshard) and isinstance(old := op.properties["placement"], PlacementAttr):
        op.properties["placement"] = PlacementAttr(_renamed(old.data, dict(zip(part.mesh.names, view.axes))))
    if has_parts:
        op.attributes[ON] = SubMeshAttr(view.on)
