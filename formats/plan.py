"""Plans: a mesh, the placements of named tensors, and passes with their options."""

import os
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ..dialects.dist.placement import Axes, Mesh, Placement
from ..dialects.errors import PirkitError, ShapeError, suggest
from .files import decode, read_bytes

_SECTIONS = ("mesh", "shard", "passes")
_NOT_SPLIT = ("_", "None", "", -1)


@dataclass(frozen=True)
class Plan:
    mesh: Mesh = Mesh()
    shard: Mapping[str, Placement] = field(default_factory=dict)
    """By a glob over the names of inputs, parameters and fetches."""
    passes: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    file: str = "<plan>"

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
        except ShapeError as error:
            raise PirkitError(f"{file}: [mesh]: {error}") from None
        shard: dict[str, Placement] = {}
        for glob, entries in _flattened(sections.get("shard", {})).items():
            try:
                shard[glob] = _placement(entries, mesh)
            except ShapeError as error:
                raise PirkitError(f"{file}: [shard] {glob!r}: {error}") from None
        for name, options in sections.get("passes", {}).items():
            if not isinstance(options, Mapping):
                raise PirkitError(f"{file}: [passes] {name}: expected a table of options, such as {name} = {{}}")
        return Plan(mesh, shard, sections.get("passes", {}), file)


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


def load_plan(path: str | os.PathLike[str]) -> Plan:
    file = os.fspath(path)
    try:
        return Plan.of(tomllib.loads(decode(read_bytes(path), file)), file)
    except (tomllib.TOMLDecodeError, ValueError) as error:
        raise PirkitError(f"{file}: this is not valid TOML: {error}") from None
    except RecursionError:
        raise PirkitError(f"{file}: its lists or tables are nested too deeply") from None
