"""The local form of ops whose shapes are dynamic.

A rank reads a size off a tensor that it holds. It asks the other ranks only for a whole size that it holds nowhere.
"""

import math
from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any

from xdsl.ir import SSAValue

from ...analysis.shapes.symbolic import ONE, Size
from ...dialects.define.definition import dist, pd
from ...dialects.dist.placement import Axes, Mesh, Placement
from ...dialects.ir.builder import Builder, Symbol
from ...dialects.ir.operation import DefinedOp, is_op
from ...dialects.pd_op.common.bodies import as_dtype
from ...dialects.types import DYNAMIC, Meta, meta, meta_of
from ..dynamic.merged import RESHAPES, block_of, lead_of
from ..dynamic.shaping import Shaping
from ..dynamic.splits import DynamicSplits
from ..moves import Move
from ..partitioners import Split, size_of

Scalar = Any
"""A number, or a Symbol of an int64."""


def _times(factors: Sequence[Scalar]) -> Scalar:
    number = math.prod(factor for factor in factors if isinstance(factor, int))
    symbols = [factor for factor in factors if not isinstance(factor, int)]
    if not symbols:
        return number
    total = reduce(pd.multiply, symbols)
    return total if number == 1 else total * number


def _divided(total: Scalar, divisor: Scalar) -> Scalar:
    if isinstance(divisor, int) and (divisor == 1 or isinstance(total, int)):
        return total if divisor == 1 else total // divisor
    return pd.floor_divide(_as_symbol(total), _as_symbol(divisor))


def _as_symbol(size: Scalar) -> Symbol:
    return pd.full(shape=(), value=size, dtype="int64") if isinstance(size, int) else size


class RunTimeSizes:
    """`copies` are the local forms of the values that are lowered so far."""

    def __init__(
        self,
        mesh: Mesh,
        builder: Builder,
        dynamic: DynamicSplits,
        copies: Mapping[SSAValue, Mapping[Placement | None, SSAValue]],
    ) -> None:
        self.mesh = mesh
        self.builder = builder
        self.dynamic = dynamic
        self._copies = copies

    def _is_readable(self, size: Size) -> bool:
        holders = self.dynamic.holders
        return all(unknown in holders and holders[unknown][0][0] in self._copies for unknown in size.factors)

    def _unknown(self, unknown: Size, axes: Axes) -> Scalar:
        """This rank's share of an unknown that is split over these axes."""
        held = [
            (at.dims[dim], Symbol(copy), dim)
            for value, dim in self.dynamic.holders[unknown]
            for at, copy in self._copies.get(value, {}).items()
            if at is not None
        ]
        coarser = [entry for entry in held if entry[0] == axes[: len(entry[0])]]
        if coarser:
            own, copy, dim = max(coarser, key=lambda entry: len(entry[0]))
            size, further = size_of(copy, dim), axes[len(own) :]
        else:
            own, copy, dim = held[0]
            size, further = dist.all_reduce(size_of(copy, dim), over=self.mesh.along(own)), axes
        for axis in further:
            ways = self.mesh.ways([axis])
            position = dist.axis_index(over=self.mesh.along([axis]))
            start, stop = (_divided(size * (position + step) + (ways - 1), ways) for step in (0, 1))
            size = stop - start
        return size

    def _local(self, size: Size, axes: Axes = ()) -> Scalar:
        """Of a dimension that is split over these axes."""
        lead = lead_of(size, self.dynamic.leads)
        if axes and lead:
            return _times([self._unknown(lead, axes), self._local(block_of(size, self.dynamic.leads))])
        if size.number % self.mesh.ways(axes):  # a static size, though it is declared dynamic
            return dist.span(over=self.mesh.along(axes), size=size.number)[1]
        unknowns = [self._unknown(Size(1, (unknown,)), ()) for unknown in size.unknowns]
        return _times([size.number // self.mesh.ways(axes), *unknowns])

    def read_size(self, op: DefinedOp) -> SSAValue | None:
        """For an op that takes some sizes out of a shape: the other sizes need not be worked out."""
        if op.DEFINITION is not pd.slice or not is_op(op.operands[0].owner, pd.shape, pd.shape64):
            return None
        content = self.dynamic.shapes.content(op.results[0])
        if not content or not all(map(self._is_readable, content)):
            return None
        tensor = meta_of(op.results[0])
        sizes = [_as_symbol(self._local(size)) for size in content]
        return as_dtype(pd.stack(sizes) if tensor.ndim else sizes[0], tensor.dtype).value

    def partition(self, op: DefinedOp, split: Split) -> list[Any]:
        """The partitioner of an op that has a `Shaping`."""
        shaping = self.dynamic.shapings[op]
        x = split.operands[0].local
        definition = op.DEFINITION
        if definition in RESHAPES and definition is not pd.reshape:
            return split.same_op()
        if definition.forward is not None:
            incoming = split["out_grad"].local
            sizes = [size_of(incoming, dim) for dim in range(incoming.ndim)]
            return self.builder.apply(pd.expand_grad, [x, incoming], {"shape": sizes}, split.types)

        if definition is pd.reshape:
            made = split.same_op(**self._reshape_attributes(op, shaping, split))
        else:
            kept = {pair.new for pair in shaping.pairs if not pair.is_assumed}
            sizes = [-1 if dim in kept else self._result_size(op, split, dim) for dim in range(split.out.whole.ndim)]
            if definition is pd.full_with_tensor:
                return split.same_op(shape=sizes)
            made = self.builder.apply(pd.expand, [x], {"shape": sizes}, split.types)
        source, target = self.dynamic.shapes.of(op.operands[0]), self.dynamic.shapes.of(op.results[0])
        for old, new, _, is_assumed in shaping.pairs:
            if is_assumed and split.out.placement.dims[new] and source[old].is_unknown and target[new].is_unknown:
                dist.expect_equal_sizes([x, made[0]], dims=[old, new])
        return made

    def _result_size(self, op: DefinedOp, split: Split, dim: int) -> Scalar:
        """-1 if no tensor before the op has it."""
        size = self.dynamic.shapes.of(op.results[0])[dim]
        if split.out.whole.shape[dim] != DYNAMIC:
            return split.out.size(dim)
        return self._local(size, split.out.placement.dims[dim]) if self._is_readable(size) else -1

    def _reshape_attributes(self, op: DefinedOp, shaping: Shaping, split: Split) -> dict[str, Any]:
        """A shard may be empty, and a -1 beside a size of 0 says nothing. So it is left only where it is safe."""
        shape = split.out.shape
        if shape.count(DYNAMIC) < 2 and 0 not in shape and not any(pair.is_assumed for pair in shaping.pairs):
            return {"shape": shape}
        x = split.operands[0]
        source, target = self.dynamic.shapes.of(op.operands[0]), self.dynamic.shapes.of(op.results[0])
        proportional = {new: old for old, new, *_ in shaping.pairs if source[old].unknowns == target[new].unknowns}
        sizes: list[Scalar] = []
        for dim, size in enumerate(target):
            if size.unknowns and dim in proportional:
                old = proportional[dim]
                common = math.gcd(size.number, source[old].number)
                sizes.append(_divided(_times([x.size(old), size.number // common]), source[old].number // common))
            else:
                sizes.append(self._result_size(op, split, dim))
        missing = next((dim for dim, size in enumerate(sizes) if isinstance(size, int) and size == -1), None)
        if missing is not None and all(pair.new != missing for pair in shaping.pairs):
            # What is split cancels, so the whole tensor's sizes tell, without their leading unknowns.
            before = {pair.old: self._without_lead(source[pair.old]) for pair in shaping.pairs}
            after = {pair.new: self._without_lead(target[pair.new]) for pair in shaping.pairs}
            if all(map(self._is_readable, (*before.values(), *after.values()))):
                total = [self._local(before[dim]) if dim in before else x.size(dim) for dim in range(len(source))]
                known = [self._local(after[dim]) if dim in after else size for dim, size in enumerate(sizes)]
                del known[missing]
                sizes[missing] = _divided(_times(total), _times(known))
        return {"shape": sizes, "allow_zero": True}

    def _without_lead(self, size: Size) -> Size:
        return block_of(size, self.dynamic.leads) if lead_of(size, self.dynamic.leads) else size

    def block_cut_by(self, move: Move, value: SSAValue) -> tuple[int, Size] | None:
        """The dimension that a move cuts, with the size of its blocks, if it is a merged one."""
        if not self.dynamic.leads or move.op not in (dist.slice, dist.reduce_scatter, dist.all_to_all):
            return None
        attributes = dict(move.attributes)
        dim = attributes["split_dim" if move.op is dist.all_to_all else "dim"]
        block = block_of(self.dynamic.shapes.of(value)[dim], self.dynamic.leads)
        return None if block == ONE else (dim, block)

    def move_blocks(self, move: Move, copy: SSAValue, result: Meta, dim: int, block: Size) -> Symbol:
        """Give the elements of a block a dimension of their own, after `dim`, and make the move."""
        assert move.op is not None

        def parted(tensor: Meta) -> list[Any]:
            return [meta([*tensor.shape[:dim], DYNAMIC, block.declared, *tensor.shape[dim + 1 :]], tensor.dtype).type]

        sizes = [size_of(Symbol(copy), each) for each in range(result.ndim)]
        length = self._local(block)
        sizes[dim : dim + 1] = [_divided(sizes[dim], length), length]
        (blocks,) = self.builder.apply(pd.reshape, [copy], {"shape": sizes, "allow_zero": True}, parted(meta_of(copy)))
        attributes = {"over": self.mesh.along(move.axes), **dict(move.attributes)}
        if attributes.get("concat_dim", 0) > dim:
            attributes["concat_dim"] += 1
        return self.builder.apply(move.op, [blocks], attributes, parted(result))[0]
