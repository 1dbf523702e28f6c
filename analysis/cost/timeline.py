"""A pipeline's schedule played through: when each job runs, and how long the stages idle. Transfers are free."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from xdsl.ir import Operation

from ...dialects.dist.jobs import SCHEDULED, Action, Key, Schedule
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
    for stage, ends in enumerate(pipeline.schedule.timeline(pipeline.needs, by_key)):
        stages.append([Interval(action, end - by_key[stage, action.kind, action.chunk], end) for action, end in ends])
    return Timeline(stages)


def schedule_seconds(schedule: Schedule, seconds: Mapping[Key, float]) -> float:
    """The length of a schedule that has no program yet, if chunk c of stage s follows chunk c of stage s - 1.

    `seconds` holds one run of each job, with what it sends, by stage, kind and chunk.
    """
    chain = sorted((key for key in seconds if key[1] == "F"), key=lambda key: (key[2], key[0]))
    chain += [(stage, "B", chunk) for stage, _, chunk in reversed(chain) if (stage, "B", chunk) in seconds]
    needs = {key: chain[index - 1 : index] if index else [] for index, key in enumerate(chain)}
    needs |= {(stage, kind, chunk): [(stage, "B", chunk)] for stage, kind, chunk in seconds if kind == "W"}
    return max(stage[-1][1] for stage in schedule.timeline(needs, seconds))


def balanced_durations(pipeline: Pipeline) -> dict[Operation, float]:
    """All stages are equal, and the whole backward pass takes twice as long as the forward one."""
    splits_backward = any(job.kind == "W" for job in pipeline.jobs)
    by_kind = {"F": 1, "B": 1 if splits_backward else 2, "W": 1}
    return {job: by_kind[job.kind] for job in pipeline.jobs if job.kind in SCHEDULED}
