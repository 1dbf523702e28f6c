"""All the choices that are worth a look, within those that the user has fixed."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from functools import cache

from ...analysis.cost.cluster import Cluster
from ...analysis.cost.links import nodes_spanned
from ...dialects.dist.placement import Mesh
from ..fixed import Fixed
from ..structure.blocks import Block
from ..structure.dimensions import Dimensions
from ..structure.model import Model
from .candidate import Axis, Schedule, Sharding, Split

MOST_WAYS = 64
"""Of tensor and context parallelism together."""
MOST_MICRO_BATCHES = 2048
_CHUNKS = (2, 3, 4, 6, 12)
_SIZE_STEP = 1.6
"""Micro-batches whose sizes are closer than this behave alike."""


@cache
def divisors(number: int) -> list[int]:
    small = [factor for factor in range(1, math.isqrt(number) + 1) if number % factor == 0]
    return sorted({*small, *(number // factor for factor in small)})


class Space:
    def __init__(
        self,
        model: Model,
        dimensions: Dimensions,
        blocks: Sequence[Block],
        cluster: Cluster,
        fixed: Fixed,
        names: Mapping[Axis, str],
    ) -> None:
        self.names = names
        self._model = model
        self._dimensions = dimensions
        self._blocks = blocks
        self._cluster = cluster
        self._fixed = fixed
        mesh = fixed.plan.mesh
        axis_of = {name: axis for axis, name in names.items()}
        self._sizes = {axis_of[name]: size for name, size in zip(mesh.names, mesh.sizes) if name in axis_of}
        """In the fixed order."""
        if fixed.stages:
            self._sizes.setdefault(Axis.STAGES, fixed.stages)
        self._has_fixed_inputs = bool(fixed.placements(model.variables.inputs))
        self.meshes = cache(self._meshes)

    def _or_fixed(self, axis: Axis, sizes: Sequence[int]) -> list[int]:
        if axis in self._sizes:
            return [self._sizes[axis]]
        splits_inputs = axis in (Axis.DATA, Axis.EXPERTS, Axis.CONTEXT)
        return [1] if splits_inputs and self._has_fixed_inputs else sorted({1, *sizes})

    def splits(self) -> Iterator[Split]:
        dimensions, devices = self._dimensions, self._cluster.devices
        sequence, ways = dimensions.sequence, divisors(devices)
        repeats = sum(block.is_repeated for block in self._blocks)
        stages = [
            n for n in (*ways, *divisors(repeats or 1)) if n <= len(self._blocks) and not self._fixed.plan.submesh
        ]
        experts = [n for n in ways if dimensions.experts and all(c.divides_evenly(n) for c in dimensions.experts)]
        context = [n for n in ways if sequence and sequence.inputs and sequence.divides_evenly(n)]
        tensor = [n for n in ways if n <= MOST_WAYS and self._splits_most_weights(n)]
        axes = (Axis.STAGES, Axis.EXPERTS, Axis.CONTEXT, Axis.TENSOR)
        for sizes in itertools.product(*map(self._or_fixed, axes, (stages, experts, context, tensor))):
            is_too_fine = sizes[2] * sizes[3] > MOST_WAYS and Axis.CONTEXT not in self._sizes and sizes[2] > 1
            if math.prod(sizes) <= devices and not is_too_fine:
                yield from self._with_batch(*sizes)

    def _splits_most_weights(self, ways: int) -> bool:
        split = sum(found.weight_bytes for found in self._dimensions.tensor_over(ways))
        return 2 * split > sum(found.weight_bytes for found in self._dimensions.tensor)

    def _splits_batch(self, ways: int) -> bool:
        return ways == 1 or (bool(self._dimensions.batch) and all(c.allows(ways) for c in self._dimensions.batch))

    def _with_batch(self, stages: int, experts: int, context: int, tensor: int) -> Iterator[Split]:
        batch, sequence = self._dimensions.batch_size, self._dimensions.sequence
        others = stages * experts * context * tensor
        room = self._cluster.devices // others
        on_batch = experts if batch % experts == 0 else 1
        even = [n for n in divisors(batch // on_batch) if n <= room]
        in_node = [n for n in even if n * others <= self._cluster.devices_per_node]
        uneven = [min(room, batch)] if experts == 1 else []

        splits_sequence = [False]
        if activations := self._fixed.plan.activations:
            splits_sequence = [any(self.names[Axis.TENSOR] in each.axes for each in activations.values())]
        elif tensor > 1 and sequence and sequence.divides_evenly(tensor * context):
            splits_sequence.append(True)

        for data in self._or_fixed(Axis.DATA, [n for n in even[-3:] + in_node[-1:] + uneven if self._splits_batch(n)]):
            local = math.ceil(batch / data)
            counts = self._micro_batches(math.ceil(local / on_batch), data * on_batch)
            # The sequence is worth splitting only once the batch cannot be split further.
            if context > 1 and Axis.CONTEXT not in self._sizes:
                counts = counts[:1]
            for count, with_sequence in itertools.product(counts, splits_sequence):
                sharding = Sharding(math.ceil(local / count), experts, context, tensor, with_sequence)
                if data <= room:
                    yield Split(stages, data, count, sharding)

    def _micro_batches(self, samples: int, ranks: int) -> list[int]:
        """The most first."""
        if self._fixed.micro_batches:
            return [self._fixed.micro_batches]
        if self._fixed.plan.submesh or any(found.has_statistics for found in self._dimensions.batch):
            return [1]
        found: list[int] = []
        for count in reversed(divisors(samples)[1:]):
            is_new = not found or count * _SIZE_STEP <= found[-1]
            if is_new and count <= MOST_MICRO_BATCHES and self._splits_batch(ranks * count):
                found.append(count)
        return [*found, 1]

    def _meshes(self, *sizes: int) -> list[Mesh]:
        """For the size of each `Axis`: the orders that differ in what crosses nodes, the usual one first."""
        size_of = dict(zip(Axis, sizes))
        used = [axis for axis in Axis if size_of[axis] > 1]
        unused = [axis for axis in Axis if size_of[axis] == 1]
        fixed_order = [axis for axis in self._sizes if axis in used]
        found: dict[tuple[int, ...], Mesh] = {}
        for order in itertools.permutations(used):
            if [axis for axis in order if axis in self._sizes] == fixed_order:
                mesh = Mesh((*unused, *order), tuple(size_of[axis] for axis in (*unused, *order)))
                spans = tuple(nodes_spanned(mesh, (axis,), self._cluster.devices_per_node) for axis in used)
                found.setdefault(spans, mesh)
        return list(found.values())

    def zero_stages(self, split: Split) -> list[int]:
        if self._fixed.zero is not None:
            return [self._fixed.zero]
        if split.data == 1 or not self._model.trains:
            return [0]
        return [0, 1, 2, 3] if split.micro_batches > 1 else [0, 1, 3]  # without accumulation, 2 is 1

    def schedules(self, split: Split) -> list[Schedule | None]:
        """None is a program without jobs. The first needs the least memory."""
        stages, count, fixed = split.stages, split.micro_batches, self._fixed
        if fixed.schedule:
            fewest = {"FThenB": 1, "Eager1F1B": 2 * stages - 1}.get(fixed.schedule.name, stages)
            found = [fixed.schedule] * (count >= fewest)
        elif stages == 1 and count == 1 and not fixed.plan.pipeline:
            return [None]
        elif count < stages or not self._model.has_backward:
            found = [Schedule("FThenB")]
        elif stages == 1:
            found = [Schedule("1F1B")]
        else:
            chunks = [fixed.chunks // stages] if fixed.chunks > stages else _CHUNKS
            found = [Schedule("1F1B"), Schedule("ZBH1"), *(Schedule("VPP", n) for n in chunks)]
            found += [Schedule("ZBVPP", n) for n in chunks if n in (2, 4)]
        possible = (each for each in found if each.chunks * stages <= len(self._blocks))
        return [each for each in possible if fixed.chunks in (0, each.chunks * stages)]
