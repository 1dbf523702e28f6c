"""The weights of a job's folder. Each shard is stored once, however many ranks hold it."""

from collections import defaultdict
from collections.abc import Mapping
from typing import BinaryIO

import numpy as np

from ....dialects.dist.jobs import holders
from ....dialects.dist.placement import Axes, Mesh
from ....dialects.interface import Variable
from ...weights.tensors import write_pdiparams
from .description import WeightFiles


def weight_files(mesh: Mesh, state: Mapping[str, Variable]) -> list[WeightFiles]:
    """A file holds state of one stage, so that a rank needs all of each file that it opens."""
    groups = defaultdict[tuple[Axes, Axes | tuple[int, ...] | None], list[str]](list)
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
