"""How long a step of a lowered program would take on a cluster, and what a device would hold. Start here."""

from collections import defaultdict
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from xdsl.dialects import func
from xdsl.ir import Operation

from ...dialects.dist.jobs import SCHEDULED, JobOp
from ...dialects.dist.pipeline import is_per_micro_batch
from ...dialects.ir.program import ops_in
from ..shapes.routing import balanced_shares
from ..shapes.shards import Shape
from ..stages import Stages
from ..training_step import RECOMPUTED, is_update
from .clock import IDLE, OPTIMIZER, RECOMPUTE, Clock, Seconds, run_together
from .cluster import Cluster
from .device import DeviceWalk
from .kernels import Kernel
from .program import ProgramCost, RankCost
from .sizes import bytes_of
from .step import merged_steps, merged_updates, tokens_per_step
from .timeline import Timeline, play
from .traffic import Message
from .walk import Event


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
    """With gradient merge, the mean of the steps from one update to the next."""
    tokens_per_second: float | None
    utilisation: float
    """The share of the step that the products would take at the devices' peak, but for the recomputed ones."""
    ranks: list[RankPrediction]
    """For each of `ProgramCost.representatives`."""

    @property
    def device_bytes(self) -> int:
        """What the fullest device holds, with the reserve."""
        return max(rank.device_bytes for rank in self.ranks)

    @property
    def fits(self) -> bool:
        return self.device_bytes <= self.cluster.memory_bytes


class _Step(NamedTuple):
    seconds: float
    spent: list[Seconds]


def predict(program: func.FuncOp | ProgramCost, cluster: Cluster, inputs: Mapping[str, Shape] = {}) -> Prediction:
    """A `ProgramCost` that is at hand saves working out the shapes again."""
    costs = program if isinstance(program, ProgramCost) else ProgramCost(program, inputs)
    return Workload(costs).on(cluster)


class Workload:
    """What a program asks of each rank's device. It holds for any cluster."""

    def __init__(self, costs: ProgramCost) -> None:
        if shares := balanced_shares(costs.block):
            costs = ProgramCost(costs.function, costs.inputs, shares)
        self.costs = costs
        self.ranks = [costs.of(coordinates, DeviceWalk) for coordinates in costs.representatives()]
        self._merged = merged_updates(costs.block)
        self._steps_per_update = merged_steps(costs.function) if self._merged else 1
        self._part_of = {op: part for op in ops_in(costs.block) if (part := self._own_part(op))}

    def _own_part(self, op: Operation) -> str | None:
        if RECOMPUTED in op.attributes:
            return RECOMPUTE
        return OPTIMIZER if op in self._merged or is_update(op) else None

    def on(self, cluster: Cluster) -> Prediction:
        costs = self.costs
        cluster.expect_room_for(costs.mesh)
        count = self._steps_per_update
        steps = [self._play(cluster, skipped=())]
        if count > 1:
            steps.append(self._play(cluster, skipped=self._merged))
        shares = [1 / count, 1 - 1 / count]
        seconds = sum(share * step.seconds for share, step in zip(shares, steps))

        ranks: list[RankPrediction] = []
        for index, rank in enumerate(self.ranks):
            spent = _weighted(zip(shares, (step.spent[index] for step in steps)))
            spent[IDLE] += max(seconds - sum(spent.values()), 0)
            ranks.append(RankPrediction(rank.coordinates, dict(spent), _memory(rank, cluster)))
        tokens = tokens_per_step(costs.variables.inputs.values(), costs.inputs)
        at_peak = sum(map(self._useful_flops, self.ranks)) / len(self.ranks) / (cluster.tflops * 1e12)
        tokens_per_second = tokens / seconds if tokens is not None and seconds else None
        return Prediction(cluster, seconds, tokens_per_second, seconds and at_peak / seconds, ranks)

    def _runs(self, op: Operation) -> int:
        """How often an op of the function's own block runs in a step."""
        return self.costs.pipeline.micro_batches if self.costs.pipeline and is_per_micro_batch(op) else 1

    def _useful_flops(self, rank: RankCost) -> float:
        def flops(events: list[Event]) -> float:
            return sum(
                work.flops for op, work in events if isinstance(work, Kernel) and RECOMPUTED not in op.attributes
            )

        return flops(rank.trace.events) + sum(self._runs(job) * flops(own) for job, own in rank.job_events.items())

    def _play(self, cluster: Cluster, skipped: Container[Operation]) -> _Step:
        def clock_of(rank: RankCost) -> Clock:
            return Clock(self.costs.mesh, rank.coordinates, cluster, self._part_of)

        def running(events: list[Event]) -> list[Event]:
            return [event for event in events if event.op not in skipped]

        if self.costs.stages is None:
            clocks = list(map(clock_of, self.ranks))
            run_together(clocks, [running(rank.trace.events) for rank in self.ranks], ops_in(self.costs.block))
            return _Step(max(clock.now for clock in clocks), [clock.spent for clock in clocks])

        durations: dict[Operation, float] = defaultdict(float)
        spent: list[Seconds] = []
        for rank in self.ranks:
            clocks = {op: clock_of(rank) for op in rank.job_events}
            for op, clock in clocks.items():
                clock.run(running(rank.job_events[op]))
                durations[op] = max(durations[op], clock.now)
            spent.append(_weighted((self._runs(op), clock.spent) for op, clock in clocks.items()))
        timeline = play(self.costs.stages.pipeline, durations)
        return _Step(self._pipeline_seconds(self.costs.stages, timeline, durations), spent)

    def _pipeline_seconds(self, stages: Stages, timeline: Timeline, durations: Mapping[Operation, float]) -> float:
        """The schedule begins once all stages are prepared. An op outside it waits for its stage and its operands."""
        free = [0.0] * stages.count
        ends: dict[object, float] = {}
        scheduled = [job for job in stages.pipeline.jobs if job.kind in SCHEDULED]
        for op in stages.ops:
            if op is scheduled[0]:
                start = max(free)
                free = [start + (runs[-1].end if runs else 0) for runs in timeline.stages]
                ends.update({job: free[job.stage] for job in scheduled})
            if op not in ends:
                stage = stages.of[op][0]
                ready = max((ends.get(value.owner, 0) for value in stages.reads[op]), default=0)
                if op in durations or isinstance(op, JobOp):
                    ready = free[stage] = max(ready, free[stage]) + self._runs(op) * durations[op]
                ends[op] = ready
        return max(free)


def _weighted(terms: Iterable[tuple[float, Seconds]]) -> Seconds:
    total: Seconds = defaultdict(float)
    for weight, seconds in terms:
        for part, time in seconds.items():
            total[part] += weight * time
    return total


def _memory(rank: RankCost, cluster: Cluster) -> dict[str, int]:
    """While a stage works, what its last job sent is still leaving and what its next will read is arriving."""
    sent = (
        sum(bytes_of(work.tensor) for _, work in events if isinstance(work, Message) and work.kind == "send")
        for job, events in rank.job_events.items()
        if is_per_micro_batch(job)
    )
    return {
        "state": rank.resident_bytes,
        "temporaries": rank.trace.peak,
        "transfers": 2 * max(sent, default=0),
        "reserve": cluster.reserve_bytes,
    }
