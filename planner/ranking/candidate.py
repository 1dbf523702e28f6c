"""A plan as a handful of choices."""

from collections.abc import Mapping
from enum import StrEnum
from typing import NamedTuple

from ...dialects.dist.placement import Mesh
from ..structure.recompute import Recompute


class Axis(StrEnum):
    """What a mesh axis is for, by its usual name, from the slowest to the fastest as they usually are."""

    STAGES = "pp"
    DATA = "dp"
    EXPERTS = "ep"
    CONTEXT = "cp"
    TENSOR = "mp"


class Sharding(NamedTuple):
    """All that decides what a block costs."""

    samples: int
    """Of a micro-batch, at one position of the data axis."""
    experts: int = 1
    context: int = 1
    tensor: int = 1
    splits_sequence: bool = False
    """Between blocks, over the tensor axis."""


class Split(NamedTuple):
    """How the model and the batch are divided."""

    stages: int
    data: int
    micro_batches: int
    sharding: Sharding

    def ways(self, axis: Axis) -> int:
        sharding = self.sharding
        sizes = (self.stages, self.data, sharding.experts, sharding.context, sharding.tensor)
        return sizes[_POSITION[axis]]

    @property
    def devices(self) -> int:
        return self.stages * self.data * self.sharding.experts * self.sharding.context * self.sharding.tensor


_POSITION = {axis: position for position, axis in enumerate(Axis)}


class Schedule(NamedTuple):
    name: str
    """As in `pipeline_scheduler_1F1B`."""
    chunks: int = 1
    """On each stage."""

    @property
    def splits_backward(self) -> bool:
        return self.name.startswith("ZB")

    def __str__(self) -> str:
        return self.name if self.chunks == 1 else f"{self.name} x{self.chunks}"


class Candidate(NamedTuple):
    split: Split
    mesh: Mesh
    """Its axes have the names of `Axis`."""
    zero: int
    schedule: Schedule | None
    recompute: Recompute
    names: Mapping[Axis, str]
    """What the plan calls each axis."""


class Estimate(NamedTuple):
    """Of a step. The parts are those of the busiest stage."""

    work: float
    recompute: float
    communication: float
    idle: float
    state_bytes: float
    other_bytes: float

    @property
    def seconds(self) -> float:
        return self.work + self.recompute + self.communication + self.idle

    @property
    def bytes(self) -> float:
        return self.state_bytes + self.other_bytes
