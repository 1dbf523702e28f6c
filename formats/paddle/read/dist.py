"""Import Paddle's auto-parallel annotations as `dist`.

The placements of inputs and state, `shard_tensor` and `reshard` are kept. Those that Paddle inferred for other ops are
not, since some of its rules are unsound; propagation finds them again.
"""

from collections.abc import Iterator, Sequence

from xdsl.ir import SSAValue

from ....dialects.define.definition import dist
from ....dialects.dist.meshes import Grid, unify
from ....dialects.dist.placement import Mesh
from ....dialects.dist.submeshes import SubMeshAttr
from ....dialects.errors import ShapeError, require
from ....dialects.ir.builder import ON, Builder
from ....dialects.types import meta_of
from ..codec import DISTRIBUTED, Json, full_name
from .scope import Scope, blocks_of, ids_of

_ANNOTATED = ("pd_op.data", "pd_op.feed", "dist_op.shard_tensor", "dist_op.reshard")


def _grid(type: Json) -> Grid:
    sizes, processes, names = type["D"][1]["D"][0]["D"]
    # Paddle's printed text has no names; these are its defaults.
    names = names or [f"d{index}" for index in range(len(sizes))]
    require(all(isinstance(name, str) for name in names) and len(set(names)) == len(sizes), "its mesh is malformed")
    return Grid(Mesh.of(dict(zip(names, sizes))), tuple(processes))


def _grids(ops: Sequence[Json]) -> Iterator[Grid]:
    """Those of the annotations that are kept."""
    for raw in ops:
        if raw["#"] == "p" or full_name(raw["#"]) in _ANNOTATED:
            type = (raw["O"] if raw["#"] == "p" else raw["O"][0])["TT"]
            yield from [_grid(type)] if type["#"] == DISTRIBUTED else ()
        for block in blocks_of(raw):
            yield from _grids(block["ops"])


def placed(scope: Scope, value: SSAValue, type: Json, is_reshard: bool = False) -> SSAValue:
    """The value with the placement and the sub-mesh that a type gives it, if any."""
    if type["#"] != DISTRIBUTED:
        return value
    if scope.mesh is None:
        scope.mesh, scope.views = unify(list(_grids(scope.ops)))
    grid, mapping = _grid(type), type["D"][1]["D"][1]
    dims = [[dim for dim in (entry if isinstance(entry, list) else [entry]) if dim != -1] for entry in mapping]
    if any(dim not in range(len(grid.mesh.sizes)) for entry in dims for dim in entry):
        raise ShapeError(f"dims_mapping {mapping} does not fit the mesh {grid.mesh}")
    if (view := scope.views.get(grid)) is None:
        scope.warn(str(grid), f"the mesh {grid} cuts across the axes of {scope.mesh}, so its placements are dropped")
        return value
    # A partial value stands for the whole one, so only its splits are asked for.
    placement = view.placement(dims)
    placement.check(scope.mesh, meta_of(value).ndim)
    with Builder(scope.block) as builder:
        builder.location = scope.location
        if any(other.on for other in scope.views.values()):
            builder.attributes[ON] = SubMeshAttr(view.on)
        return (dist.reshard if is_reshard else dist.shard_tensor)(value, placement=placement).value


def read_annotation(scope: Scope, name: str, raw: Json) -> None:
    (source,), (result,) = ids_of(raw, "I"), raw["O"]
    before, is_reshard = scope.values.required(source), name == "dist_op.reshard"
    value = placed(scope, before, result["TT"], is_reshard)
    variable = next(
        (key for key, entry in scope.variables.items() if entry == (scope.values.buffer(source), before)), None
    )
    if variable is None or is_reshard or scope.depth:
        scope.values.current[result["%"]] = value
        return
    # Paddle takes the annotated parameter for the parameter itself: an update of one is an update of the other.
    scope.variables[variable] = (scope.values.buffer(source), value)
    scope.values.overwrite(source, value)
    scope.values.alias(result["%"], source)
