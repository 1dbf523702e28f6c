"""Share blocks out among a pipeline's chunks, and say what a schedule makes of them: by formula, or by playing."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from ...dialects.dist import jobs as ir
from ...passes.pipeline.layout import Layout
from ...passes.pipeline.scheduler import PipelinePass
from ...passes.registry import find_pass, new_pass
from .candidate import Schedule

_REACH = 4


def layout_of(stages: int, schedule: Schedule | None) -> Layout:
    return Layout(stages, schedule.chunks, schedule.name == "ZBVPP") if schedule else Layout(stages)


@lru_cache(maxsize=256)
def chunks_of_stages(layout: Layout) -> np.ndarray:
    """A row for each stage, with a 1 for each of its chunks."""
    return np.eye(layout.stages)[[layout.stage_of(chunk) for chunk in range(layout.chunks)]].T


def balanced_cuts(seconds: Sequence[float], layout: Layout) -> list[int]:
    """The first block of each chunk, and then their number. It is the stages that have to be equal, not the chunks."""
    before = np.concatenate([[0], np.cumsum(seconds)])
    count, chunks = len(seconds), layout.chunks
    cuts = [0]
    for chunk in range(1, chunks):
        nearest = int(np.abs(before - before[-1] * chunk / chunks).argmin())
        cuts.append(min(max(nearest, cuts[-1] + 1), count - (chunks - chunk)))
    cuts.append(count)
    if layout.stages == 1 or not before[-1]:
        return cuts

    # Hand a block from one chunk to a near one, through those between, while that helps. The first move is none.
    places = np.arange(chunks + 1)
    spans = [(low, high) for low in range(1, chunks) for high in range(low + 1, min(low + _REACH, chunks) + 1)]
    moves = np.array([step * ((low <= places) & (places < high)) for low, high in [(0, 0), *spans] for step in (-1, 1)])
    while True:
        options = cuts + moves
        options = options[(np.diff(options) > 0).all(axis=1)]
        loads = np.diff(before[options]) / before[-1]
        unevenness = ((loads @ chunks_of_stages(layout).T) ** 4).sum(axis=1) + (loads**4).sum(axis=1)
        if unevenness.min() >= unevenness[0] * (1 - 1e-6):
            return cuts
        cuts = options[unevenness.argmin()].tolist()


def bubble(schedule: Schedule, forward: np.ndarray, backward: np.ndarray, weights: np.ndarray, runs: int) -> float:
    """How long the busiest stage idles. Each stage's times are for a micro-batch; `backward` includes `weights`."""
    on_path = forward + backward
    if schedule.splits_backward:
        # The weights' gradients are off the path through the stages, and fill the gaps that it leaves.
        on_path = np.maximum(on_path - 2 * weights, forward)
    stages = on_path.tolist()
    idle = (sum(stages) - max(stages)) / schedule.chunks
    if schedule.name == "ZBVPP":
        # Its order is made for jobs of one length. Shorter ones wait for longer ones about half of the time.
        longest = np.maximum(np.maximum(forward, backward - weights), weights)
        idle += runs * float((3 * longest - forward - backward).mean()) / 2
    return idle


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
    awaiting_weights = {"ZBH1": stage + 1, "ZBVPP": np.ones(stages) / schedule.chunks}.get(
        schedule.name, np.zeros(stages)
    )
    return np.minimum(ahead, micro_batches), awaiting_weights


class Jobs(NamedTuple):
    """For each chunk: the seconds of F, B and W, and the bytes that it holds from F to B and from B to W."""

    forward: np.ndarray
    inputs: np.ndarray
    weights: np.ndarray
    held: np.ndarray
    held_for_weights: np.ndarray


@lru_cache(maxsize=64)
def _order(schedule: Schedule, stages: int, micro_batches: int) -> ir.Schedule | None:
    """None for a schedule of the user's own."""
    name = f"pipeline_scheduler_{schedule.name}"
    options = {"num_micro_batches": micro_batches} | ({"vpp_degree": schedule.chunks} if "VPP" in name else {})
    step = find_pass(name) and new_pass(name, options)
    return step.schedule(stages) if isinstance(step, PipelinePass) else None


def play(schedule: Schedule, layout: Layout, micro_batches: int, jobs: Jobs) -> tuple[float, np.ndarray] | None:
    """How long the busiest stage idles, and the most activations that each stage holds."""
    order = _order(schedule, layout.stages, micro_batches)
    if order is None:
        return None

    def key(kind: str, chunk: int) -> ir.Key:
        return layout.stage_of(chunk), kind, layout.round_of(chunk)

    needs: dict[ir.Key, list[ir.Key]] = {}
    seconds: dict[ir.Key, float] = {}
    growth: dict[ir.Key, float] = {}
    for chunk, (forward, inputs, weights, held, for_weights) in enumerate(np.transpose(jobs).tolist()):
        if not schedule.splits_backward:
            inputs, weights, for_weights = inputs + weights, 0, 0
        keys = [key(kind, chunk) for kind in "FBW"]
        after = key("B", chunk + 1) if chunk + 1 < layout.chunks else keys[0]
        needs.update(zip(keys, ([key("F", chunk - 1)] if chunk else [], [after], [keys[1]])))
        seconds.update(zip(keys, (forward, inputs, weights)))
        growth.update(zip(keys, (held, for_weights - held, -for_weights)))

    length = max(ends[-1][1] for ends in order.timeline(needs, seconds))
    runs = [[(stage, action.kind, action.chunk) for action in own] for stage, own in enumerate(order.stages)]
    busiest = max(sum(map(seconds.__getitem__, own)) for own in runs)
    return length - busiest, np.array([max(accumulate(map(growth.__getitem__, own))) for own in runs])
