"""A job's settings: the plan's `[ps]` section, which annotation leaves on the main function."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from pathlib import PurePath
from typing import Any, NamedTuple

from xdsl.dialects.builtin import ArrayAttr, DictionaryAttr
from xdsl.ir import Attribute, Operation

from ..define.kinds import BOOL, FLOAT64, INT64, TEXT, python_value
from ..errors import ShapeError, require, suggest

PS = "ps"
"""The main function's attribute that holds a job's settings."""
VERSION = 1
MODES = ("sync", "async", "half_async", "geo", "fl")
"""In the order of Paddle's numbers."""
_MOST_RANKS = 4096


class Entry(NamedTuple):
    """When a new id gets a row, and which inputs are counted for each id."""

    probability: float = 1.0
    sightings: int = 0
    show: str = ""
    click: str = ""

    @staticmethod
    def parse(text: str) -> "Entry":
        """From Paddle's text form. The empty text admits every id."""
        try:
            match text.split(":"):
                case [""]:
                    return Entry()
                case ["probability_entry", chance] if 0 < float(chance) < 1:
                    return Entry(probability=float(chance))
                case ["count_filter_entry", count] if int(count) >= 0:
                    return Entry(sightings=int(count))
                case ["show_click_entry", show, click] if show and click:
                    return Entry(show=show, click=click)
        except ValueError:
            pass
        forms = "probability_entry:P with 0 < P < 1, count_filter_entry:K with K >= 0, or show_click_entry:SHOW:CLICK"
        raise ShapeError(f"the entry {text!r} is not {forms}")

    @property
    def admits_all(self) -> bool:
        return self.probability == 1 and self.sightings == 0


@dataclass(frozen=True)
class TableSettings:
    entry: str = ""
    on_first_use: bool = False
    """Rows are made as ids come, and an id may be any integer. An entry implies it."""
    lazy: bool = False
    """Update only the rows of a batch, whatever the optimizer."""
    initial_range: float = 0.01
    """A new row that nothing else gives a value is uniform within this distance of 0."""

    def __post_init__(self) -> None:
        Entry.parse(self.entry)
        require(0 <= self.initial_range < float("inf"), "initial_range must be finite, and not negative")


@dataclass(frozen=True)
class Settings:
    trainers: int = 1
    servers: int = 1
    mode: str = "sync"
    staleness: int = 1
    geo_steps: int = 10
    use_ps_gpu: bool = False
    startup: str = ""
    whole_inputs: tuple[str, ...] = ()
    tables: Mapping[str, TableSettings] = field(default_factory=dict)
    devices: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        require(self.mode in MODES, f"there is no mode {self.mode!r}{_offer(self.mode, MODES)}")
        for name, least in (("trainers", 1), ("servers", int(self.mode != "fl"))):
            count = getattr(self, name)
            require(least <= count <= _MOST_RANKS, f"{name} must be from {least} to {_MOST_RANKS}, not {count}")
        for name, least in (("staleness", 0), ("geo_steps", 1)):
            count = getattr(self, name)
            require(least <= count < 2**31, f"{name} must be at least {least} and fit 32 bits, not {count}")
        require(self.servers or not (self.tables or self.startup), "tables and startup need servers")
        require(self.mode != "geo" or not (self.devices or self.use_ps_gpu), "geo has no devices and no use_ps_gpu")

    @property
    def is_synchronous(self) -> bool:
        return self.mode in ("sync", "fl")

    @staticmethod
    def of(table: Mapping[str, Any]) -> "Settings":
        """From a plan's section. An entry may be an object of `pirkit.distributed`."""
        values = _checked(Settings, {key: value for key, value in table.items() if value is not None})
        values["mode"] = values.get("mode", "sync").lower()  # Paddle writes SYNC
        values.setdefault("servers", int(values["mode"] != "fl"))
        require(all(isinstance(glob, str) for glob in values.get("whole_inputs", ())), "whole_inputs must list globs")
        for glob, label in values.get("devices", {}).items():
            is_label = isinstance(label, str) and label
            require(is_label, f'devices: expected a quoted glob and a label, such as "{glob}*" = "gpu:0"')
        tables: dict[str, TableSettings] = {}
        for glob, options in values.get("tables", {}).items():
            try:
                require(isinstance(options, Mapping), "expected a quoted name and a table of settings")
                entry = options.get("entry", "")
                entry = entry._to_attr() if hasattr(entry, "_to_attr") else entry
                tables[glob] = TableSettings(**_checked(TableSettings, {**options, "entry": entry}))
            except ShapeError as error:
                raise ShapeError(f"tables: {glob!r}: {error}") from None
        values["tables"] = tables
        return Settings(**values)

    def store(self, function: Operation) -> None:
        always = {"version": VERSION, "trainers": self.trainers, "servers": self.servers, "mode": self.mode}
        tables = [[glob, _changed(options)] for glob, options in self.tables.items()]
        pairs = {"tables": tables, "devices": list(self.devices.items())}  # xDSL reads only plain keys back
        function.attributes[PS] = _encoded(always | {key: pairs.get(key, x) for key, x in _changed(self).items()})


def settings_of(function: Operation) -> Settings:
    stored = _decoded(function.attributes[PS]) if PS in function.attributes else {}
    require(isinstance(stored, dict), "the attribute ps must be a dictionary")
    version = stored.pop("version", VERSION)
    require(version == VERSION, f"the job has version {version}, but this pirkit reads version {VERSION}")
    try:
        pairs = {key: dict(stored[key]) for key in ("tables", "devices") if key in stored}
    except (TypeError, ValueError):
        raise ShapeError("tables and devices must be lists of a glob and its setting") from None
    return Settings.of(stored | pairs)


def _offer(name: str, known: Any) -> str:
    return suggest(name, known) or f"; the choices are {', '.join(known)}"


def _checked(cls: type[Any], table: Mapping[str, Any]) -> dict[str, Any]:
    """Each value must be of the kind of its field's default."""
    kinds = {bool: "true or false", int: "a whole number", float: "a number", str: "text", tuple: "a list"}
    defaults, values = vars(cls()), dict[str, Any]()
    for key, value in table.items():
        require(key in defaults, f"there is no setting {key!r}{_offer(key, defaults)}")
        wanted = type(defaults[key])
        if (wanted, type(value)) in ((float, int), (tuple, list)) or (wanted is str and isinstance(value, PurePath)):
            value = wanted(value)
        fits = isinstance(value, Mapping) if wanted is dict else type(value) is wanted
        require(fits, f"{key} must be {kinds.get(wanted, 'a table')}, not {value!r:.80}")
        values[key] = value
    return values


def _changed(settings: Any) -> dict[str, Any]:
    defaults, values = type(settings)(), {each.name: getattr(settings, each.name) for each in fields(settings)}
    return {key: value for key, value in values.items() if value != getattr(defaults, key)}


def _encoded(value: Any) -> Attribute:
    if isinstance(value, Mapping):
        return DictionaryAttr({key: _encoded(item) for key, item in value.items()})
    if isinstance(value, list | tuple):
        return ArrayAttr(map(_encoded, value))
    return {bool: BOOL, int: INT64, float: FLOAT64, str: TEXT}[type(value)].encode(value)


def _decoded(attribute: Any) -> Any:
    value = python_value(attribute) if isinstance(attribute, Attribute) else attribute
    if isinstance(value, Mapping):
        return {key: _decoded(item) for key, item in value.items()}
    return tuple(map(_decoded, value)) if isinstance(value, tuple) else value
