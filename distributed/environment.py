"""What a launcher tells each rank through the environment."""

import os

from ..runtime.launcher import launched_rank, launched_size
from .errors import CommunicationError


class ParallelMode:
    """Paddle's numbers for the kinds of parallelism."""

    DATA_PARALLEL = 0
    TENSOR_PARALLEL = 1
    PIPELINE_PARALLEL = 2
    SHARDING_PARALLEL = 3
    SEGMENT_PARALLEL = 4


def number_in(setting: str, default: int) -> int:
    """A variable's number, or the first of its list."""
    text = os.environ.get(setting, "").partition(",")[0].strip()
    if text and not text.isdecimal():
        raise CommunicationError(f"the environment variable {setting} is {text!r}, but must be a whole number")
    return int(text) if text else default


class ParallelEnv:
    """This rank's place in its job: from the MPI launcher if there is one, and else from Paddle's variables."""

    def __init__(self) -> None:
        rank = launched_rank()
        self.rank = self.local_rank = number_in("PADDLE_TRAINER_ID", 0) if rank is None else rank
        self.world_size = self.nranks = launched_size() or number_in("PADDLE_TRAINERS_NUM", 1)
        self.device_id = self.dev_id = number_in("FLAGS_selected_gpus", number_in("PADDLE_LOCAL_RANK", 0))
        self.device_type = ""
        self.current_endpoint = os.environ.get("PADDLE_CURRENT_ENDPOINT", "")
        self.trainer_endpoints = os.environ.get("PADDLE_TRAINER_ENDPOINTS", "").split(",")
        self.nrings = number_in("FLAGS_nccl_nrings", 1)
        self.pg_timeout = number_in("PADDLE_PG_TIMEOUT", 1_800_000)
        """Milliseconds after which a collective gives up."""
