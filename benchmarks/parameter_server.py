"""The CPU time and the traffic of a step of two trainers and two servers, for a small table and a large one.

Each batch has new ids, all distinct, from anywhere in the table. The optimizer is Adam with `lazy_mode`. The jobs
keep in step, each on a thread, so that other load on the machine weighs on both alike.
"""

import sys
import time
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import numpy as np
from pirkit import pir
from pirkit.distributed import train_from_dataset
from pirkit.formats import Plan
from pirkit.passes import apply_plan
from pirkit.pir import ops, optimizer
from pirkit.runtime import bytes_sent

BATCH, FIELDS, WIDTH, STEPS = 128, 8, 8, 300


def click_job(rows):
    with pir.program_guard(pir.Program()) as program:
        ids, label = pir.data("ids", [BATCH, FIELDS], "int64"), pir.data("label", [BATCH, 1])
        x = ops.embedding(ids, pir.parameter("table", [rows, WIDTH], initializer=0.01)).flatten(1)
        x = ops.relu(x @ pir.parameter("hidden", [FIELDS * WIDTH, 64])) @ pir.parameter("head", [64, 1])
        optimizer.Adam(0.01, lazy_mode=True).minimize(loss := ops.bce_loss(ops.sigmoid(x), label).mean())
        pir.fetch(loss, "loss")
    apply_plan(program, Plan.of({"ps": {"trainers": 2, "servers": 2}}))
    return program


def measure(program, rows, in_step):
    """The median seconds of a step, over all four simulated ranks, and the bytes that they send in one."""
    rng, times = np.random.default_rng(0), []
    batches = [
        {"ids": rng.choice(rows, (BATCH, FIELDS), replace=False), "label": rng.random((BATCH, 1)).round()}
        for _ in range(STEPS)
    ]

    def note_time(step, fetches):
        times.append(time.thread_time())
        in_step.wait(60)

    result = train_from_dataset(program, batches, progress=note_time)
    return np.median(np.diff(times)), sum(bytes_sent(x) for rank in result.ranks for x in rank["collectives"])


def main(heights):
    programs, in_step = list(map(click_job, heights)), Barrier(len(heights))
    with ThreadPoolExecutor(len(heights)) as threads:
        found = list(threads.map(measure, programs, heights, [in_step] * len(heights)))
    print("      rows  ms a step  ratio  bytes a step  ratio")
    for rows, (seconds, sent) in zip(heights, found):
        print(f"{rows:10}  {1e3 * seconds:9.2f}  {seconds / found[0][0]:5.2f}  {sent:12.0f}  {sent / found[0][1]:5.2f}")


if __name__ == "__main__":
    main(list(map(int, sys.argv[1:])) or [10_000, 10_000_000])
