"""What a block costs a device for one micro-batch. Its ops' kernels are those of `analysis/cost`, on shards."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cache
from typing import NamedTuple

from xdsl.ir import Operation, SSAValue

from ...analysis.cost.cluster import Cluster
from ...analysis.cost.kernels import accumulation_kernel, kernel_seconds
from ...analysis.training_step import Role
from ...dialects.ir.dataflow import data_read
from ...passes.training.regather import RegatherActivationsPass
from ..structure.blocks import Block
from ..structure.dimensions import DimClass, Dimensions, tensors_of
from ..structure.model import Model
from ..structure.recompute import Recompute
from .candidate import Axis, Sharding
from .shards import STATISTICS, AxisShards


class Profile(NamedTuple):
    """Seconds, and then bytes. Each adds up over the blocks of a stage, but for the last two."""

    forward: float
    backward: float
    weight_gradients: float
    """The part of `backward` that a zero-bubble schedule puts off."""
    recompute: float
    accumulation: float
    update: float
    parameters: float
    gradients: float
    expert_gradients: float
    """The part of `gradients` that is not summed over the experts' axis."""
    optimizer_state: float
    tensors: float
    """The number of parameters."""
    held: float
    """From the forward pass to the backward one."""
    held_for_weights: float
    """Until the weights' gradients are made."""
    working: float
    largest_weight: float


class Collective(NamedTuple):
    role: Role
    kind: str
    axis: Axis


Traffic = dict[Collective, tuple[int, float]]
"""How many there are of each, and the bytes that a rank hands in to one."""


_Sent = list[tuple[Axis, str, SSAValue]]
"""Collectives, each with its kind and its value."""


class _Axis(NamedTuple):
    name: Axis
    share: float
    shards: AxisShards


class Profiler:
    def __init__(self, model: Model, dimensions: Dimensions, cluster: Cluster) -> None:
        self.model = model
        self.dimensions = dimensions
        self.cluster = cluster
        self._shards = cache(lambda *tiers: AxisShards(model, dimensions, tiers))
        self.cost = cache(self._seconds_and_bytes)
        self._sizes = cache(lambda op: [model.bytes(value) for value in tensors_of(op)])
        self.kernel = cache(model.kernel)
        self.under = cache(lambda sharding: ShardedBlocks(self, self._axes(sharding)))

    def _seconds_and_bytes(self, op: Operation, *splits: tuple[float, tuple[bool, ...]]) -> tuple[float, float]:
        """For each axis that splits the op: a rank's share, and which of the op's tensors it splits."""
        kernel, sizes = self.kernel(op), self._sizes(op)
        if not kernel.launches:
            return 0, 0
        flops, local = kernel.flops, sizes
        for share, is_split in splits:
            flops *= share
            local = [size * share if split else size for size, split in zip(local, is_split)]
        moved = kernel.bytes * sum(local) / (sum(sizes) or 1)
        return kernel_seconds(kernel._replace(flops=flops, bytes=moved), self.cluster), moved

    def _axes(self, sharding: Sharding) -> list[_Axis]:
        dimensions = self.dimensions
        batch, sequence = frozenset(dimensions.batch), frozenset(filter(None, [dimensions.sequence]))
        experts = frozenset(dimensions.experts)
        tiers: dict[Axis, list[frozenset[DimClass]]] = {
            Axis.DATA: [batch],
            Axis.EXPERTS: [experts if sharding.samples % sharding.experts else experts | batch],
            Axis.CONTEXT: [sequence],
            Axis.TENSOR: [frozenset(dimensions.tensor_over(sharding.tensor))] + [sequence] * sharding.splits_sequence,
        }
        ways = (dimensions.batch_size / sharding.samples, sharding.experts, sharding.context, sharding.tensor)
        return [_Axis(axis, 1 / n, self._shards(*own)) for (axis, own), n in zip(tiers.items(), ways) if n > 1]


class ShardedBlocks:
    """The blocks under one sharding."""

    def __init__(self, profiler: Profiler, axes: Sequence[_Axis]) -> None:
        self._profiler = profiler
        self._model = profiler.model
        self._axes = axes
        self._op_cost = cache(self._seconds_and_bytes)
        self._splitting = cache(self._axes_that_split)
        self._plain = cache(self._without_recompute)

    def _axes_that_split(self, value: SSAValue) -> list[_Axis]:
        return [axis for axis in self._axes if axis.shards.dim_of(value) is not None]

    def _bytes(self, value: SSAValue, whole_along: Iterable[Axis] = ()) -> float:
        share = 1.0
        for axis in self._splitting(value):
            if axis.name not in whole_along:
                share *= axis.share
        return self._model.bytes(value) * share

    def _seconds_and_bytes(self, op: Operation) -> tuple[float, float]:
        splits: list[tuple[float, tuple[bool, ...]]] = []
        for axis in self._axes:
            is_split = axis.shards.of(op).is_split
            if any(is_split):
                splits.append((axis.share, is_split))
        return self._profiler.cost(op, *splits)

    def _seconds(self, ops: Iterable[Operation]) -> float:
        return sum(self._op_cost(op)[0] for op in ops)

    def _collectives(self, ops: Sequence[Operation]) -> _Sent:
        """A value is sent once for all its readers."""
        found = ((axis.name, *each) for axis in self._axes for op in ops for each in axis.shards.of(op).collectives)
        return list(dict.fromkeys(found))

    def _without_recompute(self, block: Block) -> tuple[Profile, _Sent, _Sent]:
        model = self._model
        forward, backward = block.ops[Role.FORWARD], block.ops[Role.BACKWARD]
        deferred, deferred_reads = 0.0, set[SSAValue]()
        for op in backward:
            made = [value in model.weight_gradients for value in op.results if value.first_use]
            if any(made) and self._profiler.kernel(op).flops:
                deferred += self._op_cost(op)[0] * sum(made) / len(made)
                deferred_reads.update(value for value in data_read(op) if value.owner in model.on_inputs)

        # A weight is not split along the sequence, whatever classes it has.
        shares = [self._bytes(w.value, self._idle_axes(w.value)) / (w.bytes or 1) for w in block.weights]
        gradients = [share * weight.gradient_bytes for share, weight in zip(shares, block.weights)]
        parameters = [share * weight.bytes for share, weight in zip(shares, block.weights)]
        sent_forward = self._collectives(forward)
        sent_backward = [each for each in self._collectives(backward) if each not in sent_forward]
        gathered = _gathered(sent_forward + sent_backward)
        profile = Profile(
            forward=self._seconds(forward),
            backward=self._seconds(backward),
            weight_gradients=deferred,
            recompute=0,
            accumulation=sum(kernel_seconds(accumulation_kernel(g), self._profiler.cluster) for g in gradients if g),
            update=self._seconds(block.ops[Role.OPTIMIZE]),
            parameters=sum(parameters),
            gradients=sum(gradients),
            expert_gradients=sum(g for g, weight in zip(gradients, block.weights) if self._is_stacked(weight.value)),
            optimizer_state=sum(share * weight.optimizer_bytes for share, weight in zip(shares, block.weights)),
            tensors=len(block.weights),
            held=0,
            held_for_weights=sum(self._bytes(value, gathered[value]) for value in deferred_reads),
            working=max((self._op_cost(op)[1] for op in forward + backward), default=0),
            largest_weight=max(parameters, default=0),
        )
        return profile, sent_forward, sent_backward

    def _is_stacked(self, weight: SSAValue) -> bool:
        dimensions = self._profiler.dimensions
        return any(found in dimensions.experts for found in dimensions.of(weight))

    def _idle_axes(self, weight: SSAValue) -> list[Axis]:
        dimensions = self._profiler.dimensions
        dims = ((axis.name, axis.shards.dim_of(weight)) for axis in self._axes)
        return [name for name, dim in dims if dim is not None and dimensions.of(weight)[dim] is dimensions.sequence]

    def profile(self, block: Block, recompute: Recompute) -> tuple[Profile, Traffic]:
        plain, sent_forward, sent_backward = self._plain(block)
        forward = block.ops[Role.FORWARD]
        cloned = [op for op in forward if op in recompute.cloned]
        again = [each for each in sent_forward if self._is_gathered_again(*each, recompute)]
        gathered = _gathered([each for each in sent_forward if each not in again])  # such a copy stays
        made = [value for op in forward for value in op.results]
        held = sum(self._bytes(value, gathered[value]) for value in made if value in recompute.held)
        dropped = sum(self._bytes(value, gathered[value]) for value in made if value in recompute.dropped)
        blocks_in_segment = max(recompute.longest / (len(forward) or 1), 1) if block.is_repeated else 1
        working = plain.working + dropped * blocks_in_segment
        traffic = self._traffic(sent_forward, sent_backward + again + self._collectives(cloned))
        return plain._replace(recompute=self._seconds(cloned), held=held, working=working), traffic

    def _is_gathered_again(self, axis: Axis, kind: str, value: SSAValue, recompute: Recompute) -> bool:
        if kind != "all_gather" or value not in recompute.held:
            return False
        is_large = self._bytes(value, [axis]) >= RegatherActivationsPass.min_bytes
        return is_large and not any(use.operation in recompute.cloned for use in value.uses)

    def _traffic(self, forward: _Sent, backward: _Sent) -> Traffic:
        sizes = defaultdict[Collective, list[float]](list)
        for role, collectives in (Role.FORWARD, forward), (Role.BACKWARD, backward):
            for axis, kind, value in collectives:
                if kind == STATISTICS:
                    sizes[Collective(role, "all_reduce", axis)].append(0)
                else:
                    sizes[Collective(role, kind, axis)].append(self._bytes(value, [axis] * ("reduce" in kind)))
        return {collective: (len(own), sum(own) / len(own)) for collective, own in sizes.items()}


def _gathered(collectives: _Sent) -> defaultdict[SSAValue, list[Axis]]:
    found = defaultdict[SSAValue, list[Axis]](list)
    for axis, kind, value in collectives:
        if kind == "all_gather":
            found[value].append(axis)
    return found
