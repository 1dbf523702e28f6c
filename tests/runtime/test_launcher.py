"""A process finds its rank and the job's size under each launcher."""

import os

import pytest
from pirkit.distributed import ParallelEnv
from pirkit.runtime.launcher import launch

STEP = "SLURM_JOB_ID=9 SLURM_NTASKS=8 SLURM_STEP_NUM_TASKS=4 SLURM_PROCID=3"
CASES = {
    "srun with PMIx": (f"{STEP} PMIX_RANK=3", (3, 4)),
    "srun with PMI-2": (f"{STEP} PMI_RANK=3 PMI_SIZE=4", (3, 4)),
    "srun alone": (STEP, (3, 4)),
    "mpirun in a job": (f"{STEP} PMIX_RANK=5 OMPI_COMM_WORLD_RANK=5 OMPI_COMM_WORLD_SIZE=16", (5, 16)),
    "a batch script": ("SLURM_JOB_ID=9 SLURM_NTASKS=8 SLURM_PROCID=0", None),
    "a shell in a step": ("SLURM_JOB_ID=9 SLURM_NTASKS=8 SLURM_STEP_NUM_TASKS=1 SLURM_PROCID=0", None),
    "Paddle's launcher on each node": (f"{STEP} PADDLE_TRAINER_ID=0", None),
}


@pytest.mark.parametrize("case", CASES)
def test_rank_and_size(case, monkeypatch):
    settings, expected = CASES[case]
    monkeypatch.setattr(os, "environ", dict(setting.split("=") for setting in settings.split()))
    assert launch() == expected
    assert (ParallelEnv().rank, ParallelEnv().world_size) == (expected or (0, 1))
