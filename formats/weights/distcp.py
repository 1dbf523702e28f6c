"""The folder that `paddle.distributed.save_state_dict` writes: a file of shards for each rank, and `N.metadata`."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ...dialects.errors import PirkitError
from ...dialects.types import show_shape, to_dtype
from ..claims import note_inputs
from ..files import read_bytes
from .pickles import unpickle
from .stored import Contents, Key, Region, StoredTensor, Whole, read_region, region_of, shape_of


class ShardFiles:
    """Opens each rank's file when it is first needed. Another process opens them anew."""

    def __init__(self, folder: Path, open_file: Callable[[Path], Contents]) -> None:
        self.folder, self.open_file = folder, open_file
        self.opened: dict[str, Contents] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return ShardFiles, (self.folder.absolute(), self.open_file)

    def __getitem__(self, name: str) -> Contents:
        if name not in self.opened:
            self.opened[name] = self.open_file(self.folder / name)
        return self.opened[name]


@dataclass(frozen=True)
class Shard:
    file: str
    block: tuple[tuple[int, int], ...]
    """Its start and stop in each dimension of the whole."""
    span: tuple[int, int] | None
    """Of a shard that ZeRO flattened: which elements of the block it holds."""

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(stop - start for start, stop in self.block)

    @property
    def held_shape(self) -> tuple[int, ...]:
        return (self.span[1] - self.span[0],) if self.span else self.shape


@dataclass(frozen=True)
class Joiner:
    """Reads a region from the shards that it touches."""

    files: ShardFiles
    name: str
    shards: list[Shard]

    def held(self, shard: Shard) -> Whole:
        held = self.files[shard.file].tensors.get((self.name,))
        if held is None or math.prod(held.shape) != math.prod(shard.held_shape):
            wanted = f"the {show_shape(shard.held_shape)} shard of {self.name!r} that the metadata lists"
            raise PirkitError(f"{self.files.folder / shard.file}: it lacks {wanted}; is it of another checkpoint?")
        return held

    def read(self, dtype: np.dtype, region: Region) -> np.ndarray:
        joined = np.empty(shape_of(region), dtype)
        for shard in self.shards:
            common = [
                (max(start, part.start), min(stop, part.stop)) for (start, stop), part in zip(shard.block, region)
            ]
            if any(start >= stop for start, stop in common) or 0 in shard.held_shape:
                continue
            source = tuple(slice(a - origin, b - origin) for (a, b), (origin, _) in zip(common, shard.block))
            target = tuple(slice(a - part.start, b - part.start) for (a, b), part in zip(common, region))
            held = self.held(shard)
            if shard.span is None and held.shape == shard.shape:
                joined[target] = _as(dtype, read_region(held, source))
                continue
            block = np.empty(shard.shape, dtype)
            block[source] = joined[target]
            flat = _as(dtype, read_region(held, region_of(held.shape))).reshape(-1)
            block.reshape(-1)[slice(*shard.span or (None,))] = flat
            joined[target] = block[source]
        return joined


def _as(dtype: np.dtype, shard: np.ndarray) -> np.ndarray:
    return shard.view(dtype) if shard.dtype == np.uint16 else shard


def _shards(metadata: Any) -> dict[str, list[Shard]]:
    """Replicas are listed once."""
    files: dict[tuple[Any, ...], str] = {}
    for index, file in metadata.state["storage_metadata"].items():
        where = index.state
        files.setdefault((where["tensor_key"], tuple(where["global_offset"]), _span(where)), file)
    found: dict[str, list[Shard]] = {}
    for name, listed in metadata.state["state_dict_metadata"].items():
        shards: dict[Shard, None] = {}
        for local in (entry.state for entry in listed):
            offset = tuple(local["global_offset"])
            block = tuple((int(a), int(a + size)) for a, size in zip(offset, local["local_shape"], strict=True))
            shards[Shard(Path(files[name, offset, _span(local)]).name, block, _span(local))] = None
        found[name] = list(shards)
    return found


def _span(fields: dict[str, Any]) -> tuple[int, int] | None:
    if not fields.get("is_flattened"):
        return None
    start, stop = fields["flattened_range"]
    return int(start), int(stop)


def open_distcp(path: Path, open_file: Callable[[Path], Contents]) -> Contents:
    """`path` is the `.metadata`. `open_file` opens one rank's file."""
    data = read_bytes(path)
    try:
        metadata = unpickle(data)
        shards = _shards(metadata)
        declared = {name: listed[0].state for name, listed in metadata.state["state_dict_metadata"].items()}
        nested = metadata.state.get("flat_mapping") or {}
        keys = {name: tuple(map(str, nested.get(name) or [name])) for name in shards}
        shapes = {name: _whole_shape(declared[name], shards[name]) for name in shards}
    except Exception as error:  # a damaged pickle can raise anything
        raise PirkitError(f"{path}: this is not the whole metadata of a Paddle checkpoint: {error!s:.300}") from None

    files, contents = ShardFiles(path.parent, open_file), Contents()
    for name, own in shards.items():
        if lost := next((shard.file for shard in own if not (path.parent / shard.file).is_file()), None):
            raise PirkitError(
                f"{path.parent / lost}: this file of the checkpoint is missing; it holds part of {name!r}"
            )
        if sum(math.prod(shard.held_shape) for shard in own) != math.prod(shapes[name]):
            raise PirkitError(f"{path}: the shards of {name!r} do not make up its {show_shape(shapes[name])} elements")
        joiner = Joiner(files, name, own)
        dtype = _declared_dtype(declared[name]) or joiner.held(own[0]).dtype
        contents.tensors[keys[name]] = StoredTensor(shapes[name], dtype, partial(joiner.read, dtype))

    def find_paddle_names() -> dict[Key, str]:
        names = {keys[name]: files[own[0].file].paddle_names.get((name,)) for name, own in shards.items()}
        return {key: name for key, name in names.items() if name}

    contents.find_paddle_names = find_paddle_names
    note_inputs(*{path.parent / shard.file for own in shards.values() for shard in own})
    return contents


def _whole_shape(declared: dict[str, Any], shards: list[Shard]) -> tuple[int, ...]:
    """Paddle 3.0 did not record it."""
    reach = tuple(max(stop for _, stop in extents) for extents in zip(*(shard.block for shard in shards), strict=True))
    shape = tuple(map(int, declared.get("global_shape") or reach))
    if len(shape) != len(reach) or any(a < 0 or not a <= b <= n for x in shards for (a, b), n in zip(x.block, shape)):
        raise ValueError("a shard lies outside its tensor")
    return shape


def _declared_dtype(declared: dict[str, Any]) -> np.dtype | None:
    name = declared.get("dtype")
    return to_dtype(name) if name in ("float16", "bfloat16", "float32", "float64", "int32", "int64") else None
