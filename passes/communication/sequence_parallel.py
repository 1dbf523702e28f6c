"""A rank that keeps only its own part of a sum need not receive the rest."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ...dialects.define.definition import dist
from ...dialects.dist.placement import Mesh
from ...dialects.ir.builder import Symbol
from ...drr import Destination, Pattern, Source, Value, attribute, pattern, tensor
from .base import CollectiveRewrite, Replicas


def _scattered(x: Symbol, over: Mesh, cut: Mesh, dim: int, kind: str) -> Symbol:
    shard, rest = dist.reduce_scatter(x, over=cut, dim=dim, kind=kind), [a for a in over.names if a not in cut.names]
    return dist.all_reduce(shard, over=over.along(rest), kind=kind) if rest else shard


@dataclass(frozen=True)
class SequenceParallelOptimizationPass(CollectiveRewrite):
    """Turn an all-reduce of which each rank keeps one part into a reduce-scatter."""

    name = "auto-parallel-sequence-parallel-optimization"
    priority = 3

    def patterns(self, replicas: Replicas) -> Sequence[Pattern]:
        @pattern
        def reduce_then_slice(
            src: Source,
            dst: Destination,
            x: Value = tensor(),
            over: Mesh = attribute(),
            cut: Mesh = attribute(),
            dim: int = attribute(),
            kind: str = attribute(),
        ) -> dict[Value, Any]:
            total = src.op("dist.all_reduce")(x, over=over, kind=kind)
            shard = src.op("dist.slice")(total, over=cut, dim=dim)
            src.require("a group of ranks that all run it", lambda total: replicas.may_change(total.value), total)
            src.require("a cut within that group", lambda over, cut: set(cut.names) <= set(over.names), over, cut)
            return {shard: dst.compute(_scattered, x, over, cut, dim, kind), total: dst.same_shape(x)}

        return [reduce_then_slice]
