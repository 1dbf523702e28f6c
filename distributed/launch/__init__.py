"""Start a script on every rank of a job: `python -m pirkit.distributed.launch`."""
