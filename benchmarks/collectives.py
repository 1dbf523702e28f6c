"""An all-reduce between two ranks through `pirkit.distributed`, as a ratio to bare mpi4py's."""

import os
import sys
import time

import numpy as np
import pirkit.distributed as dist

SIZES, RANKS, ROUNDS = {"1 KB": 1 << 10, "1 MB": 1 << 20, "16 MB": 16 << 20}, 2, 40
TARGETS = {"1 KB": 3, "1 MB": 1.2}


def measure(size):
    """The first quartile of each one's calls, which take turns. A rank that waits may sleep, so this is wall time."""
    from mpi4py import MPI

    dist.init_parallel_env()
    x, calls = np.zeros(size // 4, "float32"), 2 if size > 1 << 20 else 10
    ways = [lambda: MPI.COMM_WORLD.Allreduce(MPI.IN_PLACE, x), lambda: dist.all_reduce(x)]
    times = [[], []]
    for _ in range(ROUNDS):
        for way, own in zip(ways, times):
            way()
            for _ in range(calls):
                start = time.perf_counter()
                way()
                own.append(time.perf_counter() - start)
    return np.percentile(times, 25, axis=1)


def work():
    if hasattr(os, "sched_setaffinity"):  # a core for each rank, as MPI jobs are run
        cores = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, [cores[dist.get_rank() % len(cores)]])
    return {name: measure(size) for name, size in SIZES.items()}


def main():
    times = dist.spawn(work, nprocs=RANKS).results[0]
    for name, (bare, ours) in times.items():
        target = f" (target: at most {TARGETS[name]})" if name in TARGETS else ""
        print(f"{name:>5}  mpi4py {bare * 1e6:7.0f} us, pirkit {ours * 1e6:7.0f} us, {ours / bare:.2f} times{target}")
    return int(times["1 MB"][1] > TARGETS["1 MB"] * times["1 MB"][0])


if __name__ == "__main__":
    sys.exit(main())
