"""Every value's true shape on every rank, where its type says only that a size is dynamic."""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cache, partial

import numpy as np
from xdsl.ir import Block, Operation, SSAValue

from ...dialects.define.call import Call
from ...dialects.define.definition import dist, pd
from ...dialects.dist.attributes import ShardedAttr
from ...dialects.dist.jobs import JobOp
from ...dialects.dist.placement import Mesh, Placement
from ...dialects.dist.program import SHARDED
from ...dialects.dist.submeshes import EVERY, transfer
from ...dialects.errors import PirkitError, ShapeError
from ...dialects.ir.control_flow import GroupOp, IfOp, WhileOp, yielded
from ...dialects.ir.operation import DefinedOp
from ...dialects.ir.places import describe
from ...dialects.types import Meta, meta, meta_of_type
from ...formats.paddle.rank.facts import Fact, common_shape, results_of
from .spread import Ranks, Spread

Shape = tuple[int, ...]


def _either(a: Fact, b: Fact) -> Fact:
    if a.tensor is None or b.tensor is None:
        return Fact(None)
    return Fact(meta([m if m == n else -1 for m, n in zip(a.shape, b.shape)], a.tensor.dtype))


class Shapes:
    """`given` holds the whole shapes of inputs. A size that depends on data stays dynamic."""

    def __init__(self, block: Block, mesh: Mesh, given: Mapping[str, Shape]) -> None:
        self.ranks, self._given, self._top = Ranks(mesh), given, block
        self._facts: dict[SSAValue, Spread] = {}
        self._results, self._piece = cache(self._infer), cache(self._piece_of)
        self._declare(block.args)
        self._follow(block)

    def of(self, value: SSAValue, coordinates: Mapping[str, int]) -> Fact:
        return self.ranks.at(self._facts[value], coordinates)

    def along(self, value: SSAValue, axis: str, coordinates: Mapping[str, int]) -> Counter[Meta | None]:
        """How many ranks along an axis hold each shape of a value."""
        found = Counter[Meta | None]()
        for fact, count in self.ranks.along(self._facts[value], axis, coordinates):
            found[fact.tensor] += count
        return found

    def _declare(self, values: Sequence[SSAValue]) -> None:
        self._facts.update((value, self.ranks.same(Fact(meta_of_type(value.type)))) for value in values)

    def _join(self, values: Sequence[SSAValue], ones: Sequence[SSAValue], others: Sequence[SSAValue]) -> None:
        found = [self.ranks.each(_either, self._facts[a], self._facts[b]) for a, b in zip(ones, others)]
        self._facts.update(zip(values, found))

    def _follow(self, block: Block) -> None:
        for op in block.ops:
            if not isinstance(op, DefinedOp):
                self._follow_regions(op)
            elif op.results:
                try:
                    self._facts.update(zip(op.results, self._defined(op)))
                except ShapeError as error:
                    if self._given and (block is self._top or isinstance(op.parent_op(), JobOp)):
                        raise PirkitError(f"{describe(op)}: the sizes of the inputs do not fit: {error}") from None
                    self._declare(op.results)  # a branch that these sizes may never reach

    def _follow_regions(self, op: Operation) -> None:
        if isinstance(op, WhileOp):
            carried, before = op.block.args, None
            self._join(carried, op.inputs, op.inputs)
            while before != (before := [set(self._facts[value].values) for value in carried]):
                self._follow(op.block)
                self._join(carried, carried, yielded(op.body)[1:])
            self._join(op.results, carried, carried)
            return
        for region in op.regions if isinstance(op, IfOp | JobOp | GroupOp) else ():
            self._follow(region.block)
        if isinstance(op, IfOp):
            self._join(op.results, *map(yielded, op.regions))
        elif isinstance(op, JobOp | GroupOp):
            self._facts.update(zip(op.results, [self._facts[value] for value in yielded(op.body)]))
        else:
            self._declare(op.results)

    def _defined(self, op: DefinedOp) -> Sequence[Spread]:
        declared = tuple([meta_of_type(value.type) for value in op.results])
        if op.DEFINITION is not pd.data and op.DEFINITION is not pd.parameter:
            return self._results(op.call, declared, *[self._facts[value] for value in op.operands])
        tensor, sharded = declared[0], op.attributes.get(SHARDED)
        if tensor is None or tensor.is_static:
            return [self.ranks.same(Fact(tensor))]
        shape, placement = sharded.data if isinstance(sharded, ShardedAttr) else (tensor.shape, None)
        return [self._piece(self._given.get(op["name"], shape), placement or Placement.replicated(len(shape)), tensor)]

    def _piece_of(self, whole: Shape, placement: Placement, declared: Meta) -> Spread:
        ranks = self.ranks
        sizes = (ranks.grid(ranks.same(size)) for size in whole)
        return self._tensor([ranks.cut(n, ranks.mesh.along(axes)) for n, axes in zip(sizes, placement.dims)], declared)

    def _tensor(self, sizes: Sequence[np.ndarray], declared: Meta) -> Spread:
        def fact(*shape: int) -> Fact:
            return Fact(meta(common_shape([shape, declared.shape]), declared.dtype))

        return self.ranks.each(fact, *map(self.ranks.spread, sizes))

    def _infer(self, call: Call, declared: tuple[Meta | None, ...], *operands: Spread) -> Sequence[Spread]:
        ranks = self.ranks
        if "over" not in call.attributes:
            rows = ranks.each(partial(results_of, call, declared), *operands)
            return [ranks.each(lambda row, i=i: row[i], rows) for i in range(len(declared))]
        over, tensor = call.attributes["over"], declared[-1]
        if call.op is dist.span:  # where a piece starts decides no shape
            size = ranks.spread(ranks.cut(ranks.grid(ranks.same(call.attributes["size"])), over))
            return [ranks.same(Fact(declared[0])), ranks.each(lambda n: Fact(tensor, (n,)), size)]
        if call.op is dist.all_reduce and call.attributes["kind"] == "sum" and all(map(_is_size, operands[0].values)):
            size = ranks.spread(ranks.total(ranks.grid(ranks.each(lambda x: x.numbers[0], operands[0])), over))
            return [ranks.each(lambda n: Fact(tensor, (n,)), size)]
        if tensor is None or tensor.is_static or len(declared) > 1 or not operands:
            return [ranks.same(Fact(each)) for each in declared]
        sizes = [ranks.grid(ranks.each(lambda x, d=d: x.shape[d], operands[0])) for d in range(tensor.ndim)]
        return [self._tensor(self._received(call, sizes), tensor)]

    def _received(self, call: Call, sizes: list[np.ndarray]) -> list[np.ndarray]:
        ranks, attributes, over = self.ranks, call.attributes, call.attributes["over"]
        if call.op is dist.broadcast:
            return [ranks.from_rank(size, over, attributes["root"]) for size in sizes]
        if call.op is dist.permute:
            return [ranks.renamed(size, dict(zip(attributes["to"], over.names))) for size in sizes]
        if call.op is transfer:
            source = attributes["source"]
            sizes = sizes if source == EVERY else [ranks.from_rank(size, over, source) for size in sizes]
            for dim in attributes["dim"]:
                sizes[dim] = (ranks.total if source == EVERY else ranks.cut)(sizes[dim], over)
            return sizes
        dim = attributes.get("dim")
        cut = dim if call.op is dist.slice or call.op is dist.reduce_scatter else attributes.get("split_dim")
        joined = dim if call.op is dist.all_gather else attributes.get("concat_dim")
        if cut is not None:
            sizes[cut] = ranks.cut(sizes[cut], over)
        if joined is not None:
            sizes[joined] = ranks.total(sizes[joined], over)
        return sizes


def _is_size(fact: Fact) -> bool:
    return fact.numbers is not None and len(fact.numbers) == 1 and type(fact.numbers[0]) is int and fact.numbers[0] >= 0
