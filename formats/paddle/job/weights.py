"""The weights of a job's folder. Each shard is stored once, however many ranks hold it."""

import mmap
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import BinaryIO

import numpy as np

from ....dialects.dist.jobs import holders
from ....dialects.dist.placement import Axes, Mesh, Placement
from ....dialects.errors import PirkitError
from ....dialects.interface import Variable
from ....dialects.types import to_dtype
from ...claims import note_inputs
from ...weights.distcp import Joiner, Shard, ShardFiles
from ...weights.pdiparams import open_records, write_pdiparams
from ...weights.stored import Contents, Region, StoredTensor
from .description import JobTensor, WeightFiles, expect_files, read_job


def weight_files(mesh: Mesh, state: Mapping[str, Variable]) -> list[WeightFiles]:
    """A file holds state of one stage, so that a rank needs all of each file that it opens."""
    groups = defaultdict[tuple[Axes, tuple[int, ...] | None], list[str]](list)
    for name in sorted(state, key=str.encode):
        splitting = {axis for axes in state[name].placement.dims for axis in axes}
        groups[tuple(axis for axis in mesh.names if axis in splitting), holders(state[name].op)].append(name)
    return [
        WeightFiles(names, axes, [f"weights/{number}-{position}.pdiparams" for position in range(mesh.ways(axes))])
        for number, ((axes, _), names) in enumerate(groups.items())
    ]


def _first_rank(mesh: Mesh, group: WeightFiles, position: int) -> int:
    return mesh.rank(dict.fromkeys(mesh.names, 0) | mesh.along(group.axes).coordinates(position))


def write_shards(
    mesh: Mesh,
    state: Mapping[str, Variable],
    whole: Mapping[str, np.ndarray],
    group: WeightFiles,
    position: int,
    stream: BinaryIO,
) -> None:
    rank = _first_rank(mesh, group, position)
    for name in group.names:
        stream.write(write_pdiparams({name: state[name].shard_of(whole[name], mesh, rank)}))


def _open_file(names: Mapping[str, Sequence[str]], path: Path) -> Contents:
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapped:
            return Contents.of(open_records(mapped, path, names[path.name]))
    except (OSError, ValueError) as error:
        raise PirkitError(f"{path}: cannot read it: {getattr(error, 'strerror', error)}") from None


def _read(joiner: Callable[[], Joiner], dtype: np.dtype, region: Region) -> np.ndarray:
    return joiner().read(dtype, region)


def _joiner(files: ShardFiles, mesh: Mesh, group: WeightFiles, name: str, tensor: JobTensor) -> Joiner:
    placement, shards = Placement(tuple(map(tuple, tensor.split))), list[Shard]()
    for position, file in enumerate(group.files):
        region = placement.piece(tuple(tensor.shape), mesh, _first_rank(mesh, group, position))
        shards.append(Shard(file, tuple((part.start, part.stop) for part in region), None))
    return Joiner(files, name, shards)


def open_job_weights(folder: Path) -> Contents:
    """As whole tensors. A rank opens only the files that hold its shards."""
    job = read_job(folder)
    expect_files(folder, job)
    note_inputs(*(folder / file for file in job.files()))
    names = {Path(file).name: group.names for group in job.weights for file in group.files}
    files, tensors = ShardFiles(folder.absolute(), partial(_open_file, names)), dict[str, StoredTensor]()
    for group in job.weights:
        for name in group.names:
            tensor = job.state[name]
            joiner, dtype = partial(_joiner, files, job.mesh, group, name, tensor), to_dtype(tensor.dtype)
            tensors[name] = StoredTensor(tuple(tensor.shape), dtype, partial(_read, joiner, dtype))
    return Contents.of(tensors)
