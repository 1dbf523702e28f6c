"""A pipeline's schedule played through: when each job runs, and how long the stages idle. Transfers are free."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from xdsl.ir import Operation

from ...dialects.dist.jobs import SCHEDULED, Action, job_needs
from ...dialects.dist.pipeline import Pipeline


class Interval(NamedTuple):
    action: Action
    start: float
    end: float


@dataclass(frozen=True)
class Timeline:
    stages: list[list[Interval]]

    @property
    def length(self) -> float:
        return max(interval.end for stage in self.stages for interval in stage)

    @property
    def bubble(self) -> float:
        """The share of the time in which stages are idle."""
        busy = sum(interval.end - interval.start for stage in self.stages for interval in stage)
        return 1 - busy / (self.length * len(self.stages))


def play(pipeline: Pipeline, durations: Mapping[Operation, float]) -> Timeline:
    """`durations` holds how long one run of each scheduled job takes."""
    by_key = {(job.stage, job.kind, job.chunk): durations[job] for job in pipeline.jobs if job.kind in SCHEDULED}
    stages: list[list[Interval]] = []
    for stage, ends in enumerate(pipeline.schedule.timeline(job_needs(pipeline.jobs), by_key)):
        stages.append([Interval(action, end - by_key[stage, action.kind, action.chunk], end) for action, end in ends])
    return Timeline(stages)


def balanced_durations(pipeline: Pipeline) -> dict[Operation, float]:
    """All stages are equal, and the whole backward pass takes twice as long as the forward one."""
    splits_backward = any(job.kind == "W" for job in pipeline.jobs)
    by_kind = {"F": 1, "B": 1 if splits_backward else 2, "W": 1}
    return {job: by_kind[job.kind] for job in pipeline.jobs if job.kind in SCHEDULED}
