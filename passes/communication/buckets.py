"""Many tensors travel in one message."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import ClassVar

from xdsl.dialects import func
from xdsl.ir import Block, Operation

from ...analysis.cost.sizes import bytes_of
from ...analysis.dataflow import enclosing_op
from ...analysis.order import Order
from ...dialects.define.definition import Op, dist, pd
from ...dialects.dist.submeshes import sub_mesh_of
from ...dialects.errors import PirkitError
from ...dialects.ir.builder import Builder, Symbol
from ...dialects.ir.operation import DefinedOp, is_op
from ...dialects.ir.places import describe
from ...spmd.lowering.reasons import reasons_of, set_reasons
from ..base import Phase, Report
from .base import CommunicationPass, Replicas, is_between_ranks
from .grouping import Bucket, Claim, bring_together, plan_buckets
from .packing import pack, packed_type, unpack

_PADDLE_BUCKET_ELEMENTS = 12 * 2048 * 2048


def _scaling(op: DefinedOp) -> DefinedOp | None:
    """The constant factor, such as the 1/n of a mean, that alone reads a collective's result."""
    reader = op.results[0].get_user_of_unique_use()
    if isinstance(reader, DefinedOp) and is_op(reader, pd.scale) and reader.parent is op.parent:
        is_plain = len(reader.operands) == 1 and reader["bias"] == 0
        return reader if is_plain and sub_mesh_of(reader) == sub_mesh_of(op) else None
    return None


@dataclass(frozen=True)
class _BucketPass(CommunicationPass):
    phase = Phase.STAGE
    overlaps: ClassVar[bool] = False
    """Whether an all-reduce runs beside the ops that come before its first reader."""

    def collectives(self) -> Sequence[Op]:
        return [dist.all_reduce]

    def most_bytes(self, itemsize: int) -> int:
        raise NotImplementedError

    def factor(self, op: DefinedOp) -> Hashable:
        """A factor on the result that is to be applied to the whole message instead, or None."""
        return None

    def run(self, function: func.FuncOp, report: Report) -> None:
        dynamic: list[DefinedOp] = []

        def claim(op: DefinedOp) -> Claim | None:
            if op.DEFINITION not in self.collectives() or not is_between_ranks(op["over"]):
                return None
            packed = packed_type(op)
            if packed is None:
                dynamic.append(op)
                return None
            dtype, size = packed.dtype, bytes_of(packed)
            key = (op.DEFINITION, op["over"], op.call.attributes.get("kind"), dtype, self.factor(op), sub_mesh_of(op))
            return (key, size, self.most_bytes(dtype.itemsize)) if size else None

        for block, divergent in Replicas(function).divergent.items():
            if buckets := plan_buckets(block, divergent, claim):
                bring_together(block, buckets)
                self._send(block, buckets, report)
        if dynamic:
            report.notes.append(
                f"{len(dynamic)} collectives travel alone, because their sizes are dynamic or differ between ranks; "
                f"the first is {describe(dynamic[0])}"
            )

    def _send(self, block: Block, buckets: Sequence[Bucket], report: Report) -> None:
        order = Order(block)
        position = order.position
        leader: dict[Operation, Operation] = {
            member: bucket.members[0] for bucket in buckets for member in bucket.members
        }
        for members in sorted((bucket.members for bucket in buckets), key=lambda members: position[members[0]]):
            first = members[0]
            scalings = [op for op in map(_scaling, members) if op] if self.factor(first) is not None else []
            ends = scalings or members
            readers = [enclosing_op(use.operation, order.block) for op in ends for use in op.results[0].uses]
            needed_at = min((leader.get(op, op) for op in readers if op), key=position.__getitem__, default=None)
            gap = position[needed_at][0] - position[members[-1]][0] - 1 - len(scalings) if needed_at else 0
            is_started = self.overlaps and first.DEFINITION is dist.all_reduce and gap > 0
            if len(members) > 1 or is_started:
                _replace(members, scalings, needed_at if is_started else None)
                report.count("overlapped all-reduces", is_started)
            if len(members) > 1:
                report.count("buckets")
                report.count(f"{first.name} in buckets", len(members))
                report.count("scales merged", len(scalings))


def _replace(members: Sequence[DefinedOp], scalings: Sequence[DefinedOp], wait_before: Operation | None) -> None:
    first, is_packed = members[0], len(members) > 1
    attributes = {**first.call.attributes, **({"dim": 0} if "dim" in first.call.attributes else {})}
    with Builder(first) as builder:
        send = dist.all_reduce_start if wait_before else first.DEFINITION
        message = send(pack(members) if is_packed else Symbol(first["x"]), **attributes)
    set_reasons(builder.ops[-1], [reason for member in members for reason in reasons_of(member)])
    with Builder(wait_before or first, like=first):
        message = dist.wait(message) if wait_before else message
        message = pd.scale(message, **scalings[0].call.attributes) if scalings else message
        results = unpack(message, members) if is_packed else [message]
    for op, result in zip(scalings or members, results):
        op.results[0].replace_all_uses_with(result.value)
    for op in (*scalings, *members):
        op.detach()
        op.erase()


@dataclass(frozen=True)
class FuseAllReducePass(_BucketPass):
    """Reduce many small tensors in one message."""

    name = "fuse-all-reduce"
    priority = 20

    max_memory_size: int = 32 << 20
    """The most bytes in one message."""

    def __post_init__(self) -> None:
        if self.max_memory_size <= 0:
            raise PirkitError(f"option max_memory_size of {self.name} must be above 0, not {self.max_memory_size}")

    def most_bytes(self, itemsize: int) -> int:
        return self.max_memory_size


@dataclass(frozen=True)
class DataParallelOptimizationPass(_BucketPass):
    """Send gradients and parameters in a few buckets, while other work goes on."""

    name = "auto-parallel-data-parallel-optimization"
    priority, overlaps = 30, True

    use_sharding: bool = False
    """Leave the reduce-scatters and all-gathers of a sharded optimizer alone, to keep all the memory that it saves."""

    def collectives(self) -> Sequence[Op]:
        return [dist.all_reduce] if self.use_sharding else [dist.all_reduce, dist.reduce_scatter, dist.all_gather]

    def most_bytes(self, itemsize: int) -> int:
        return _PADDLE_BUCKET_ELEMENTS * itemsize

    def factor(self, op: DefinedOp) -> Hashable:
        scaling = _scaling(op)
        return None if scaling is None else scaling["scale"]
