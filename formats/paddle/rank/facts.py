"""What each rank of a local program knows before it runs: its own shapes, and small constants such as its offsets.

All ranks are followed together, because a collective's result depends on the shapes that the others hand in.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from xdsl.ir import Block, Operation, SSAValue

from ....dialects.define.call import Call
from ....dialects.define.context import KernelContext, enter_context
from ....dialects.define.definition import dist
from ....dialects.define.dims import flatten
from ....dialects.define.kinds import ListKind
from ....dialects.dist.attributes import ShardedAttr
from ....dialects.dist.ops import COLLECTIVES
from ....dialects.dist.placement import Mesh
from ....dialects.dist.program import SHARDED
from ....dialects.errors import PirkitError, ShapeError, require
from ....dialects.ir.control_flow import IfOp, WhileOp, yielded
from ....dialects.ir.operation import DefinedOp
from ....dialects.ir.places import describe
from ....dialects.types import DYNAMIC, Meta, meta, meta_of_type, product, show_shape

Shape = tuple[int, ...]
_MOST_NUMBERS = 16


class Fact(NamedTuple):
    tensor: Meta | None
    numbers: tuple[Any, ...] | None = None

    @property
    def shape(self) -> Shape:
        return self.tensor.shape if self.tensor else ()


def replaced(sizes: Sequence[Any], dim: int, size: Any) -> Shape:
    return tuple(size if index == dim % len(sizes) else old for index, old in enumerate(sizes))


def part_size(size: int, over: Mesh, position: int) -> int:
    start, stop = over.span(size, over.coordinates(position))
    return DYNAMIC if size == DYNAMIC else stop - start


def permute_source(over: Mesh, to: Sequence[str], position: int) -> int:
    here = over.coordinates(position)
    return over.rank({old: here[new] for old, new in zip(over.names, to)})


def common_shape(shapes: Sequence[Shape], but: int | None = None) -> Shape:
    """The shape that a group's pieces share, as far as any of them knows it. Dimension `but` is their total."""
    found: list[int] = []
    for dim, sizes in enumerate(zip(*shapes)):
        if but is not None and dim == but % len(shapes[0]):
            found.append(DYNAMIC if DYNAMIC in sizes else sum(sizes))
        elif len(set(sizes) - {DYNAMIC}) > 1:
            raise ShapeError(f"the ranks hand in different shapes: {', '.join(map(show_shape, shapes[:8]))}")
        else:
            found.append(max(sizes))
    return tuple(found)


def _received(op: DefinedOp, shapes: Sequence[Shape], position: int) -> Shape:
    definition, over = op.DEFINITION, op["over"]

    def part(shape: Shape, dim: int) -> Shape:
        return replaced(shape, dim, part_size(shape[dim], over, position))

    if definition is dist.all_reduce:
        return common_shape(shapes)
    if definition is dist.all_gather:
        return common_shape(shapes, op["dim"])
    if definition is dist.reduce_scatter:
        return part(common_shape(shapes), op["dim"])
    if definition is dist.all_to_all:
        return common_shape([part(shape, op["split_dim"]) for shape in shapes], op["concat_dim"])
    if definition is dist.broadcast:
        return shapes[op["root"]]
    require(definition is dist.permute, "Paddle has no such op")
    return shapes[permute_source(over, op["to"], position)]


def _refined(declared: Meta | None, found: Meta | None) -> Meta | None:
    if declared is None or found is None or declared is found:
        return declared
    require(declared.admits(found.shape, found.dtype), f"its result is declared {declared}, but is {found}")
    return meta(map(max, declared.shape, found.shape), declared.dtype)


def _either(a: Fact, b: Fact) -> Fact:
    if a.tensor is None:
        return a
    return Fact(meta([m if m == n else DYNAMIC for m, n in zip(a.shape, b.shape)], a.tensor.dtype))


def known_attributes(call: Call, operands: Sequence[Fact]) -> dict[str, Any]:
    """The attributes that are computed at run time for all ranks, but are constants for this one."""
    found: dict[str, Any] = {}
    for name, facts in call.fed(operands).items():
        if all(fact.numbers is not None for fact in facts):
            numbers = [number for fact in facts for number in fact.numbers]
            found[name] = numbers if isinstance(call.op.attribute[name].kind, ListKind) else numbers[0]
    return found


def specialised(call: Call, operands: Sequence[Fact]) -> Call:
    known, metas = known_attributes(call, operands), [fact.tensor for fact in operands]
    supplied = call.fed(metas)
    fed = [() if spec.name in known else supplied.get(spec.name, ()) for spec in call.op.fed]
    return Call.of(call.op, call.nest(metas), {**call.attributes, **known}, fed)


def _folded(call: Call, operands: Sequence[Fact], results: Sequence[Meta | None]) -> list[Fact] | None:
    if call.op.effect or "key" in call.attributes or len(call.metas) != call.operand_count:
        return None
    if not all(m and 0 <= product(m.shape) <= _MOST_NUMBERS for m in results):
        return None
    arrays: list[np.ndarray] = []
    for index, (tensor, fact) in enumerate(zip(call.metas, operands)):
        if fact.numbers is not None:
            arrays.append(np.array(fact.numbers, tensor.dtype).reshape(tensor.shape))
        elif index in call.shape_only and tensor.is_static:
            arrays.append(np.broadcast_to(np.zeros((), tensor.dtype), tensor.shape))
        else:
            return None
    try:
        with np.errstate(all="ignore"):
            values = list(flatten(call.op.run(call.nest(arrays), call.attributes)))
    except (PirkitError, ValueError, IndexError, ArithmeticError):
        return None  # Paddle reports it, if the op is ever reached
    return [Fact(m, tuple(value.reshape(-1).tolist())) for m, value in zip(results, values)]


def results_of(call: Call, declared: tuple[Meta | None, ...], *operands: Fact) -> list[Fact]:
    call = specialised(call, operands)
    metas = list(map(_refined, declared, call.relation.result_metas)) if call.relation else declared
    return _folded(call, operands, metas) or [Fact(m) for m in metas]


class Facts:
    def __init__(self, block: Block, mesh: Mesh) -> None:
        self.mesh = mesh
        self._facts: dict[SSAValue, list[Fact]] = {}
        """One for each rank, or a single one that holds for all."""
        self._results = cache(results_of)
        self.group = cache(mesh.group)
        self._follow(block)

    def of(self, value: SSAValue, rank: int) -> Fact:
        facts = self._facts[value]
        return facts[rank if len(facts) > 1 else 0]

    def shapes(self, value: SSAValue, rank: int, over: Mesh) -> list[Shape]:
        """A value's shape on each rank of a group."""
        return [self.of(value, member).shape for member in self.group(rank, over)]

    def _vary(self, values: Sequence[SSAValue]) -> bool:
        return any(len(self._facts[value]) > 1 for value in values)

    def _set(self, values: Sequence[SSAValue], varies: bool, on: Callable[[int], Sequence[Fact]]) -> None:
        rows = [on(rank) for rank in range(self.mesh.size if varies else 1)]
        for value, facts in zip(values, zip(*rows)):
            self._facts[value] = list(facts[:1] if len(set(facts)) == 1 else facts)

    def _join(self, values: Sequence[SSAValue], ones: Sequence[SSAValue], others: Sequence[SSAValue]) -> None:
        def on(rank: int) -> list[Fact]:
            return [_either(self.of(a, rank), self.of(b, rank)) for a, b in zip(ones, others)]

        self._set(values, self._vary([*ones, *others]), on)

    def _declare(self, values: Sequence[SSAValue]) -> None:
        self._facts.update((value, [Fact(meta_of_type(value.type))]) for value in values)

    def _follow(self, block: Block) -> None:
        for op in block.ops:
            try:
                if isinstance(op, DefinedOp):
                    self._follow_defined(op)
                else:
                    self._follow_other(op)
            except ShapeError as error:
                raise PirkitError(f"{describe(op)}: cannot be written for Paddle: {error}") from None

    def _follow_other(self, op: Operation) -> None:
        if isinstance(op, IfOp):
            for region in op.regions:
                self._follow(region.block)
            self._join(op.results, *map(yielded, op.regions))
        elif isinstance(op, WhileOp):
            carried, before = op.block.args, None
            self._join(carried, op.inputs, op.inputs)
            while before != (before := [self._facts[value] for value in carried]):
                self._follow(op.block)
                self._join(carried, carried, yielded(op.body)[1:])
            self._join(op.results, carried, carried)
        else:
            for inner in (inner for region in op.regions for inner in region.blocks):
                self._declare(inner.args)
                self._follow(inner)
            self._declare(op.results)

    def _follow_defined(self, op: DefinedOp) -> None:
        mesh, definition, call = self.mesh, op.DEFINITION, op.call
        declared = tuple(meta_of_type(value.type) for value in op.results)
        tensor, sharded = declared[0] if declared else None, op.attributes.get(SHARDED)

        def shape_on(rank: int) -> Sequence[int]:
            if isinstance(sharded, ShardedAttr):
                groups = map(mesh.along, sharded.data.placement.dims)
                here = mesh.coordinates(rank)
                return [part_size(size, over, over.rank(here)) for size, over in zip(sharded.data.shape, groups)]
            over, own = op["over"], self.of(op["x"], rank).shape
            position = over.rank(mesh.coordinates(rank))
            if definition in COLLECTIVES:
                return _received(op, self.shapes(op["x"], rank, over), position)
            if definition is dist.slice:
                return replaced(own, op["dim"], part_size(own[op["dim"]], over, position))
            return own

        def results_on(rank: int) -> list[Fact]:
            operands = [self.of(value, rank) for value in op.operands]
            if "over" not in call.attributes:
                return self._results(call, declared, *operands)
            enter_context(KernelContext(mesh.coordinates(rank)))
            return results_of(call, declared, *operands)

        if tensor and (sharded or definition in COLLECTIVES or definition in (dist.slice, dist.to_partial)):
            if tensor.is_static:
                self._declare(op.results)
            else:
                self._set(op.results, True, lambda rank: [Fact(_refined(tensor, meta(shape_on(rank), tensor.dtype)))])
        elif op.results:
            self._set(op.results, "over" in call.attributes or self._vary(op.operands), results_on)
