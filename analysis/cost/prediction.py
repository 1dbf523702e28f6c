"""How long a step of a lowered program would take on a cluster, and what a device would hold. Start here."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from xdsl.dialects import func
from xdsl.ir import Operation

from ...dialects.dist.jobs import SCHEDULED, JobOp
from ...dialects.dist.pipeline import is_accumulation, is_per_micro_batch
from ...dialects.errors import PirkitError
from ..shapes.shards import Shape
from .clock import Clock, Seconds
from .cluster import Cluster
from .device import DeviceWalk
from .program import ProgramCost, RankCost
from .timeline import Timeline, play


@dataclass(frozen=True)
class RankPrediction:
    coordinates: dict[str, int]
    seconds: Seconds
    """Where the step's time goes. The parts add up to the step."""
    memory: dict[str, int]
    """What the device holds at its fullest, by part."""

    @property
    def device_bytes(self) -> int:
        return sum(self.memory.values())


@dataclass(frozen=True)
class Prediction:
    cluster: Cluster
    step_seconds: float
    ranks: list[RankPrediction]
    """For each of `ProgramCost.representatives`."""
    timeline: Timeline | None

    @property
    def device_bytes(self) -> int:
        """What the fullest device holds, with the reserve."""
        return max(rank.device_bytes for rank in self.ranks)

    @property
    def fits(self) -> bool:
        return self.device_bytes <= self.cluster.memory_bytes


def predict(program: func.FuncOp | ProgramCost, cluster: Cluster, inputs: Mapping[str, Shape] = {}) -> Prediction:
    """A `ProgramCost` that is at hand saves working out the shapes again."""
    costs = program if isinstance(program, ProgramCost) else ProgramCost(program, inputs)
    if costs.mesh.size > cluster.devices:
        raise PirkitError(
            f"{cluster.file}: the mesh {costs.mesh} has {costs.mesh.size} ranks, but the cluster has only "
            f"{cluster.devices} devices ({cluster.nodes} nodes of {cluster.devices_per_node})"
        )
    ranks = [costs.of(coordinates, DeviceWalk) for coordinates in costs.representatives()]
    play_step = _play_pipeline if costs.pipeline else _play_plain
    step, busy, timeline = play_step(costs, ranks, cluster)
    predictions = [
        RankPrediction(rank.coordinates, {**seconds, "idle": step - sum(seconds.values())}, _memory(rank, cluster))
        for rank, seconds in zip(ranks, busy)
    ]
    return Prediction(cluster, step, predictions, timeline)


def _memory(rank: RankCost, cluster: Cluster) -> dict[str, int]:
    return {"state": rank.resident_bytes, "activations": rank.trace.peak, "reserve": cluster.reserve_bytes}


def _play_plain(costs: ProgramCost, ranks: list[RankCost], cluster: Cluster) -> tuple[float, list[Seconds], None]:
    busy = [Clock(costs.mesh, rank.coordinates, cluster).run(rank.trace.events) for rank in ranks]
    return max(sum(seconds.values()) for seconds in busy), busy, None


def _play_pipeline(
    costs: ProgramCost, ranks: list[RankCost], cluster: Cluster
) -> tuple[float, list[Seconds], Timeline]:
    pipeline = costs.pipeline
    assert pipeline is not None
    durations: dict[Operation, float] = defaultdict(float)
    busy: list[Seconds] = []
    for rank in ranks:
        total: Seconds = defaultdict(float)
        for job, events in rank.job_events.items():
            seconds = Clock(costs.mesh, rank.coordinates, cluster).run(events)
            durations[job] = max(durations[job], sum(seconds.values()))
            for part, time in seconds.items():
                total[part] += time * (pipeline.micro_batches if is_per_micro_batch(job) else 1)
        busy.append(total)

    timeline = play(pipeline, durations)
    first = next(index for index, job in enumerate(pipeline.jobs) if job.kind in SCHEDULED)
    later = [job for job in pipeline.jobs[first:] if job.kind not in SCHEDULED]
    start = _play_once(costs, pipeline.jobs[:first], durations, [0.0] * len(timeline.stages))
    ends = [start + (stage[-1].end if stage else 0) for stage in timeline.stages]
    return _play_once(costs, later, durations, ends), busy, timeline


def _play_once(
    costs: ProgramCost, jobs: Iterable[JobOp], durations: Mapping[Operation, float], free: list[float]
) -> float:
    """When the last of the jobs outside the schedule ends, if each stage is `free` from a given time."""
    assert costs.stages is not None
    scheduled_until = list(free)
    ends: dict[object, float] = {}
    for job in jobs:
        start = free[job.stage]
        for value in costs.stages.reads[job]:
            maker = value.owner
            if isinstance(maker, Operation) and is_accumulation(maker):
                maker = maker.operands[0].owner
            if isinstance(maker, JobOp):
                start = max(start, ends.get(maker, scheduled_until[maker.stage]))
        runs = costs.stages.pipeline.micro_batches if is_per_micro_batch(job) else 1
        free[job.stage] = ends[job] = start + runs * durations[job]
    return max(free)
