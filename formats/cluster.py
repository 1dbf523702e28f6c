"""A cluster's file: one table, `[cluster]`."""

import os
from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any

from ..analysis.cost.cluster import DEVICES, Cluster
from ..dialects.dist.placement import MOST_RANKS
from ..dialects.errors import PirkitError, ShapeError, require, suggest
from .plan import read_toml

ClusterLike = Cluster | Mapping[str, Any] | str | os.PathLike[str]

_OF_DEVICE = ("tflops", "memory_gib", "memory_gbytes_per_s", "link_gbytes_per_s")
_COUNTS = ("devices_per_node", "nodes")
_NETWORK = "node_gbytes_per_s"
_STEP = ("measured_seconds", "predicted_seconds")
_KEYS = ("device", *_OF_DEVICE, *_COUNTS, _NETWORK, *_STEP)


def load_cluster(source: ClusterLike) -> Cluster:
    """A cluster from its TOML file, or from a dict of its `[cluster]` table."""
    if isinstance(source, Cluster):
        return source
    if isinstance(source, Mapping):
        file = "cluster"
        table = _table_in(source, file) if "cluster" in source else source
    elif isinstance(source, str | os.PathLike):
        file = os.fspath(source)
        table = _table_in(read_toml(source), file)
    else:
        raise PirkitError(f"a cluster is a dict of its table or a path, not a {type(source).__name__}")
    try:
        return _cluster(table, file)
    except ShapeError as error:
        place = f"{file}: [cluster]" if isinstance(source, str | os.PathLike) else file
        raise PirkitError(f"{place}: {error}") from None


def _table_in(sections: Mapping[str, Any], file: str) -> Mapping[str, Any]:
    if not isinstance(sections.get("cluster"), Mapping):
        raise PirkitError(f"{file}: it has no section [cluster]")
    for name in sections:
        if name != "cluster":
            raise PirkitError(f"{file}: {name!r} is outside [cluster], which is the only section of a cluster's file")
    return sections["cluster"]


def _cluster(table: Mapping[str, Any], file: str) -> Cluster:
    for key in table:
        hint = suggest(str(key), _KEYS) or f"; the settings are {', '.join(_KEYS)}"
        require(key in _KEYS, f"there is no setting {key!r}{hint}")
    figures = {key: _number(key, value) for key, value in table.items() if key != "device"}
    device = _device_name(table.get("device", ""), [key for key in _OF_DEVICE if key not in figures])
    figures = {**DEVICES.get(device, {}), **figures}

    for key in _COUNTS:
        require(key in figures, f"{key} is missing")
    devices = figures["nodes"] * figures["devices_per_node"]
    require(devices <= MOST_RANKS, f"it has {devices} devices; the limit is {MOST_RANKS}")
    if figures["nodes"] == 1:
        figures.setdefault(_NETWORK, figures["link_gbytes_per_s"])  # nothing crosses it
    require(_NETWORK in figures, f"{_NETWORK} is missing: the GB/s of all of a node's network adapters, one way")

    step = [figures.pop(key) for key in _STEP if key in figures]
    require(len(step) != 1, f"{' and '.join(_STEP)} go together: one step as you timed it, and as it was predicted")
    return Cluster(**figures, device=device, time_scale=step[0] / step[1] if step else 1.0, file=file)


def _device_name(name: Any, missing: list[str]) -> str:
    """Any name will do for a device whose figures are all given."""
    require(isinstance(name, str), f'device must be a name such as "A100-80GB", not {name!r}')
    spelled = name.strip().upper()
    if spelled in DEVICES:
        return spelled
    problem = f"the device {name!r} is not known" if name else "device is missing"
    require(not missing, f"{problem}; name one of {', '.join(DEVICES)}, or give {', '.join(missing)}")
    return name


def _number(key: str, value: Any) -> Any:
    is_count = key in _COUNTS
    kind = "a whole number" if is_count else "a number"
    is_number = issubclass(type(value), Integral if is_count else Real) and type(value) is not bool
    require(is_number and value > 0, f"{key} must be {kind} above 0, not {value!r}")
    require(1e-12 <= value <= 1e12, f"{key} must be between 1e-12 and 1e12, not {value!r}")
    return int(value) if is_count else float(value)
