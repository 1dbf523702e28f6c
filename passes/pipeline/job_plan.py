"""One stage's schedule, as Paddle's schedulers hand it out."""

from dataclasses import dataclass, field
from typing import NamedTuple

from ...dialects.dist.jobs import Action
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
        is_split = any(job.kind == "W" for job in pipeline.jobs)
        has_chunks = any(job.chunk for job in pipeline.jobs)
        names = {"F": "forward", "B": "backward_b" if is_split else "backward", "W": "backward_w"}

        def job(action: Action) -> Job:
            return Job(names[action.kind] + str(action.chunk) * has_chunks, action.micro_batch)

        return JobPlan((*map(job, pipeline.schedule.stages[stage]), Job("optimizer", 0)), pipeline.micro_batches)

    def job_list(self) -> list[Job]:
        return list(self.jobs)

    def job_types(self) -> list[str]:
        return list(dict.fromkeys(job.kind for job in self.jobs))

    def micro_batch_num(self) -> int:
        return self.micro_batches
