"""Write a plan's mesh and placements into a program."""

import fnmatch
import re
from collections.abc import Iterable

from xdsl.dialects import func

from ..dialects.builder import Builder
from ..dialects.definition import dist
from ..dialects.dist.attributes import MeshAttr
from ..dialects.dist.placement import Placement
from ..dialects.errors import PirkitError, ShapeError, suggest
from ..dialects.program import MESH, Port, interface, is_local, mesh_of, place
from ..formats.plan import Plan


def matching(glob: str, names: Iterable[str]) -> list[str]:
    """A name matches itself, even if it holds a glob's special characters."""
    pattern = re.compile(fnmatch.translate(glob))
    return [name for name in names if name == glob or pattern.match(name)]


def _resolve(plan: Plan, ports: list[Port]) -> list[tuple[Port, Placement]]:
    names = {port.name for port in ports}
    chosen: dict[str, tuple[str, Placement]] = {}
    for glob, placement in plan.shard.items():
        found = sorted(matching(glob, names))
        if not found:
            hint = suggest(glob.replace("*", "0"), names) or "; --describe lists the names"
            raise PirkitError(f"{plan.file}: [shard] {glob!r} matches no input, parameter or fetch{hint}")
        for name in found:
            other, before = chosen.setdefault(name, (glob, placement))
            if before != placement:
                raise PirkitError(
                    f"{plan.file}: [shard] {other!r} places {name!r} at {before}, but {glob!r} at {placement}"
                )
    resolved = [(port, *chosen[port.name]) for port in ports if port.name in chosen]
    for port, glob, placement in resolved:
        try:
            placement.check(plan.mesh, port.meta.ndim)
        except ShapeError as error:
            raise PirkitError(f"{plan.file}: [shard] {glob!r}: {port.name!r} is {port.meta}: {error}") from None
    return [(port, placement) for port, _, placement in resolved]


def annotate(function: func.FuncOp, plan: Plan) -> None:
    """Set the mesh, and put a `dist.shard_tensor` on each tensor that the plan lists."""
    if not plan.mesh.names and not plan.shard:
        return
    if is_local(function):
        raise PirkitError(f"{place(function)}: the program is already lowered, so {plan.file} cannot shard it")
    if mesh_of(function).names and mesh_of(function) != plan.mesh:
        raise PirkitError(f"{plan.file}: the mesh is {plan.mesh}, but the program already has {mesh_of(function)}")
    ports = interface(function)
    resolved = _resolve(plan, [*ports.inputs.values(), *ports.state.values(), *ports.fetches.values()])
    function.attributes[MESH] = MeshAttr(plan.mesh)
    for port, placement in resolved:
        is_source = bool(port.op.results)
        uses = list(port.value.uses)
        with Builder(port.op.next_op if is_source else port.op, like=port.op):
            placed = dist.shard_tensor(port.value, placement=placement).value
        for use in uses:
            if is_source or use.operation is port.op:
                use.operation.operands[use.index] = placed
