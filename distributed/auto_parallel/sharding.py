"""Optimizer sharding (ZeRO) in one call."""

import re
import warnings
from collections.abc import Sequence
from typing import Any

from xdsl.dialects import func

from ...analysis.training_step import analyse, source_of
from ...dialects.define.kinds import python_value
from ...dialects.dist.meshes import Grid
from ...dialects.dist.placement import Mesh, Placement
from ...dialects.dist.program import is_local, mesh_of
from ...dialects.errors import PirkitWarning, require
from ...dialects.interface import interface
from ...dialects.ir.builder import LAYER_PATH
from ...dialects.ir.program import main_function, ops_in
from ...formats.programs import AnyProgram
from ...passes.manager import PassManager
from ...passes.training.zero import ShardingPass
from ...pir import Program, Value
from ...pir.files import as_program
from ...spmd.annotation.constraints import annotation_of, constrain
from ..collectives.groups import Group, get_world_size
from .meshes import entered_mesh
from .views import called_as, grid_of, set_grid

_STAGES = {"os": 1, "os_g": 2, "p_g_os": 3}


def _where(own: Grid | None, group: Group | None) -> tuple[Grid, str | None]:
    """The mesh, and the axis to slice over unless that is left to the pass."""
    require(group is None or isinstance(group, Group), f"group must be a Group, not {group!r}")
    if group and group.axes:
        grid, over = group.axes
        require(own in (None, grid), f"the group is of the mesh {grid}, but the program has {own}")
        require(len(over.names) == 1, f"the group must lie along one dimension of its mesh, not along {over}")
        return grid, over.names[0]
    ranks, entered = group.ranks if group else range(get_world_size()), entered_mesh()
    grid = own or (entered._grid if entered else Grid(Mesh(("dp",), (len(ranks),)), tuple(ranks)))
    is_whole = group is None or (len(grid.mesh.names) == 1 and sorted(grid.processes) == group.ranks)
    require(is_whole, f"{group} is not a dimension of the mesh {grid}; use ProcessMesh.get_group")
    return grid, grid.mesh.names[0] if len(grid.mesh.names) == 1 else None


def _replica_axes(grid: Grid, axis: str | None, dp_group: Group | None) -> tuple[str, ...]:
    """The axes that split the batch, but not the state."""
    if dp_group is None:
        return ()
    require(axis is not None, "dp_group needs a group, along another dimension of the same mesh")
    require(isinstance(dp_group, Group) and dp_group.axes, "dp_group must come from ProcessMesh.get_group")
    assert dp_group.axes
    own, over = dp_group.axes
    require(own == grid, f"dp_group is of the mesh {own}, but the state is sliced on {grid}")
    require(axis not in over.names, f"dp_group and group both lie along {axis!r}")
    return over.names


def _split_batch(function: func.FuncOp, grid: Grid, axis: str, replicas: tuple[str, ...]) -> None:
    inputs = [variable for variable in interface(function).inputs.values() if variable.meta.ndim]
    if any(annotation_of(variable.value) for variable in inputs):
        return
    require(axis in grid.mesh.names, f"the mesh {grid} has no dimension 'dp'; pass group=mesh.get_group(name)")
    for variable in inputs:
        if variable.meta.shape[0] != 1:
            constrain(variable, Placement(((*replicas, axis), *[()] * (variable.meta.ndim - 1))))


def _read_by_layer(function: func.FuncOp, layer: str) -> list[str]:
    """What the layers of a class read themselves. Paddle numbers them in a path, as in `/Block/LayerNorm_1/`."""
    innermost, names = re.compile(rf"/{re.escape(layer)}(_\d+)?/$"), list[str]()
    for op in ops_in(function.body.block):
        if LAYER_PATH in op.attributes and innermost.search(python_value(op.attributes[LAYER_PATH])):
            names += [source["name"] for source in map(source_of, op.operands) if source]
    return names


def _excluded(function: func.FuncOp, exclude_layer: Sequence[str | Value]) -> tuple[str, ...]:
    """The names of the parameters that `exclude_layer` stands for."""
    require(isinstance(exclude_layer, list | tuple), f"exclude_layer must be a list, not {exclude_layer!r:.80}")
    state, names = interface(function).state, set[str]()
    for entry in exclude_layer:
        if isinstance(entry, Value) and (source := source_of(entry.ssa)):
            entry = source["name"]
        require(isinstance(entry, str), f"exclude_layer takes layers' class names and parameters, not {entry!r:.80}")
        assert isinstance(entry, str)
        found = state.keys() & {entry, *_read_by_layer(function, entry)}
        if not found:
            message = f"group_sharded_parallel: exclude_layer: no parameter is named {entry!r}, or lies in such a layer"
            warnings.warn(message, PirkitWarning, stacklevel=3)
        names |= found
    return tuple(sorted(names))


def group_sharded_parallel(
    model: AnyProgram,
    optimizer: Any,
    level: str,
    scaler: Any = None,
    group: Group | None = None,
    offload: bool = False,
    sync_buffers: bool = False,
    buffer_max_size: int = 2**23,
    segment_size: int = 2**20,
    sync_comm: bool = False,
    dp_group: Group | None = None,
    exclude_layer: Sequence[str | Value] | None = None,
) -> tuple[Program, Any, Any]:
    """Apply the sharding pass to a training step, in place. `level` is "os", "os_g" or "p_g_os": stage 1, 2 or 3.

    If no input is annotated, dimension 0 of each is split over `dp_group` and `group`; the state is sliced over `group`
    alone. At stage 3, `exclude_layer` lists parameters, or classes of layers, that stay whole. `sync_buffers`,
    `sync_comm` and the two sizes tune Paddle's run time, and change nothing here.

    Gives back the model, optimizer and scaler.
    """
    with called_as("group_sharded_parallel"):
        model = as_program(model)
        require(level in _STAGES, f"level must be 'os', 'os_g' or 'p_g_os', not {level!r}")
        require(not offload, "offload is not supported")
        function = main_function(model.module)
        require(not is_local(function), "the program is lowered or calls collectives, so it cannot be sharded")
        require(analyse(function).updates, "the program has no optimizer op; call optimizer.minimize(loss) first")
        grid, axis = _where(grid_of(function), group)
        replicas = _replica_axes(grid, axis, dp_group)
        excluded = _excluded(function, exclude_layer or []) if level == "p_g_os" else ()
        _split_batch(function, grid, axis or "dp", replicas)
    set_grid(function, grid)
    if mesh_of(function).size == 1:
        message = "group_sharded_parallel: there is one rank, so nothing is sliced; pass group=mesh.get_group(name)"
        warnings.warn(message, PirkitWarning, stacklevel=2)
    PassManager([ShardingPass(stage=_STAGES[level], axis=axis, exclude=excluded)]).apply(model)
    return model, optimizer, scaler
