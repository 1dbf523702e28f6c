"""The CPU time and the traffic of a step of two trainers and two servers, for a small table and a large one.

Each batch has new ids, all distinct, from anywhere in the table. The optimizer is Adam with `lazy_mode`.
"""

import sys
import time

import numpy as np
from pirkit import pir
from pirkit.distributed import train_from_dataset
from pirkit.formats import Plan
from pirkit.passes import apply_plan
from pirkit.pir import ops, optimizer
from pirkit.runtime import bytes_sent

BATCH, FIELDS, WIDTH, STEPS, ROUNDS = 128, 8, 8, 150, 2


def click_job(rows):
    with pir.program_guard(pir.Program()) as program:
        ids, label = pir.data("ids", [BATCH, FIELDS], "int64"), pir.data("label", [BATCH, 1])
        x = ops.embedding(ids, pir.parameter("table", [rows, WIDTH], initializer=0.01)).flatten(1)
        x = ops.relu(x @ pir.parameter("hidden", [FIELDS * WIDTH, 64])) @ pir.parameter("head", [64, 1])
        optimizer.Adam(0.01, lazy_mode=True).minimize(loss := ops.bce_loss(ops.sigmoid(x), label).mean())
        pir.fetch(loss, "loss")
    apply_plan(program, Plan.of({"ps": {"trainers": 2, "servers": 2}}))
    return program


def measure(rows):
    """The median seconds of a step, over all four simulated ranks, and the bytes that they send in one."""
    rng, times = np.random.default_rng(0), []
    batches = [
        {"ids": rng.choice(rows, (BATCH, FIELDS), replace=False), "label": rng.random((BATCH, 1)).round()}
        for _ in range(STEPS)
    ]
    result = train_from_dataset(click_job(rows), batches, progress=lambda *_: times.append(time.process_time()))
    return np.median(np.diff(times)), sum(bytes_sent(x) for rank in result.ranks for x in rank["collectives"])


def main(heights):
    rounds = [[measure(rows) for rows in heights] for _ in range(ROUNDS)]
    best = [min(each) for each in zip(*rounds)]
    print("      rows  ms a step  ratio  bytes a step  ratio")
    for rows, (seconds, sent) in zip(heights, best):
        print(f"{rows:10}  {1e3 * seconds:9.2f}  {seconds / best[0][0]:5.2f}  {sent:12.0f}  {sent / best[0][1]:5.2f}")


if __name__ == "__main__":
    main(list(map(int, sys.argv[1:])) or [10_000, 10_000_000])
