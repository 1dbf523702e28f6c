"""Import Paddle's auto-parallel annotations as `dist`.

The placements of inputs and state, `shard_tensor` and `reshard` are kept. Those that Paddle inferred for other ops are
not, since some of its rules are unsound; propagation finds them again.
"""

from xdsl.ir import SSAValue

from ..dialects.builder import Builder
from ..dialects.definition import dist
from ..dialects.dist.placement import Mesh, Placement
from ..dialects.errors import ShapeError, require
from ..dialects.types import meta_of
from .paddle_codec import DISTRIBUTED, Json
from .paddle_scope import Scope, ids_of


def _placement(scope: Scope, type: Json) -> Placement | None:
    if type["#"] != DISTRIBUTED:
        return None
    process_mesh, mapping = type["D"][1]["D"][:2]
    sizes, processes, names = process_mesh["D"]
    # Paddle's printed text has no names; these are its defaults.
    names = names or [f"d{index}" for index in range(len(sizes))]
    require(all(isinstance(name, str) for name in names) and len(set(names)) == len(sizes), "its mesh is malformed")
    mesh = Mesh.of(dict(zip(names, sizes)))
    if scope.mesh is None:
        scope.mesh, scope.processes = mesh, processes
    if mesh.sizes != scope.mesh.sizes:
        scope.warn(str(mesh), f"the program's first mesh is {scope.mesh}, so placements on {mesh} are dropped")
        return None
    if processes != scope.processes:
        scope.warn("stages", f"all meshes are taken as one, {mesh}; a plan can assign pipeline stages again")
    axes = [[axis for axis in (entry if isinstance(entry, list) else [entry]) if axis != -1] for entry in mapping]
    if any(axis not in range(len(sizes)) for entry in axes for axis in entry):
        raise ShapeError(f"dims_mapping {mapping} does not fit the mesh {mesh}")
    # A partial value stands for the whole one, so only its splits are asked for.
    return Placement(tuple(tuple(scope.mesh.names[axis] for axis in entry) for entry in axes))


def placed(scope: Scope, value: SSAValue, type: Json, is_reshard: bool = False) -> SSAValue:
    """The value with the placement that a type gives it, if any."""
    if (placement := _placement(scope, type)) is None or scope.mesh is None:
        return value
    placement.check(scope.mesh, meta_of(value).ndim)
    with Builder(scope.block) as builder:
        builder.location = scope.location
        return (dist.reshard if is_reshard else dist.shard_tensor)(value, placement=placement).value


def read_annotation(scope: Scope, name: str, raw: Json) -> None:
    (source,), (result,) = ids_of(raw, "I"), raw["O"]
    before, is_reshard = scope.values.required(source), name == "dist_op.reshard"
    value = placed(scope, before, result["TT"], is_reshard)
    port = next((key for key, entry in scope.ports.items() if entry == (scope.values.buffer(source), before)), None)
    if port is None or is_reshard or scope.depth:
        scope.values.current[result["%"]] = value
        return
    # Paddle takes the annotated parameter for the parameter itself: an update of one is an update of the other.
    scope.ports[port] = (scope.values.buffer(source), value)
    scope.values.overwrite(source, value)
    scope.values.alias(result["%"], source)
