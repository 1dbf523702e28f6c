"""Share blocks out among a pipeline's chunks, and say in closed form what a schedule makes of the stages."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from ...passes.pipeline.layout import Layout
from .candidate import Schedule


def layout_of(stages: int, schedule: Schedule | None) -> Layout:
    return Layout(stages, schedule.chunks, schedule.name == "ZBVPP") if schedule else Layout(stages)


def balanced_cuts(seconds: Sequence[float], layout: Layout) -> list[int]:
    """The first block of each chunk, and then their number. It is the stages that have to be equal, not the chunks."""
    before = np.concatenate([[0], np.cumsum(seconds)])
    count, chunks = len(seconds), layout.chunks
    cuts = [0]
    for chunk in range(1, chunks):
        nearest = int(np.abs(before - before[-1] * chunk / chunks).argmin())
        cuts.append(min(max(nearest, cuts[-1] + 1), count - (chunks - chunk)))
    cuts.append(count)
    stage_of = [layout.stage_of(chunk) for chunk in range(chunks)]

    def unevenness(cuts: list[int]) -> float:
        loads = np.diff(before[cuts]) / before[-1]
        return float((np.bincount(stage_of, loads) ** 4).sum() + (loads**4).sum())

    # Hand a block from one chunk to a near one, through those between, while that helps.
    while layout.stages > 1 and before[-1]:
        spans = [(low, high) for low in range(1, chunks) for high in range(low + 1, min(low + 4, chunks) + 1)]
        moves = ([cut + step * (a <= at < b) for at, cut in enumerate(cuts)] for a, b in spans for step in (-1, 1))
        best = min((move for move in moves if all(a < b for a, b in pairwise(move))), key=unevenness, default=cuts)
        if unevenness(best) >= unevenness(cuts) * (1 - 1e-6):
            break
        cuts = best
    return cuts


def bubble(schedule: Schedule, forward: np.ndarray, backward: np.ndarray, weights: np.ndarray) -> float:
    """How long the busiest stage idles. Each stage's times are for a micro-batch; `backward` includes `weights`."""
    on_path = forward + backward
    if schedule.splits_backward:
        # The weights' gradients are off the path through the stages, and fill the gaps that it leaves.
        on_path = np.maximum(on_path - 2 * weights, forward)
    return float(on_path.sum() - on_path.max()) / schedule.chunks


def in_flight(schedule: Schedule, stages: int, micro_batches: int) -> tuple[np.ndarray, np.ndarray]:
    """For each stage at its fullest, the micro-batches that await their backward pass, and that await only W."""
    stage = np.arange(stages)
    ahead = {
        "1F1B": stages - stage,
        "ZBH1": stages - stage,
        "Eager1F1B": 2 * (stages - stage) - 1,
        "VPP": (2 * (stages - stage) - 1 + (schedule.chunks - 1) * (stages + micro_batches % stages)) / schedule.chunks,
        "ZBVPP": np.full(stages, stages),
    }.get(schedule.name, np.full(stages, micro_batches))
    awaiting_weights = {"ZBH1": stage + 1, "ZBVPP": np.ones(stages)}.get(schedule.name, np.zeros(stages))
    return np.minimum(ahead, micro_batches), awaiting_weights
