"""Start a script on every rank of a job: `python -m pirkit.distributed.launch`."""

import sys
from collections.abc import Sequence

from .jobs import run_job
from .options import parse

__all__ = ["launch"]


def launch(arguments: Sequence[str] | None = None) -> None:
    """Run a job with the command's arguments, by default this process's. Raises `RankFailed` if a rank fails."""
    run_job(parse(sys.argv[1:] if arguments is None else arguments))
