"""Write a plan into a program: its mesh, and a constraint on each tensor that one of its globs names."""

import fnmatch
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from xdsl.dialects import func
from xdsl.dialects.builtin import ArrayAttr, DictionaryAttr
from xdsl.ir import Attribute, SSAValue

from ...dialects.define.definition import dist
from ...dialects.define.kinds import INT64, TEXT
from ...dialects.dist.attributes import MeshAttr
from ...dialects.dist.jobs import PIPELINE
from ...dialects.dist.placement import Placement
from ...dialects.dist.program import MESH, is_local, mesh_of
from ...dialects.dist.submeshes import SubMeshAttr
from ...dialects.errors import PirkitError, ShapeError, suggest
from ...dialects.interface import Variable, named_ops, variables_of
from ...dialects.ir.builder import ON
from ...dialects.ir.places import place
from ...dialects.ir.program import functions
from ...dialects.types import meta_of
from ...formats.plan import Plan
from ...formats.programs import AnyProgram, OpenProgram, module_to_edit, open_program
from .activations import activations_of
from .constraints import constrain, insert_after


class _Entry(NamedTuple):
    """A line of a plan's section."""

    glob: str
    value: Any


def matching(glob: str, names: Iterable[str]) -> list[str]:
    """A name matches itself, even if it holds a glob's special characters."""
    pattern = re.compile(fnmatch.translate(glob))
    start = re.split(r"[*?[]", glob, maxsplit=1)[0]
    return [name for name in names if name.startswith(start) and (name == glob or pattern.match(name))]


def _hint(glob: str, names: Iterable[str]) -> str:
    return suggest(glob.replace("*", "0"), names) or "; --describe lists the names"


def _listed(section: Mapping[str, Any], variables: Sequence[Variable], where: str) -> list[tuple[Variable, _Entry]]:
    """Each variable that a section names, with the first entry that does."""
    names = {variable.name for variable in variables}
    entries: dict[str, _Entry] = {}
    for glob, value in section.items():
        found = matching(glob, names)
        if not found:
            raise PirkitError(f"{where} {glob!r} matches no input, parameter or fetch{_hint(glob, names)}")
        for name in sorted(found):
            first = entries.setdefault(name, _Entry(glob, value))
            if first.value != value:
                raise PirkitError(f"{where} {first.glob!r} places {name!r} at {first.value}, but {glob!r} at {value}")
    return [(variable, entries[variable.name]) for variable in variables if variable.name in entries]


def _variable_placements(plan: Plan, variables: Sequence[Variable]) -> list[tuple[Variable, Placement]]:
    where = f"{plan.file}: [shard]"
    found: list[tuple[Variable, Placement]] = []
    for variable, (glob, placement) in _listed(plan.shard, variables, where):
        try:
            placement.check(plan.mesh, variable.meta.ndim)
        except ShapeError as error:
            raise PirkitError(f"{where} {glob!r}: {variable.name!r} is {variable.meta}: {error}") from None
        found.append((variable, placement))
    return found


def _activation_placements(plan: Plan, function: func.FuncOp) -> dict[SSAValue, Placement]:
    if not plan.activations:
        return {}
    known = activations_of(function)
    entries: dict[SSAValue, _Entry] = {}
    for glob, placement in plan.activations.items():
        where = f"{plan.file}: [activations] {glob!r}"
        names = matching(glob, known)
        if not names:
            raise PirkitError(f"{where} matches no layer path, and no parameter that an op reads{_hint(glob, known)}")
        for name in names:
            for value in known[name]:
                first = entries.setdefault(value, _Entry(glob, placement))
                try:
                    placement.check(plan.mesh, meta_of(value).ndim)
                    if first.value != placement:
                        raise ShapeError(f"{first.glob!r} places it at {first.value}, but {glob!r} at {placement}")
                except ShapeError as error:
                    raise PirkitError(f"{where}: the result of {name!r} is {meta_of(value)}: {error}") from None
    return {value: entry.value for value, entry in entries.items()}


def _attribute(value: Any) -> Attribute:
    if isinstance(value, Mapping):
        return DictionaryAttr({key: _attribute(item) for key, item in value.items()})
    if isinstance(value, list | tuple):
        return ArrayAttr(map(_attribute, value))
    return TEXT.encode(value) if isinstance(value, str) else INT64.encode(value)


def annotate(function: func.FuncOp | AnyProgram, plan: Plan) -> func.FuncOp | OpenProgram:
    """Set the mesh of a program or of one function, and put a `dist.shard_tensor` on each tensor that the plan lists.

    It works in place, and gives back what it annotated. For a path, that is the program read from it.
    """
    if isinstance(function, func.FuncOp):
        _annotate_function(function, plan)
        return function
    program = open_program(function)
    for each in functions(module_to_edit(program)):
        _annotate_function(each, plan)
    return program


def _annotate_function(function: func.FuncOp, plan: Plan) -> None:
    mesh = mesh_of(function)
    if plan.ps is not None:
        if is_local(function) or mesh.names:
            raise PirkitError(f"{place(function)}: the program is already split, so {plan.file} cannot make it a job")
        plan.ps.store(function)
    if not (plan.mesh.names or plan.shard or plan.activations or plan.pipeline or plan.submesh):
        return
    if is_local(function):
        raise PirkitError(f"{place(function)}: the program is already lowered, so {plan.file} cannot shard it")
    if mesh.names and mesh != plan.mesh:
        raise PirkitError(f"{plan.file}: the mesh is {plan.mesh}, but the program already has {mesh}")

    # All globs are resolved before the first edit, so that a bad plan leaves the program as it was.
    inputs, state, fetches = map(variables_of, named_ops(function)[:3])
    variables = [*inputs.values(), *state.values(), *fetches.values()]
    placements = _variable_placements(plan, variables)
    sub_meshes = _listed(plan.submesh, variables, f"{plan.file}: [submesh]")
    activations = _activation_placements(plan, function)

    function.attributes[MESH] = MeshAttr(plan.mesh)
    if plan.pipeline:
        function.attributes[PIPELINE] = _attribute(plan.pipeline)
    for variable, entry in sub_meshes:
        variable.op.attributes[ON] = SubMeshAttr(entry.value)
    for value, placement in activations.items():
        insert_after(value, partial(dist.shard_tensor, placement=placement))
    for variable, placement in placements:
        constrain(variable, placement)
