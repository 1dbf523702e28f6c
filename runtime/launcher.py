"""This process's place in a job that `mpiexec` or `srun` started."""

import os
from typing import NamedTuple


class Launch(NamedTuple):
    rank: int
    size: int | None
    """None where the launcher does not say."""


def _number(*settings: str) -> int | None:
    return next((int(os.environ[key]) for key in settings if os.environ.get(key, "").isdecimal()), None)


def launch() -> Launch | None:
    """An MPI launcher's variables come first: within a Slurm job, Slurm's describe its daemons."""
    for rank_setting, size_setting in (("PMI_RANK", "PMI_SIZE"), ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE")):
        if (rank := _number(rank_setting)) is not None:
            return Launch(rank, _number(size_setting, "SLURM_STEP_NUM_TASKS"))
    size = _number("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS")
    if (rank := _number("PMIX_RANK")) is not None:
        return Launch(rank, size)
    rank = _number("SLURM_PROCID")
    if rank is None or size in (None, 1) or "PADDLE_TRAINER_ID" in os.environ:
        return None  # Paddle's launcher is itself one task on each node
    # A batch script has a task's variables too, but is not in a step.
    is_script = rank == 0 and "SLURM_JOB_ID" in os.environ and "SLURM_STEP_NUM_TASKS" not in os.environ
    return None if is_script else Launch(rank, size)


def paddle_launch() -> Launch | None:
    """For the paddle engine, which Paddle's launcher may start too, perhaps from within another launcher's job."""
    rank, size = _number("PADDLE_TRAINER_ID"), _number("PADDLE_TRAINERS_NUM")
    return launch() if rank is None or size is None else Launch(rank, size)


def launched_rank() -> int | None:
    found = launch()
    return found and found.rank


def launched_size() -> int | None:
    found = launch()
    return found and found.size
