"""Plans: a mesh, the placements of named tensors, and passes with their options."""

import os
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from ..dialects.dist.placement import MICRO, Axes, Mesh, Placement
from ..dialects.dist.submeshes import SubMesh
from ..dialects.errors import PirkitError, ShapeError, suggest
from .files import decode, read_bytes

if TYPE_CHECKING:
    from ..dialects.ps.settings import Settings

_SECTIONS = ("mesh", "shard", "activations", "submesh", "pipeline", "passes", "ps")
_NOT_SPLIT = ("_", "None", "", -1)


@dataclass(frozen=True)
class Plan:
    """A mesh, the placements of named tensors, and passes. `Plan.of(sections)` makes one from a dict."""

    mesh: Mesh = Mesh()
    shard: Mapping[str, Placement] = field(default_factory=dict)
    """By a glob over the names of inputs, parameters and fetches."""
    passes: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    file: str = "<plan>"
    activations: Mapping[str, Placement] = field(default_factory=dict)
    """By a glob over layer paths, and over the parameters that produce them."""
    pipeline: Mapping[str, Any] = field(default_factory=dict)
    submesh: Mapping[str, SubMesh] = field(default_factory=dict)
    """By a glob, as `shard`."""
    ps: "Settings | None" = None

    @staticmethod
    def of(sections: Mapping[str, Any], file: str = "<plan>") -> "Plan":
        """From the tables of a plan file."""
        for name, table in sections.items():
            if name not in _SECTIONS:
                raise PirkitError(f"{file}: a plan has no section [{name}]{suggest(name, _SECTIONS)}")
            if not isinstance(table, Mapping):
                raise PirkitError(f"{file}: {name} must be a section, [{name}]")
        try:
            mesh = Mesh.of(sections.get("mesh", {}))
            if MICRO in mesh.names:
                raise ShapeError(f"the axis name {MICRO!r} is kept for micro-batches")
        except ShapeError as error:
            raise PirkitError(f"{file}: [mesh]: {error}") from None
        placements: dict[str, dict[str, Placement]] = {"shard": {}, "activations": {}}
        for section, found in placements.items():
            for glob, entries in _flattened(sections.get(section, {})).items():
                try:
                    found[glob] = _placement(entries, mesh)
                except ShapeError as error:
                    raise PirkitError(f"{file}: [{section}] {glob!r}: {error}") from None
        for name, options in sections.get("passes", {}).items():
            if not isinstance(options, Mapping):
                raise PirkitError(f"{file}: [passes] {name}: expected a table of options, such as {name} = {{}}")
        try:
            pipeline = _pipeline(sections["pipeline"], mesh) if "pipeline" in sections else {}
        except ShapeError as error:
            raise PirkitError(f"{file}: [pipeline]: {error}") from None
        sub_meshes = _sub_meshes(sections.get("submesh", {}), mesh, file)
        shard, activations = placements.values()
        job = _job(sections, file) if "ps" in sections else None
        return Plan(mesh, shard, sections.get("passes", {}), file, activations, pipeline, sub_meshes, job)


def _job(sections: Mapping[str, Any], file: str) -> "Settings":
    from ..dialects.ps.settings import Settings

    if other := next((name for name in sections if name not in ("ps", "passes")), None):
        raise PirkitError(f"{file}: [ps] takes the place of a mesh, so the plan cannot have [{other}] too")
    try:
        settings = Settings.of(sections["ps"])
    except ShapeError as error:
        raise PirkitError(f"{file}: [ps]: {error}") from None
    return replace(settings, startup=settings.startup and os.path.join(os.path.dirname(file), settings.startup))


def _sub_meshes(table: Mapping[str, Any], mesh: Mesh, file: str) -> dict[str, SubMesh]:
    found: dict[str, SubMesh] = {}
    for glob, positions in table.items():
        try:
            if not isinstance(positions, Mapping) or not all(type(at) is int for at in positions.values()):
                raise ShapeError('expected a quoted glob and positions, such as "layers.0.*" = { pp = 0 }')
            found[glob] = SubMesh(positions.items())
            found[glob].check(mesh)
        except ShapeError as error:
            raise PirkitError(f"{file}: [submesh] {glob!r}: {error}") from None
    return found


def _pipeline(table: Mapping[str, Any], mesh: Mesh) -> dict[str, Any]:
    keys = ("axis", "stages", "batch_dims")
    for key in (key for key in table if key not in keys):
        raise ShapeError(f"there is no setting {key!r}{suggest(key, keys)}")
    axis, stages, dims = table.get("axis", "pp"), table.get("stages", []), table.get("batch_dims", {})
    Placement(((str(axis),),)).check(mesh, 1)
    if not _is_list(stages) or not all(_is_list(globs) and all(isinstance(g, str) for g in globs) for globs in stages):
        raise ShapeError("stages must be a list of lists of globs over parameter names")
    dims = _flattened(dims) if isinstance(dims, Mapping) else {"": dims}
    if "" in dims or not all(dim == "_" or (isinstance(dim, int) and abs(dim) < 64) for dim in dims.values()):
        raise ShapeError('batch_dims must be a table from input names to a dimension or "_"')
    return {"axis": str(axis)} | {key: value for key, value in (("stages", stages), ("batch_dims", dims)) if value}


def _flattened(table: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """TOML reads an unquoted `head.weight` as a table within a table."""
    found: dict[str, Any] = {}
    for key, value in table.items():
        found |= _flattened(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {prefix + key: value}
    return found


def _placement(entries: Any, mesh: Mesh) -> Placement:
    def axes(entry: Any) -> Axes:
        items = [item.strip() if isinstance(item, str) else item for item in (entry if _is_list(entry) else [entry])]
        names = [item for item in items if item is not None and item not in _NOT_SPLIT]
        if not all(isinstance(name, str) for name in names):
            raise ShapeError(f'{entry!r} is not an axis name, a list of them, or "_"')
        return tuple(names)

    if not _is_list(entries):
        raise ShapeError('expected a list with an entry for each dimension, such as ["dp", "_"]')
    placement = Placement(tuple(map(axes, entries)))
    placement.check(mesh, len(placement.dims))
    return placement


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple)


def _odd_space(text: str) -> str:
    """Text pasted from a page may hold spaces that look plain and that TOML forbids."""
    for number, line in enumerate(text.split("\n"), 1):
        if odd := next((c for c in line if c.isspace() and not c.isascii()), None):
            return f"; line {number} has the space U+{ord(odd):04X}, which must be a plain one"
    return ""


def read_toml(path: str | os.PathLike[str]) -> dict[str, Any]:
    file = os.fspath(path)
    text = decode(read_bytes(path), file)
    try:
        return tomllib.loads(text)
    except (tomllib.TOMLDecodeError, ValueError) as error:
        raise PirkitError(f"{file}: this is not valid TOML: {error}{_odd_space(text)}") from None
    except RecursionError:
        raise PirkitError(f"{file}: its lists or tables are nested too deeply") from None


def load_plan(path: str | os.PathLike[str]) -> Plan:
    """A plan from its TOML file."""
    file = os.fspath(path)
    sections = read_toml(path)
    if not sections:
        raise PirkitError(f"{file}: the plan is empty")
    try:
        return Plan.of(sections, file)
    except RecursionError:
        raise PirkitError(f"{file}: its lists or tables are nested too deeply") from None
