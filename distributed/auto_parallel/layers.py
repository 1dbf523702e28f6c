"""A linear layer or an embedding whose weight is split."""

from collections.abc import Sequence
from typing import Any

from ... import pir
from ...dialects.define.definition import dist
from ...dialects.dist.placement import Placement as Splits
from ...dialects.errors import require
from ...dialects.ir.program import main_function
from ...pir import Program, Value
from ...spmd.annotation.constraints import annotation_of
from ..collectives.groups import get_world_size
from .annotating import annotated, located, shard_tensor
from .meshes import Placement, ProcessMesh, Replicate, Shard, entered_mesh
from .views import called_as, grid_of


def _mesh(program: Program, parts: int) -> ProcessMesh:
    """The entered mesh, or the program's, or else the job's ranks with each `parts` neighbours sharing the weight."""
    if mesh := entered_mesh():
        return mesh
    if grid := grid_of(main_function(program.module)):
        return ProcessMesh(None, grid.mesh.names, grid.mesh.sizes, grid.processes)
    world = get_world_size() if get_world_size() > 1 else parts
    require(world % parts == 0, f"{parts} partitions do not divide the job's {world} ranks")
    sizes = {"dp": world // parts, "mp": parts} if world > parts else {"mp": parts}
    return ProcessMesh(None, list(sizes), list(sizes.values()), range(world))


def _along(mesh: ProcessMesh, parts: int, placement: Placement) -> list[Placement]:
    if parts == 1:
        return []
    fitting = [name for name, size in zip(mesh.dim_names, mesh.shape) if size == parts]
    require(fitting, f"{mesh} has no dimension of {parts} ranks")
    chosen = "mp" if "mp" in fitting else fitting[-1]
    return [placement if name == chosen else Replicate() for name in mesh.dim_names]


def _parameter(attr: Any, name: str | None, shape: Sequence[int], dtype: Any, default: Any) -> Value:
    """`attr` is a name, an initializer, an array, or like Paddle's `ParamAttr`."""
    if hasattr(attr, "initializer"):
        is_plain = getattr(attr, "learning_rate", 1.0) == 1.0 and getattr(attr, "regularizer", None) is None
        require(is_plain, "a parameter's own learning_rate and regularizer are not supported")
        initial = default if attr.initializer is None else attr.initializer
        name, trainable = getattr(attr, "name", None) or name, getattr(attr, "trainable", True)
        return pir.parameter(name, shape, dtype, initial, trainable=trainable)
    if isinstance(attr, str):
        return pir.parameter(attr, shape, dtype, default)
    return pir.parameter(name, shape, dtype, default if attr is None or attr is True else attr)


def _batch_axes(program: Program) -> tuple[str, ...]:
    annotations = filter(None, (annotation_of(variable.value) for variable in program._interface().inputs.values()))
    return next((op["placement"].dims[0] for op in annotations if any(op["placement"].dims[:1])), ())


def split(
    x: Value,
    size: Sequence[int],
    operation: str,
    axis: int = 0,
    num_partitions: int = 1,
    gather_out: bool = True,
    weight_attr: Any = None,
    bias_attr: Any = None,
    name: str | None = None,
) -> Value:
    """A `"linear"` layer or an `"embedding"`, whose new weight of shape `size` is split along `axis`.

    The result is the whole tensor. With `gather_out` each rank then holds all of its last dimension; without, how it
    is split is left to the ops that read it. `bias_attr=False` leaves out the bias.
    """
    with called_as("split"):
        require(isinstance(x, Value), f"it builds a layer of a program, so x must be a Value, not {type(x).__name__}")
        require(operation in ("linear", "embedding"), f"the operation is 'linear' or 'embedding', not {operation!r}")
        require(isinstance(size, list | tuple) and len(size) == 2, f"size must be two numbers, not {size!r}")
        is_linear = operation == "linear"
        require(axis in (0, 1), f"axis must be 0 or 1, not {axis!r}")
        require(isinstance(num_partitions, int) and num_partitions > 0, f"cannot make {num_partitions!r} partitions")
        if is_linear:
            require(x.shape[-1:] in ([size[0]], [-1]), f"x is {x.shape}, but the whole weight has {size[0]} rows")
        pir.builder().admit(x)
        mesh = _mesh(x.program, num_partitions)
        placements = _along(mesh, num_partitions, Shard(axis))
        used, on = located(x.program, mesh, placements, 2)
        weight = _parameter(weight_attr, name and f"{name}.w_0", size, x.dtype if is_linear else None, None)
        weight = shard_tensor(weight, mesh, placements)
        out = pir.ops.matmul(x, weight) if is_linear else pir.ops.embedding(x, weight)
        if is_linear and bias_attr is not False:
            bias = _parameter(bias_attr, name and f"{name}.b_0", size[1:], x.dtype, 0)
            out = out + shard_tensor(bias, mesh, _along(mesh, num_partitions, Shard(0) if axis else Replicate()))
        if not gather_out:
            return out
        taken, ndim = {*used.axes, *(on.data.axes if on else ())}, len(out.shape)
        batch = tuple(name for name in _batch_axes(x.program) if name not in taken and ndim > 1)
        return annotated(dist.reshard, out, Splits((batch, *[()] * (ndim - 1))), on)
