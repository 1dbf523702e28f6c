"""Write a plan's mesh and placements into a program."""

import fnmatch
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, cast

from xdsl.dialects import func
from xdsl.dialects.builtin import ArrayAttr, DictionaryAttr
from xdsl.ir import Attribute, Operation, SSAValue

from ...dialects.define.definition import dist
from ...dialects.define.kinds import INT64, TEXT
from ...dialects.dist.attributes import MeshAttr
from ...dialects.dist.jobs import PIPELINE
from ...dialects.dist.placement import Placement
from ...dialects.dist.program import MESH, is_local, mesh_of
from ...dialects.dist.submeshes import SubMeshAttr
from ...dialects.errors import PirkitError, ShapeError, suggest
from ...dialects.interface import Variable, interface
from ...dialects.ir.builder import ON, Builder, Symbol
from ...dialects.ir.places import place
from ...dialects.types import meta_of
from ...formats.plan import Plan
from .activations import activations_of
from .constraints import annotation_of


def matching(glob: str, names: Iterable[str]) -> list[str]:
    """A name matches itself, even if it holds a glob's special characters."""
    pattern = re.compile(fnmatch.translate(glob))
    return [name for name in names if name == glob or pattern.match(name)]


def _chosen(plan: Plan, section: str, ports: list[Variable]) -> list[tuple[Variable, str, Any]]:
    """Each port that a section lists, with its glob and its entry."""
    names, where = {port.name for port in ports}, f"{plan.file}: [{section}]"
    chosen: dict[str, tuple[str, Any]] = {}
    for glob, entry in getattr(plan, section).items():
        found = sorted(matching(glob, names))
        if not found:
            hint = suggest(glob.replace("*", "0"), names) or "; --describe lists the names"
            raise PirkitError(f"{where} {glob!r} matches no input, parameter or fetch{hint}")
        for name in found:
            other, before = chosen.setdefault(name, (glob, entry))
            if before != entry:
                raise PirkitError(f"{where} {other!r} places {name!r} at {before}, but {glob!r} at {entry}")
    return [(port, *chosen[port.name]) for port in ports if port.name in chosen]


def _resolve(plan: Plan, ports: list[Variable]) -> list[tuple[Variable, Placement]]:
    resolved = _chosen(plan, "shard", ports)
    for port, glob, placement in resolved:
        try:
            placement.check(plan.mesh, port.meta.ndim)
        except ShapeError as error:
            raise PirkitError(f"{plan.file}: [shard] {glob!r}: {port.name!r} is {port.meta}: {error}") from None
    return [(port, placement) for port, _, placement in resolved]


def _resolve_activations(plan: Plan, function: func.FuncOp) -> dict[SSAValue, Placement]:
    known, chosen = activations_of(function) if plan.activations else {}, dict[SSAValue, tuple[str, Placement]]()
    for glob, placement in plan.activations.items():
        where = f"{plan.file}: [activations] {glob!r}"
        if not (found := matching(glob, known)):
            hint = suggest(glob.replace("*", "0"), known) or "; --describe lists the names"
            raise PirkitError(f"{where} matches no layer path, and no parameter that an op reads{hint}")
        for name, value in [(key, value) for key in found for value in known[key]]:
            other, before = chosen.setdefault(value, (glob, placement))
            try:
                placement.check(plan.mesh, meta_of(value).ndim)
                if before != placement:
                    raise ShapeError(f"{other!r} places it at {before}, but {glob!r} at {placement}")
            except ShapeError as error:
                raise PirkitError(f"{where}: the result of {name!r} is {meta_of(value)}: {error}") from None
    return {value: placement for value, (_, placement) in chosen.items()}


def insert_after(value: SSAValue, build: Callable[[SSAValue], Symbol]) -> SSAValue:
    """Let all of a value's readers read what `build` makes of it."""
    owner, uses = cast(Operation, value.owner), list(value.uses)
    with Builder(owner.next_op, like=owner):
        made = build(value).value
    for use in uses:
        use.operation.operands[use.index] = made
    return made


def pin(port: Variable, placement: Placement) -> SSAValue:
    """Fix how an input, a state or a fetch is split, in place of any earlier choice. Gives the annotated value."""
    if not port.op.results:
        with Builder(port.op):
            port.op.operands = [dist.shard_tensor(port.op.operands[0], placement=placement).value]
        return port.op.operands[0]
    while earlier := annotation_of(port.value):
        if ON in earlier.attributes:  # only the split is replaced, not the ranks that hold it
            port.op.attributes[ON] = earlier.attributes[ON]
        earlier.results[0].replace_all_uses_with(port.value)
        earlier.detach()
        earlier.erase()
    return insert_after(port.value, lambda x: dist.shard_tensor(x, placement=placement))


def _attribute(value: Any) -> Attribute:
    if isinstance(value, Mapping):
        return DictionaryAttr({key: _attribute(item) for key, item in value.items()})
    if isinstance(value, list | tuple):
        return ArrayAttr(map(_attribute, value))
    return TEXT.encode(value) if isinstance(value, str) else INT64.encode(value)


def annotate(function: func.FuncOp, plan: Plan) -> None:
    """Set the mesh, and put a `dist.shard_tensor` on each tensor that the plan lists."""
    if plan.ps is not None:
        if is_local(function) or mesh_of(function).names:
            raise PirkitError(f"{place(function)}: the program is already split, so {plan.file} cannot make it a job")
        plan.ps.store(function)
    if not (plan.mesh.names or plan.shard or plan.activations or plan.pipeline or plan.submesh):
        return
    if is_local(function):
        raise PirkitError(f"{place(function)}: the program is already lowered, so {plan.file} cannot shard it")
    if mesh_of(function).names and mesh_of(function) != plan.mesh:
        raise PirkitError(f"{plan.file}: the mesh is {plan.mesh}, but the program already has {mesh_of(function)}")
    ports = interface(function)
    named = [*ports.inputs.values(), *ports.state.values(), *ports.fetches.values()]
    resolved, homes = _resolve(plan, named), _chosen(plan, "submesh", named)
    activations = _resolve_activations(plan, function)
    function.attributes[MESH] = MeshAttr(plan.mesh)
    if plan.pipeline:
        function.attributes[PIPELINE] = _attribute(plan.pipeline)
    for port, _, home in homes:
        port.op.attributes[ON] = SubMeshAttr(home)
    for value, placement in activations.items():
        insert_after(value, lambda x, placement=placement: dist.shard_tensor(x, placement=placement))
    for port, placement in resolved:
        pin(port, placement)
