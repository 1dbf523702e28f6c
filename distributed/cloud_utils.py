"""A cluster's nodes and ranks, from the variables that Paddle's cloud sets or from a command's arguments."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ..dialects.errors import PirkitError
from .environment import number_in

__all__ = ["Cluster", "Pod", "Trainer", "get_cloud_cluster", "get_cluster_and_pod"]
_FIRST_PORT = 6170


@dataclass
class Trainer:
    """One rank of a node."""

    rank: int
    endpoint: str
    gpus: list[Any]

    def get_rank(self) -> int:
        return self.rank


@dataclass
class Pod:
    """One node."""

    rank: int
    addr: str
    trainers: list[Trainer]


@dataclass
class Cluster:
    """The nodes of a job."""

    pods: list[Pod]

    def trainers_endpoints(self) -> list[str]:
        return [trainer.endpoint for pod in self.pods for trainer in pod.trainers]

    def trainers_nranks(self) -> int:
        return len(self.trainers_endpoints())

    def pods_nranks(self) -> int:
        return len(self.pods)


def _cluster(nodes: Sequence[str], endpoints: Sequence[Sequence[str]], devices: Sequence[Any]) -> Cluster:
    def trainers(node: int) -> list[Trainer]:
        return [Trainer(node * len(devices) + i, endpoints[node][i], [device]) for i, device in enumerate(devices)]

    return Cluster([Pod(node, address, trainers(node)) for node, address in enumerate(nodes)])


def _numbered(nodes: Sequence[str], port: int | None, count: int) -> list[list[str]]:
    return [[f"{node}:{(port or _FIRST_PORT) + index}" for index in range(count)] for node in nodes]


def get_cloud_cluster(
    args_node_ips: str | None, args_node_ip: str | None, args_port: int | None, selected_devices: Sequence[Any]
) -> tuple[Cluster, Pod]:
    """The cluster and this node, with a trainer for each device. As in Paddle, the environment's addresses win."""
    for setting in ("PADDLE_TRAINERS", "POD_IP", "PADDLE_TRAINER_ID", "TRAINER_PORTS_NUM"):
        if not os.environ.get(setting):
            raise PirkitError(f"get_cloud_cluster: the environment variable {setting} is not set")
    nodes, count = os.environ["PADDLE_TRAINERS"].split(","), len(selected_devices)
    own, ports = number_in("PADDLE_TRAINER_ID", 0), number_in("TRAINER_PORTS_NUM", 0)
    if own >= len(nodes):
        raise PirkitError(f"get_cloud_cluster: PADDLE_TRAINER_ID is {own}, but PADDLE_TRAINERS lists only {nodes}")
    if listed := os.environ.get("DISTRIBUTED_TRAINER_ENDPOINTS"):
        given = listed.split(",")
        if len(given) != len(nodes) * ports or ports < count:
            need = f"{len(nodes)} nodes of {ports} ports and {count} devices"
            raise PirkitError(f"get_cloud_cluster: DISTRIBUTED_TRAINER_ENDPOINTS lists {len(given)}, for {need}")
        endpoints = [given[node * ports : (node + 1) * ports] for node in range(len(nodes))]
    else:
        cloud_port = number_in("PADDLE_PORT", 0) if len(nodes) > 1 and ports >= count else 0
        endpoints = _numbered(nodes, cloud_port or args_port, count)
    cluster = _cluster(nodes, endpoints, selected_devices)
    return cluster, cluster.pods[own]


def get_cluster_and_pod(args: Any) -> tuple[Cluster, Pod]:
    """`args` has `cluster_node_ips`, `node_ip`, `started_port`, `selected_devices` (as "0,1") and `use_paddlecloud`."""
    devices = [device.strip() for device in (args.selected_devices or "0").split(",")]
    if args.use_paddlecloud and number_in("PADDLE_TRAINERS_NUM", 1) != 1:
        return get_cloud_cluster(args.cluster_node_ips, args.node_ip, args.started_port, devices)
    nodes = [node.strip() for node in args.cluster_node_ips.split(",")]
    if args.node_ip not in nodes:
        raise PirkitError(f"get_cluster_and_pod: node_ip {args.node_ip!r} is not one of {nodes}")
    cluster = _cluster(nodes, _numbered(nodes, args.started_port, len(devices)), devices)
    return cluster, cluster.pods[nodes.index(args.node_ip)]
