"""A cluster as its data sheets give it, and how much of those figures real work reaches."""

from collections.abc import Mapping
from dataclasses import dataclass

from ...dialects.dist.placement import Mesh
from ...dialects.errors import PirkitError

DEVICES: Mapping[str, Mapping[str, float]] = {
    "A100-40GB": {"tflops": 312, "memory_gib": 40, "memory_gbytes_per_s": 1555, "link_gbytes_per_s": 300},
    "A100-80GB": {"tflops": 312, "memory_gib": 80, "memory_gbytes_per_s": 2039, "link_gbytes_per_s": 300},
    "H100-80GB": {"tflops": 989, "memory_gib": 80, "memory_gbytes_per_s": 3350, "link_gbytes_per_s": 450},
    "H200-141GB": {"tflops": 989, "memory_gib": 140, "memory_gbytes_per_s": 4800, "link_gbytes_per_s": 450},
}


@dataclass(frozen=True)
class Constants:
    """All that the model holds beyond the program and the data sheets. docs/prediction.md says where each is from."""

    products: float = 0.95
    """The share of the peak FLOP/s at which a product's multiply-adds run. Its loads and stores come on top."""
    memory: float = 0.8
    """The share of the memory's bandwidth that a kernel reaches."""
    links: float = 0.9
    """The share of a link's bandwidth that a collective reaches, within or between nodes."""
    kernel_seconds: float = 4e-6
    """What a kernel takes however small it is."""
    hop_seconds: float = 5e-6
    """What one round of a collective takes however small it is."""
    reserve: float = 0.04
    """The share of a device's memory that the driver, libraries and the allocator's waste take."""


@dataclass(frozen=True)
class Cluster:
    """Equal nodes of equal devices. A node holds consecutive ranks. `load_cluster` makes one from a file or a dict."""

    tflops: float
    """Of dense products in 16 bits."""
    memory_gib: float
    memory_gbytes_per_s: float
    link_gbytes_per_s: float
    """Between the devices of a node: for each device, one way."""
    devices_per_node: int
    nodes: int
    node_gbytes_per_s: float
    """All of a node's network adapters together, one way."""
    device: str = ""
    time_scale: float = 1.0
    """The user's measured step over its prediction. It multiplies every time."""
    file: str = "cluster"
    constants: Constants = Constants()

    @property
    def devices(self) -> int:
        return self.nodes * self.devices_per_node

    @property
    def memory_bytes(self) -> int:
        return int(self.memory_gib * 2**30)

    @property
    def reserve_bytes(self) -> int:
        return int(self.constants.reserve * self.memory_bytes)

    def expect_room_for(self, mesh: Mesh) -> None:
        if mesh.size > self.devices:
            raise PirkitError(
                f"{self.file}: the mesh {mesh} needs {mesh.size} devices, but the cluster has {self.devices} "
                f"(nodes = {self.nodes}, devices_per_node = {self.devices_per_node}); shrink the mesh, or add nodes"
            )
