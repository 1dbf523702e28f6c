"""What each rank of a lowered program knows before it runs: its own shapes, and small constants such as its offsets.

All ranks are followed together, because a collective's result depends on the shapes that the others hand in.
"""

import math
import operator
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial

import numpy as np
from xdsl.ir import Block, Operation, SSAValue

from ...dialects.define.call import Call
from ...dialects.define.definition import dist
from ...dialects.dist.attributes import ShardedAttr
from ...dialects.dist.jobs import JobOp
from ...dialects.dist.placement import MICRO, Mesh, Placement
from ...dialects.dist.program import SHARDED
from ...dialects.errors import ShapeError
from ...dialects.ir.control_flow import GroupOp, IfOp, WhileOp, yielded
from ...dialects.ir.operation import DefinedOp
from ...dialects.ir.program import ops_of_block
from ...dialects.ir.xdsl_internals import operands_of
from ...dialects.types import DYNAMIC, Meta, meta, meta_of_type
from .collectives import Groups, received_shape
from .facts import Fact, either, refined, results_of
from .shards import Shape, shard_spans
from .spread import Grid, RankClasses, Spread

Declared = tuple[Meta | None, ...]
"""The types of an op's results."""


class RankShapes:
    """A `Fact` for every value on every rank. A size that depends on data stays dynamic.

    inputs        the whole shapes of inputs whose types are dynamic
    with_offsets  also know each rank's position and where its shards start, which makes every rank a class of its own
    shares        for some `nonzero` ops, the share of the elements that they are taken to find
    on_misfit     is told of an op that these shapes do not fit; unless it raises, the op's declared types stand
    """

    def __init__(
        self,
        block: Block,
        mesh: Mesh,
        inputs: Mapping[str, Shape] = {},
        *,
        with_offsets: bool = False,
        shares: Mapping[Operation, float] = {},
        on_misfit: Callable[[Operation, ShapeError], None] = lambda op, error: None,
    ) -> None:
        self.mesh = mesh
        self.classes = RankClasses(mesh)
        self._inputs = inputs
        self._with_offsets = with_offsets
        self._shares = shares
        self._on_misfit = on_misfit
        self._facts: dict[SSAValue, Spread] = {}
        # Layers repeat, so most questions do.
        self._results = cache(self._infer_results)
        self._shard = cache(self._infer_shard)
        self._as_declared = cache(self._take_as_declared)
        self._declare(block.args)
        self._follow(block)

    def of(self, value: SSAValue, coordinates: Mapping[str, int]) -> Fact:
        return self.classes.at(self._facts[value], coordinates)

    def varying_axes(self, value: SSAValue) -> list[str]:
        return self.classes.varying_axes(self._facts[value])

    def along(self, value: SSAValue, axis: str, coordinates: Mapping[str, int]) -> Counter[Meta | None]:
        """How many ranks along an axis hold each shape of a value."""
        found = Counter[Meta | None]()
        for fact, count in self.classes.along(self._facts[value], axis, coordinates):
            found[fact.tensor] += count
        return found

    def _declare(self, values: Sequence[SSAValue]) -> None:
        for value in values:
            self._facts[value] = self.classes.same(Fact(meta_of_type(value.type)))

    def _join(self, values: Sequence[SSAValue], ones: Sequence[SSAValue], others: Sequence[SSAValue]) -> None:
        joined = [self.classes.each(either, self._facts[one], self._facts[other]) for one, other in zip(ones, others)]
        self._facts.update(zip(values, joined))

    def _follow(self, block: Block) -> None:
        for op in ops_of_block(block):
            if isinstance(op, WhileOp):
                self._follow_loop(op)
            elif not isinstance(op, DefinedOp):
                self._follow_regions(op)
            elif op.results:
                try:
                    self._facts.update(zip(op.results, self._facts_of_results(op)))
                except ShapeError as error:
                    self._on_misfit(op, error)
                    self._declare(op.results)

    def _follow_loop(self, op: WhileOp) -> None:
        """A size that an iteration changes is dynamic, which may in turn change others."""
        carried = op.block.args
        self._join(carried, op.inputs, op.inputs)
        while True:
            before = [self._facts[value] for value in carried]
            self._follow(op.block)
            self._join(carried, carried, yielded(op.body)[1:])
            unchanged = (self.classes.each(operator.eq, old, self._facts[value]) for old, value in zip(before, carried))
            if all(all(on_ranks.values) for on_ranks in unchanged):
                break
        self._join(op.results, carried, carried)

    def _follow_regions(self, op: Operation) -> None:
        for region in op.regions:
            for block in region.blocks:
                self._declare(block.args)
                self._follow(block)
        if isinstance(op, IfOp):
            self._join(op.results, yielded(op.then_region), yielded(op.else_region))
        elif isinstance(op, JobOp | GroupOp):
            self._facts.update(zip(op.results, [self._facts[value] for value in yielded(op.body)]))
        else:
            self._declare(op.results)

    def _facts_of_results(self, op: DefinedOp) -> Sequence[Spread]:
        declared = tuple([meta_of_type(value.type) for value in op.results])
        if op in self._shares:
            return [self.classes.each(partial(_found, self._shares[op]), self._facts[op.operands[0]])]
        if not op.DEFINITION.is_named:
            return self._results(op.call, declared, *map(self._facts.__getitem__, operands_of(op)))
        tensor = declared[0]
        if tensor is None or tensor.is_static:
            return self._as_declared(declared)
        sharded = op.attributes.get(SHARDED)
        if isinstance(sharded, ShardedAttr):
            whole, placement = sharded.data
        else:
            whole, placement = tensor.shape, Placement.replicated(tensor.ndim)
        return [self._shard(self._inputs.get(op["name"], whole), placement, tensor)]

    def _take_as_declared(self, declared: Declared) -> list[Spread]:
        return [self.classes.same(Fact(tensor)) for tensor in declared]

    def _everywhere(self, size: int) -> Grid:
        return self.classes.grid(self.classes.same(size))

    def _tensor(self, shape: Sequence[Grid], declared: Meta) -> Spread:
        def fact(*sizes: int) -> Fact:
            return Fact(refined(declared, meta(sizes, declared.dtype)))

        return self.classes.each(fact, *map(self.classes.spread, shape))

    def _number(self, numbers: Grid, declared: Meta | None) -> Spread:
        return self.classes.each(lambda number: Fact(declared, (number,)), self.classes.spread(numbers))

    def _infer_shard(self, whole: Shape, placement: Placement, declared: Meta) -> Spread:
        shape: list[Grid] = []
        for size, axes in zip(whole, placement.dims):
            groups = Groups(self.mesh, self.mesh.along(axes))
            shape.append(groups.split(self._everywhere(size)))
        return self._tensor(shape, declared)

    def _infer_results(self, call: Call, declared: Declared, *operands: Spread) -> Sequence[Spread]:
        over: Mesh | None = call.attributes.get("over")
        if over is None:
            rows = self.classes.each(partial(results_of, call, declared), *operands)
            return [self.classes.each(operator.itemgetter(index), rows) for index in range(len(declared))]
        if over.names == (MICRO,) and MICRO not in self.mesh.names and operands:
            return [self.classes.each(partial(_across_micro_batches, call, declared[0]), operands[0])]
        if not set(over.names) <= set(self.mesh.names):
            return self._as_declared(declared)  # the program is not lowered
        groups = Groups(self.mesh, over)
        if call.op is dist.span:
            return self._span(groups, call.attributes["size"], declared)
        if call.op is dist.axis_index and self._with_offsets:
            return [self._number(groups.positions(), declared[0])]
        if not operands:
            return self._as_declared(declared)
        return [self._received(call, groups, operands[0], declared[0])]

    def _span(self, groups: Groups, size: int, declared: Declared) -> list[Spread]:
        length = self._number(groups.split(self._everywhere(size)), declared[1])
        if not self._with_offsets:
            return [self.classes.same(Fact(declared[0])), length]
        over = groups.over
        starts = np.array([start for start, _ in shard_spans(size, over)])
        return [self._number(starts[groups.positions(), ...], declared[0]), length]

    def _received(self, call: Call, groups: Groups, operand: Spread, declared: Meta | None) -> Spread:
        is_sum = call.op is dist.all_reduce and call.attributes["kind"] == "sum"
        if is_sum and all(_is_size(fact, groups.over.size) for fact in operand.values):
            sizes = self.classes.grid(self.classes.each(lambda fact: fact.numbers[0], operand))
            return self._number(groups.total(sizes), declared)
        if declared is None or declared.is_static:
            return self.classes.same(Fact(declared))
        shapes = self.classes.each(operator.attrgetter("shape"), operand)
        sizes_by_dim = (self.classes.each(operator.itemgetter(dim), shapes) for dim in range(declared.ndim))
        shape = list(map(self.classes.grid, sizes_by_dim))
        return self._tensor(received_shape(call, groups, shape), declared)


def _found(share: float, mask: Fact) -> Fact:
    count = DYNAMIC if DYNAMIC in mask.shape else round(share * math.prod(mask.shape))
    return Fact(meta([count, len(mask.shape)], "int64"))


def _across_micro_batches(call: Call, declared: Meta | None, operand: Fact) -> Fact:
    """Where micro-batches are no axis of the mesh, cutting or joining them still leaves the other sizes."""
    shape = list(operand.shape)
    if "dim" in call.attributes:
        shape[call.attributes["dim"]] = DYNAMIC
    return Fact(declared and refined(declared, meta(shape, declared.dtype)))


def _is_size(fact: Fact, terms: int) -> bool:
    """Whether it is one known natural number, of which `terms` can be added without overflow."""
    if fact.tensor is None or fact.tensor.dtype.kind != "i" or fact.numbers is None or len(fact.numbers) != 1:
        return False
    return 0 <= fact.numbers[0] * terms <= np.iinfo(fact.tensor.dtype).max
