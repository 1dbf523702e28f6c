"""One stage's schedule, as Paddle's schedulers hand it out."""

from dataclasses import dataclass, field
from typing import NamedTuple

from ...dialects.dist.pipeline import Pipeline
from ...formats.programs import OpenProgram


class Job(NamedTuple):
    """A pair, with the methods of Paddle's job."""

    kind: str
    micro_batch: int

    def type(self) -> str:
        return self.kind

    def micro_batch_id(self) -> int:
        return self.micro_batch


@dataclass(frozen=True)
class JobPlan:
    jobs: tuple[Job, ...]
    micro_batches: int
    program: OpenProgram | None = field(default=None, compare=False, repr=False)
    """What `apply_pass` rewrote."""

    @staticmethod
    def of(pipeline: Pipeline, stage: int) -> "JobPlan":
        splits_backward = any(job.kind == "W" for job in pipeline.jobs)
        has_chunks = any(job.chunk for job in pipeline.jobs)
        names = {"F": "forward", "B": "backward_b" if splits_backward else "backward", "W": "backward_w"}
        jobs: list[Job] = []
        for action in pipeline.schedule.stages[stage]:
            suffix = str(action.chunk) if has_chunks else ""
            jobs.append(Job(names[action.kind] + suffix, action.micro_batch))
        jobs.append(Job("optimizer", 0))
        return JobPlan(tuple(jobs), pipeline.micro_batches)

    def job_list(self) -> list[Job]:
        return list(self.jobs)

    def job_types(self) -> list[str]:
        return list(dict.fromkeys(job.kind for job in self.jobs))

    def micro_batch_num(self) -> int:
        return self.micro_batches
