"""The local copies of each global value, and the collectives that make further ones."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from xdsl.ir import Attribute, Operation, SSAValue

from ...dialects.define.call import Call
from ...dialects.define.definition import pd
from ...dialects.dist.placement import Mesh, Placement
from ...dialects.ir.builder import Builder, Symbol, value_of
from ...dialects.types import Meta, meta, meta_of, meta_of_type
from ..dynamic.splits import DynamicSplits
from ..moves import Move
from ..partitioners import PARTITIONERS, Shard, Split
from ..routes import resharding_cost, route
from .checks import expect_placed
from .fallbacks import FallbackLog
from .reasons import Reason, set_reasons
from .run_time_sizes import RunTimeSizes

Copies = dict[Placement | None, SSAValue]
"""A global value's local forms. The first is the one that its op made."""


class Resharder:
    """Gives a global value at any placement. With `explain`, each collective that it adds gets a `Reason`."""

    def __init__(
        self, mesh: Mesh, builder: Builder, dynamic: DynamicSplits, fallbacks: FallbackLog, explain: bool
    ) -> None:
        self.mesh = mesh
        self.builder = builder
        self.copies: dict[SSAValue, Copies] = {}
        self.sizes = RunTimeSizes(mesh, builder, dynamic, self.copies)
        self.current_op: Operation
        """The op of the program that is being lowered."""
        self.local_meta = cache(self._local_meta)
        self._call_of = cache(self._collective)
        self._fallbacks = fallbacks
        self._explain = explain
        self._added: list[tuple[Copies, Placement]] = []

    def _local_meta(self, tensor: Meta, placement: Placement) -> Meta:
        placement.check(self.mesh, tensor.ndim)
        return meta(placement.local_shape(tensor.shape, self.mesh), tensor.dtype)

    def _collective(self, move: Move) -> Call:
        """Without the type of its operand."""
        assert move.op is not None
        return Call.flat(move.op, (1,), (), {"over": self.mesh.along(move.axes), **dict(move.attributes)})

    def local_type(self, value: SSAValue, placement: Placement | None) -> Attribute:
        tensor = meta_of_type(value.type)
        if tensor is None:
            return value.type
        return self.local_meta(tensor, expect_placed(placement)).type

    def made_at(self, value: SSAValue) -> Placement | None:
        return next(iter(self.copies[value]))

    def copy_at(self, value: SSAValue, placement: Placement | None) -> SSAValue:
        """A value is resharded once for all its readers, from its nearest copy."""
        copies = self.copies[value]
        found = copies.get(placement)
        if found is not None:
            return found
        target = expect_placed(placement)
        tensor = meta_of(value)
        target.check(self.mesh, tensor.ndim)
        held = [at for at in copies if at is not None]
        source = held[0] if len(held) == 1 else min(held, key=lambda at: resharding_cost(self.mesh, tensor, at, target))
        current = copies[source]
        for move in route(self.mesh, source, target).moves:
            if move.result not in copies:
                moved = self.emit(move, value, current, source, target)
                self.add_copy(copies, move.result, moved)
            current = copies[move.result]
        return current

    def shape_at(self, value: SSAValue, placement: Placement | None) -> SSAValue:
        """For a reader of the shape alone: any tensor of the right local shape will do, so nothing is sent."""
        tensor = meta_of(value)
        for have, copy in self.copies[value].items():
            if have and placement and have.dims == placement.dims:
                return copy
        if placement is None or not tensor.is_static:
            return self.copy_at(value, placement)
        zeros = Call.of(pd.full, [], {"shape": tensor.shape, "value": 0, "dtype": tensor.dtype})
        types = [self.local_meta(tensor, placement).type]
        split = Split(zeros, [], [Shard(tensor, placement, self.mesh)], self.builder, types)
        return value_of(PARTITIONERS[pd.full](split)[0])

    def emit(self, move: Move, value: SSAValue, copy: SSAValue, source: Placement, target: Placement) -> SSAValue:
        """Apply to a copy of a value one move of its route from `source` to `target`."""
        if move.op is None:
            return copy
        local = self.local_meta(meta_of(value), move.result)
        merged = self.sizes.block_cut_by(move, value)
        if merged:
            moved = self.sizes.move_blocks(move, copy, local, *merged)
        else:
            call = self._call_of(move).with_metas((meta_of(copy),))
            moved = Symbol(self.builder.add(call, [copy], local.type))
        if self._explain:
            reason = Reason(value, source, target, self.current_op, self._fallbacks.was_just_noted(value))
            set_reasons(self.builder.ops[-1], [reason])
        if merged:
            axes = {"start_axis": merged[0], "stop_axis": merged[0] + 1}
            (moved,) = self.builder.apply(pd.flatten, [moved], axes, [local.type])
        return moved.value

    def add_copy(self, copies: Copies, placement: Placement, copy: SSAValue) -> None:
        copies[placement] = copy
        self._added.append((copies, placement))

    @contextmanager
    def scope(self) -> Iterator[None]:
        """Copies that are made in a region do not exist after it."""
        start = len(self._added)
        yield
        while len(self._added) > start:
            copies, placement = self._added.pop()
            del copies[placement]
