"""What a search tells its user: the best few plans, why the others lost, and what would help."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence

from ..analysis.cost.clock import IDLE
from ..analysis.cost.cluster import Cluster
from ..dialects.types import is_half, meta_of
from .fixed import Fixed
from .ranking.candidate import Axis, Candidate, Estimate
from .structure.dimensions import Dimensions
from .structure.model import Model
from .trials import Trial

_CAUSES = {
    "work": "have more work on a device",
    "recompute": "recompute more",
    "communication": "communicate more",
    "idle": "idle more",
}


def in_seconds(seconds: float) -> str:
    scale, unit = next((pair for pair in ((1, "s"), (1e-3, "ms")) if seconds >= pair[0]), (1e-6, "us"))
    return f"{seconds / scale:.4g} {unit}"


def in_bytes(count: float) -> str:
    power = min(int(math.log(max(count, 1), 1024)), 4)
    return f"{count / 1024**power:.1f} {' KMGT'[power]}iB" if power else f"{count:.0f} bytes"


def devices_of(cluster: Cluster) -> str:
    return f"{cluster.devices:,} x {cluster.device or f'{in_bytes(cluster.memory_bytes)} device'}"


def outline(candidate: Candidate) -> str:
    split, mesh, zero, schedule, recompute, names = candidate
    parts = [" ".join(f"{names[Axis(axis)]}={size}" for axis, size in zip(*mesh) if size > 1) or "one device"]
    if split.sharding.splits_sequence:
        parts.append("sequence parallel")
    if schedule:
        parts.append(f"{schedule} with {split.micro_batches} micro-batch{'es' * (split.micro_batches > 1)}")
    if zero:
        parts.append(f"ZeRO-{zero}")
    if recompute.description:
        parts.append(f"recompute {recompute.description}")
    return ", ".join(parts)


def _why_it_lost(trial: Trial, best: Trial, cluster: Cluster) -> str:
    if not trial.fits:
        return f"does not fit, by {in_bytes(trial.bytes - cluster.memory_bytes)}"
    extra = {part: seconds - best.parts.get(part, 0) for part, seconds in trial.parts.items()}
    part = max(extra, key=extra.__getitem__)
    slower = trial.seconds / best.seconds - 1 if best.seconds else 0
    if slower < 5e-4:
        return "as fast"
    return f"{slower:.1%} slower: {in_seconds(extra[part])} more {part if part == IDLE else f'in {part}'}"


def table(trials: Sequence[Trial], cluster: Cluster) -> Iterator[str]:
    """The best is the first."""
    yield f"Predicted from each compiled program, on {devices_of(cluster)}:"
    yield f"  {'':2} {'a step':>9} {'a device':>10}"
    for place, trial in enumerate(trials, 1):
        if trial.refusal:
            yield f"  {'':2} {'-':>9} {'-':>10}  {outline(trial.candidate)}"
            yield f"{'':27}refused: {trial.refusal.splitlines()[0]}"
            continue
        yield f"  {place:2} {in_seconds(trial.seconds):>9} {in_bytes(trial.bytes):>10}  {outline(trial.candidate)}"
        if place > 1:
            yield f"{'':27}{_why_it_lost(trial, trials[0], cluster)}"


def the_rest(rest: Sequence[tuple[Estimate, bool]], best: Estimate) -> str:
    """Each comes with whether it should fit."""
    causes = Counter[str]()
    for estimate, fits in rest:
        cause = max(_CAUSES, key=lambda part: getattr(estimate, part) - getattr(best, part))
        causes[_CAUSES[cause] if fits else "do not fit"] += 1
    listed = ", ".join(f"{count:,} {cause}" for cause, count in causes.most_common())
    return f"Of {len(rest):,} others, by estimate: {listed}."


def notes(best: Trial, model: Model, dimensions: Dimensions, cluster: Cluster, fixed: Fixed) -> Iterator[str]:
    split, batch = best.candidate.split, dimensions.batch_size
    if batch % split.data:
        even = math.ceil(batch / split.data) * split.data
        yield f"{split.data} ranks do not divide the batch of {batch}, which is {even - batch} short of {even}: " + (
            "that batch would take no longer."
        )
    if split.devices < cluster.devices:
        replicas = cluster.devices // (split.devices // split.data)
        text = f"It uses {split.devices:,} of the {cluster.devices:,} devices: no plan with more was faster."
        if batch % replicas and dimensions.batch:
            even = math.ceil(batch / replicas) * replicas
            text += f" The batch of {batch} is {even - batch} short of {even}, which {replicas} replicas would divide."
        elif not dimensions.batch:
            text += " No input has a batch to split; a larger batch would help."
        yield text
    sums_halves = any(is_half(meta_of(update.raw_grad).dtype) for update in model.step.updates)
    if sums_halves and split.micro_batches > 1 and not fixed.has_pass("auto_parallel_master_grad_pass"):
        yield "Gradients are summed over the micro-batches in 16 bits. For float32, fix auto_parallel_master_grad_pass."


def shortfall(smallest: Trial, model: Model, dimensions: Dimensions, cluster: Cluster, fixed: Fixed) -> str:
    usable = cluster.memory_bytes - cluster.reserve_bytes
    working = smallest.bytes - smallest.state_bytes - cluster.reserve_bytes
    helps = [f"devices of {in_bytes(smallest.bytes / (1 - cluster.constants.reserve))}"]
    if smallest.candidate.split.devices == cluster.devices or model.state_bytes > usable * cluster.devices:
        helps.append(
            f"about {math.ceil(cluster.devices * (smallest.bytes - cluster.reserve_bytes) / usable):,} devices"
        )
    if smallest.state_bytes < usable:
        has_samples = smallest.candidate.split.sharding.samples > 1
        helps.append("a smaller batch" if has_samples else "shorter sequences or smaller samples")
        if dimensions.sequence and not fixed.has_pass("fuse"):
            helps.append("fused attention (fix the pass fuse)")
        if not any(is_half(meta_of(value).dtype) for weight in model.weights for value in weight.outputs):
            helps.append("16 bits (fix the pass auto_parallel_amp)")
    if fixed.plan.mesh.names or fixed.plan.passes:
        helps.append(f"fewer choices in {fixed.plan.file}")
    return (
        f"no plan fits {devices_of(cluster)}: memory is short by {in_bytes(smallest.bytes - cluster.memory_bytes)} "
        f"on a device.\n  The smallest plan is {outline(smallest.candidate)}.\n"
        f"  It is predicted to need {in_bytes(smallest.bytes)}: {in_bytes(smallest.state_bytes)} of state, "
        f"{in_bytes(working)} of activations and gradients, and the reserve.\n"
        f"  What would help: {'; '.join(helps)}."
    )
