"""How long a collective or a transfer takes, on the links that it crosses."""

import math
from collections.abc import Sequence
from functools import lru_cache
from itertools import groupby

import numpy as np

from ...dialects.dist.placement import Axes, Mesh
from .cluster import Cluster
from .traffic import share_sent


@lru_cache(maxsize=1 << 12)
def nodes_spanned(mesh: Mesh, axes: Axes, devices_per_node: int) -> int:
    """By the most scattered of the groups over these axes."""
    # Neighbouring axes count as one, so that the planner's many meshes ask few different questions.
    runs = groupby(zip(mesh.names, mesh.sizes), key=lambda axis: axis[0] in axes)
    return _nodes_spanned(tuple((is_in, math.prod(size for _, size in run)) for is_in, run in runs), devices_per_node)


@lru_cache(maxsize=1 << 12)
def _nodes_spanned(runs: tuple[tuple[bool, int], ...], devices_per_node: int) -> int:
    sizes, dims = [size for _, size in runs], [dim for dim, (is_in, _) in enumerate(runs) if is_in]
    nodes = (np.arange(math.prod(sizes)) // devices_per_node).reshape(sizes)
    groups = np.moveaxis(nodes, dims, range(len(dims))).reshape(math.prod(sizes[dim] for dim in dims), -1)
    changes = np.diff(np.sort(groups, axis=0), axis=0) != 0
    return 1 + int(changes.sum(axis=0).max())


def _seconds(within: float, between: float, hops: int, cluster: Cluster) -> float:
    """From the bytes that a device sends on each kind of link. The devices of a node all send at once."""
    adapter = cluster.node_gbytes_per_s / cluster.devices_per_node
    slowest = max(within / cluster.link_gbytes_per_s, between / adapter) / 1e9
    return (slowest / cluster.constants.links + hops * cluster.constants.hop_seconds) * cluster.time_scale


def collective_seconds(kind: str, size: float, axes: Sequence[str], mesh: Mesh, cluster: Cluster) -> float:
    """`size` is the bytes that a rank hands in, and `kind` a name such as "all_reduce"."""
    ranks = mesh.ways(axes)
    if ranks == 1:
        return 0.0
    nodes = nodes_spanned(mesh, tuple(axes), cluster.devices_per_node)
    neighbours = ranks / nodes
    sent = share_sent(kind, ranks) * size
    if nodes == 1:
        between = 0.0
    elif kind == "all_to_all":
        between = size * (nodes - 1) / nodes
    elif kind == "permute":
        between = sent
    else:
        between = sent / neighbours  # a ring leaves each node once, and each member lends it an adapter
    hops = math.ceil(math.log2(ranks)) * (2 if kind == "all_reduce" else 1)
    return _seconds(sent if neighbours > 1 else 0, between, hops, cluster)


@lru_cache(maxsize=1 << 12)
def _leaves_node(mesh: Mesh, axis: str, source: int, target: int, devices_per_node: int) -> bool:
    nodes = (np.arange(mesh.size) // devices_per_node).reshape(mesh.sizes)
    dim = mesh.names.index(axis)
    return bool((nodes.take(source, dim) != nodes.take(target, dim)).any())


def transfer_seconds(size: float, axis: str, source: int, target: int, mesh: Mesh, cluster: Cluster) -> float:
    """Each rank at position `source` of an axis sends `size` bytes to its peer at `target`."""
    if _leaves_node(mesh, axis, source, target, cluster.devices_per_node):
        return _seconds(0, size, 1, cluster)
    return _seconds(size, 0, 1, cluster)
