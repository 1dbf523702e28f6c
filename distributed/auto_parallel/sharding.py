"""Optimizer sharding (ZeRO) in one call."""

import warnings
from typing import Any

from ...analysis.training_step import analyse
from ...dialects.dist.meshes import Grid
from ...dialects.dist.placement import Mesh, Placement
from ...dialects.dist.program import is_local, mesh_of
from ...dialects.errors import PirkitWarning, require
from ...dialects.interface import interface
from ...dialects.ir.program import main_function
from ...formats.programs import AnyProgram
from ...passes.manager import PassManager
from ...passes.training.zero import ShardingPass
from ...pir import Program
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
) -> tuple[Program, Any, Any]:
    """Apply the sharding pass to a training step, in place. `level` is "os", "os_g" or "p_g_os": stage 1, 2 or 3.

    If no input is annotated, dimension 0 of each is split over the group. Gives back the model, optimizer and scaler.
    The last four arguments tune Paddle's run time, and change nothing here.
    """
    with called_as("group_sharded_parallel"):
        model = as_program(model)
        require(level in _STAGES, f"level must be 'os', 'os_g' or 'p_g_os', not {level!r}")
        require(not offload, "offload is not supported")
        function = main_function(model.module)
        require(not is_local(function), "the program is lowered or calls collectives, so it cannot be sharded")
        require(analyse(function).updates, "the program has no optimizer op; call optimizer.minimize(loss) first")
        grid, axis = _where(grid_of(function), group)
        inputs = [port for port in interface(function).inputs.values() if port.meta.ndim]
        if not any(annotation_of(port.value) for port in inputs):
            axis = axis or "dp"
            require(axis in grid.mesh.names, f"the mesh {grid} has no dimension 'dp'; pass group=mesh.get_group(name)")
            for port in (port for port in inputs if port.meta.shape[0] != 1):
                constrain(port, Placement(((axis,), *[()] * (port.meta.ndim - 1))))
    set_grid(function, grid)
    if mesh_of(function).size == 1:
        message = "group_sharded_parallel: there is one rank, so nothing is sliced; pass group=mesh.get_group(name)"
        warnings.warn(message, PirkitWarning, stacklevel=2)
    PassManager([ShardingPass(stage=_STAGES[level], axis=axis)]).apply(model)
    return model, optimizer, scaler
