"""Say how a program's values are split. Each value stays the whole tensor; propagation and lowering do the rest."""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

import numpy as np
from numpy.typing import DTypeLike
from xdsl.ir import Operation

from ... import pir
from ...dialects.define.definition import Op, dist, pd
from ...dialects.dist.attributes import PlacementAttr
from ...dialects.dist.placement import Placement as Splits
from ...dialects.dist.submeshes import SubMeshAttr
from ...dialects.errors import require
from ...dialects.ir.builder import ON
from ...dialects.ir.operation import is_op
from ...pir import Program, Value, get_chunk_id, set_chunk_id
from ...spmd.annotation.constraints import annotation_of, insert_after
from .meshes import Placement, ProcessMesh, Replicate, Shard, entered_mesh, read_placements
from .views import called_as, view_of

ShardSpec = Sequence[str | None] | None
"""For each dimension of a tensor, the name of the mesh's dimension that splits it."""


def located(program: Program, mesh: ProcessMesh, placements: Any, ndim: int) -> tuple[Splits, SubMeshAttr | None]:
    """Placements in the axes of the function's mesh, and the ranks that they are on if that must be said."""
    splits, partial = read_placements(mesh, placements, ndim)
    view, has_parts = view_of(program, mesh._grid)
    terms = tuple(sorted((axis, kind) for dim, kind in partial for axis in view.axes[dim]))
    return Splits(view.placement(splits).dims, terms), SubMeshAttr(view.on) if has_parts else None


def annotated(op: Op, value: Value, placement: Splits, on: SubMeshAttr | None) -> Value:
    """A `shard_tensor` or a `reshard` at the insertion point."""
    with pir.builder() as builder:
        builder.attributes |= {ON: on} if on else {}
        return pir.wrap(op(value, placement=placement))


def _expect_value(value: Any) -> None:
    require(isinstance(value, Value) and value.is_dense_tensor_type(), f"expected a tensor Value, got {value!r:.60}")


def shard_tensor(
    data: Any,
    mesh: ProcessMesh,
    placements: Sequence[Placement],
    dtype: DTypeLike | None = None,
    place: Any = None,
    stop_gradient: bool | None = None,
) -> Value:
    """Place a value, for the ops that read it already too. An input or a parameter is then stored in these shards.

    An array becomes a constant, or with `stop_gradient=False` a parameter. Placements that are left out are replicated.
    """
    with called_as("shard_tensor"):
        if not isinstance(data, Value):
            read_placements(mesh, placements, np.ndim(data))
            is_trained = stop_gradient is False
            data = pir.parameter(None, np.asarray(data), dtype) if is_trained else pir.constant(data, dtype)
        _expect_value(data)
        require(dtype is None or data.dtype == dtype, f"the value is {data.dtype}, not {dtype}; cast it first")
        require(data.get_defining_op() is not None, "a block's argument cannot be placed; use reshard")
        placement, on = located(data.program, mesh, placements, len(data.shape))
    if stop_gradient is not None:
        data.stop_gradient = stop_gradient
    is_port = is_op(data.ssa.owner, pd.data, pd.parameter)
    if earlier := is_port and annotation_of(data.ssa):
        earlier.properties["placement"], made = PlacementAttr(placement), earlier.results[0]
    else:
        made = insert_after(data.ssa, lambda x: dist.shard_tensor(x, placement=placement))
    if on and isinstance(made.owner, Operation):
        made.owner.attributes[ON] = on
    return Value(made)


def reshard(dist_tensor: Value, mesh: ProcessMesh, placements: Sequence[Placement]) -> Value:
    """The same tensor, moved to these placements, on this or another mesh. What makes it is not affected."""
    with called_as("reshard"):
        _expect_value(dist_tensor)
        pir.builder().admit(dist_tensor)
        return annotated(
            dist.reshard, dist_tensor, *located(dist_tensor.program, mesh, placements, len(dist_tensor.shape))
        )


def _placements(mesh: ProcessMesh, spec: Any, value: Any) -> list[Placement]:
    _expect_value(value)
    fits = isinstance(spec, list | tuple) and len(spec) == len(value.shape)
    require(fits, f"the spec {spec!r} must have an entry for each dimension of {value.shape}")
    found: list[Placement] = [Replicate()] * mesh.ndim
    for dim, name in enumerate(spec):
        if name is not None:
            require(found[mesh._dim(name)].is_replicated(), f"the spec {spec} uses {name!r} twice")
            found[mesh._dim(name)] = Shard(dim)
    return found


def _paired(what: str, given: Sequence[Any], specs: Sequence[ShardSpec] | None) -> list[tuple[Any, ShardSpec]]:
    require(specs is None or len(specs) == len(given), f"there are {len(specs or ())} specs for {len(given)} {what}")
    return list(zip(given, specs or [None] * len(given)))


def shard_op(
    op: Callable[..., Any],
    process_mesh: ProcessMesh | None = None,
    in_shard_specs: Sequence[ShardSpec] | None = None,
    out_shard_specs: Sequence[ShardSpec] | None = None,
    *,
    chunk_id: int | None = None,
) -> Callable[..., Any]:
    """`op`, with its positional arguments and its results placed as the specs say. A spec of None leaves one open.

    `chunk_id` marks its ops, as `pir.set_chunk_id` does.
    """
    mesh = process_mesh or entered_mesh()
    with called_as("shard_op"):
        require(isinstance(mesh, ProcessMesh), "it needs a ProcessMesh, as an argument or from `with mesh:`")
    assert mesh is not None

    def operand(value: Any, spec: ShardSpec) -> Any:
        if spec is None:
            return value
        placements = _placements(mesh, spec, value)
        is_open = is_op(value.ssa.owner, pd.data, pd.parameter) and annotation_of(value.ssa) is None
        return (shard_tensor if is_open else reshard)(value, mesh, placements)

    def result(value: Any, spec: ShardSpec, earlier: Sequence[Any]) -> Any:
        is_new = isinstance(value, Value) and not any(value is other for other in earlier)
        maker = value.ssa.owner if is_new else None
        if isinstance(maker, Operation) and not is_op(maker, pd.data, pd.parameter, dist.shard_tensor, dist.reshard):
            view, has_parts = view_of(value.program, mesh._grid)
            maker.attributes |= {ON: SubMeshAttr(view.on)} if has_parts else {}
            return value if spec is None else shard_tensor(value, mesh, _placements(mesh, spec, value))
        return operand(value, spec)

    @wraps(op)
    def placed(*args: Any, **keywords: Any) -> Any:
        with called_as("shard_op"):
            operands = [operand(*pair) for pair in _paired("arguments", args, in_shard_specs)]
        outer_chunk = get_chunk_id()
        set_chunk_id(outer_chunk if chunk_id is None else chunk_id)
        try:
            made = op(*operands, **keywords)
        finally:
            set_chunk_id(outer_chunk)
        is_many = isinstance(made, list | tuple)
        with called_as("shard_op"):
            pairs = _paired("results", made if is_many else [made], out_shard_specs)
            results = [result(value, spec, operands) for value, spec in pairs]
        return type(made)(results) if is_many else results[0]

    return placed
