"""Copy the ops that serve all ranks into a program for one rank, or for those that are alike."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Attribute, Block, Operation, Region, SSAValue

from ....analysis.dead_code import is_pure, remove_dead_code
from ....analysis.shapes.facts import Fact, known_attributes, specialised
from ....dialects.caching import CACHE_SIZE
from ....dialects.define.call import Call
from ....dialects.define.definition import AT_RUN_TIME, dist, pd
from ....dialects.define.dims import flatten
from ....dialects.dist.jobs import STAGES
from ....dialects.dist.ops import identity_of
from ....dialects.dist.placement import MICRO, Mesh
from ....dialects.dist.program import DIST_ATTR, SHARDED
from ....dialects.errors import ShapeError, require
from ....dialects.ir.builder import JOB, Builder, Symbol, value_of
from ....dialects.ir.control_flow import IfOp, WhileOp, YieldOp
from ....dialects.ir.operation import DefinedOp
from ....dialects.ir.program import new_program, ops_in
from ....dialects.ir.xdsl_internals import operands_of
from ....dialects.types import Meta, is_absent, meta_of
from ..legalise import declare_as_written
from . import collectives as spelled
from .devices import keep_collectives_on_device
from .positions import Size, integer, position_in, span
from .program import Exporter, nested_ops, refuse
from .random import draws, dropout_seed, fresh_entropy

FIRST_RING = 1000
"""Paddle gives 0 to the group of all ranks, and small numbers to those of `new_group`. It ignores a second use."""
POSITION = "@position/"
"""Before an axis, the name of a scalar that a shared program reads: the rank's position along it."""
SEED = "@seed"
"""The name of another: a number for this step, the same on all ranks."""


@dataclass(frozen=True)
class Ring:
    """A process group: the ranks along some axes, or a `pair` of them, by position."""

    ring_id: int
    axes: tuple[str, ...]
    pair: tuple[int, ...] = ()

    def ranks(self, mesh: Mesh, rank: int) -> tuple[int, ...]:
        """A collective's `root` and `peer`, and the order of gathered shards, follow this order."""
        members = mesh.group(rank, mesh.along(self.axes))
        return tuple(members[position] for position in self.pair) or members


@lru_cache(maxsize=CACHE_SIZE)
def _empty_factors(call: Call) -> set[int]:
    operands = zip(call.relation.operands, call.metas) if call.relation else ()
    uses = Counter(f for factors, tensor in operands for f, size in zip(factors, tensor.shape) if size == 0)
    # An empty operand that shares no dimension with the others is a placeholder, such as `reserve_space`.
    return {factor for factor, count in uses.items() if count > 1 or call.operand_count == 1}


class Emitter:
    """Makes one program after another for a rank.

    A program also serves each rank that has the same coordinates along `fixed_axes`, the axes that it depends on.
    """

    def __init__(self, exporter: Exporter, rank: int) -> None:
        self.exporter, self.mesh, self.rank = exporter, exporter.mesh, rank
        self.begin()

    @property
    def rings(self) -> list[Ring]:
        """Those of the program, in the order in which to create them."""
        return [self._rings[ring_id] for ring_id in sorted(self._rings)]

    def begin(self) -> None:
        """Start a program. Its ops are added within `with builder`."""
        self.fixed_axes = set(() if self.exporter.is_shared else self.mesh.names)
        self._rings: dict[int, Ring] = {}
        self.block = Block()
        self.builder = Builder(self.block)
        self.values: dict[SSAValue, SSAValue] = {}
        self.checks: set[Operation] = set()
        self.scalars: dict[str, Symbol] = {}
        self.entropy: Symbol | None = None
        """A fresh number for this step or iteration, the same on all ranks."""

    def finish(self) -> ModuleOp:
        program = new_program(self.block)
        program.location = self.exporter.location
        remove_dead_code(self.block, lambda op: is_pure(op) and self.checks.isdisjoint(op.walk()))
        if self.exporter.on_gpu:
            keep_collectives_on_device(self.block)
        declare_as_written(self.block)
        return program

    def whole_program(self) -> ModuleOp:
        self.begin()
        with self.builder:
            self.emit_block(self.exporter.block, self.block)
        return self.finish()

    def scalar(self, name: str) -> Symbol:
        """An integer that whoever runs the program puts into Paddle's scope."""
        if name not in self.scalars:
            with Builder(self.block.first_op or self.block):
                self.scalars[name] = pd.data(name=name, shape=(), dtype="int64", persistable=True)
        return self.scalars[name]

    def coordinates(self, over: Mesh) -> Mapping[str, int]:
        self.fixed_axes.update(axis for axis in over.names if over.ways([axis]) > 1)
        return self.exporter.coordinates_of(self.rank)

    def here(self, over: Mesh) -> dict[str, Size]:
        own, found = self.exporter.coordinates_of(self.rank), dict[str, Size]()
        for axis, ways in zip(over.names, over.sizes):
            require(axis in own or axis == MICRO, "collectives belong in a function that is marked local")
            is_known = ways == 1 or axis in self.fixed_axes
            found[axis] = own.get(axis, 0) if is_known else self.scalar(POSITION + axis)
        return found

    def fact(self, value: SSAValue, rank: int | None = None) -> Fact:
        """What a rank knows of a value; by default, this rank."""
        self.fixed_axes.update(self.exporter.shapes.varying_axes(value))
        return self.exporter.shapes.of(value, self.exporter.coordinates_of(self.rank if rank is None else rank))

    def carrier(self, over: Mesh) -> Mesh:
        return over if self.exporter.on_gpu else self.exporter.carrier

    def ring(self, over: Mesh, to: Any = None, *pair: int) -> int:
        """In a shared program, the groups along the same axes have the same id."""
        over, to = self.carrier(over), to if self.exporter.on_gpu else None
        family = self.exporter.families.setdefault((over, to), len(self.exporter.families))
        first = pair[0] if pair else 0
        if not self.exporter.is_shared:
            first = self.exporter.group_of(self.rank, over)[first]
        ring_id = FIRST_RING + (2 * family + bool(pair)) * self.mesh.size + first
        return self._rings.setdefault(ring_id, Ring(ring_id, over.names, pair)).ring_id

    def group(self, over: Mesh, value: SSAValue, to: Any = None) -> spelled.Group:
        carrier = self.carrier(over)
        if not self.exporter.shapes.varying_axes(value):
            shapes = [self.fact(value).shape] * carrier.size
        else:
            shapes = [self.fact(value, rank).shape for rank in self.exporter.group_of(self.rank, carrier)]
        ring = partial(self.ring, over, to)
        return spelled.Group(over, carrier, self.coordinates, self.here, shapes, ring, self.exporter.on_gpu)

    def types(self, values: Sequence[SSAValue]) -> list[Attribute]:
        return [tensor.type if (tensor := self.fact(v).tensor) else v.type for v in values]

    def emit_block(self, block: Block, into: Block) -> Block:
        outer, entropy, self.builder.at = self.builder.at, self.entropy, into
        self.values.update(zip(block.args, into.args))
        is_in_step = block is self.exporter.block and self.exporter.is_shared
        if not is_in_step and not isinstance(block.parent_op(), IfOp) and any(map(self.needs_entropy, ops_in(block))):
            drawn, peers = fresh_entropy(), self.exporter.stage_mesh
            self.entropy = pd.broadcast(drawn, ring_id=self.ring(peers)) if peers.size > 1 else drawn
        self.emit_ops(block.ops)
        self.builder.at, self.entropy = outer, entropy
        return into

    def emit_ops(self, ops: Iterable[Operation]) -> None:
        for op in ops:
            self.builder.imitate(op)
            self.builder.attributes.pop(JOB, None)
            try:
                if isinstance(op, DefinedOp):
                    made = self.emit_defined(op, [self.values[value] for value in operands_of(op)])
                else:
                    made = () if isinstance(op, func.ReturnOp) and not op.operands else self.emit_other(op)
            except ShapeError as error:
                refuse(op, error)
            for old, new in zip(op.results, made):
                if new is not None:
                    self.values[old] = value_of(new)

    def emit_other(self, op: Operation) -> Sequence[SSAValue]:
        operands, holder = (
            [self.values[value] for value in op.operands],
            op.parent_op() if isinstance(op, YieldOp) else op,
        )
        has_condition = isinstance(holder, WhileOp) or isinstance(op, IfOp)
        over = self.exporter.reach(nested_ops(holder)) if holder and has_condition else Mesh()
        if over.size > 1:
            operands[0] = value_of(self.common_condition(op.operands[0], over))
        regions = [
            Region([self.emit_block(block, Block(arg_types=self.types(block.args))) for block in region.blocks])
            for region in op.regions
        ]
        made = op.create(
            operands=operands,
            result_types=self.types(op.results),
            properties=op.properties,
            attributes=_kept(op),
            regions=regions,
            location=op.location,
        )
        self.builder.insert(made)
        if over.size > 1 and regions:
            # Paddle keeps a block's collectives in order, but not those within its ops. Data must order these.
            require(made.results, "it holds collectives, but has no result by which to order them")
            sizes = pd.concat([pd.shape64(made.results[0]), spelled.filled([1], "int64")])
            pd.all_reduce(sizes, ring_id=self.ring(over))
        return made.results

    def common_condition(self, condition: SSAValue, over: Mesh) -> Symbol:
        """The ranks of a ring must take one path. Where they do not, Paddle stops rather than mix up their data."""
        ranks = self.exporter.group_of(self.rank, self.carrier(over))
        known = {self.fact(condition, rank).numbers for rank in ranks} - {None}
        require(
            len(known) < 2, f"ranks {list(ranks[:8])} share a ring, but differ in this condition around collectives"
        )
        own = pd.reshape(pd.cast(self.values[condition], dtype="int64"), shape=[1])
        votes = pd.all_reduce(own, ring_id=self.ring(over))
        self.keep(spelled.expect_equal([pd.sum(votes), pd.sum(own) * len(ranks)]))
        return pd.reshape(pd.cast(votes, dtype="bool"), shape=[1] * meta_of(condition).ndim)

    def keep(self, check: Any) -> None:
        self.checks.add(check.value.owner)

    def emit_defined(self, op: DefinedOp, operands: list[SSAValue]) -> Sequence[Any]:
        if op.name.startswith("dist."):
            return self.emit_dist(op, [Symbol(value) for value in operands])
        facts, types = [self.fact(value) for value in operands_of(op)], self.types(op.results)
        call, definition = specialised(op.call, facts), op.DEFINITION
        if not definition.effect and (constants := self.without_data(op, call)):
            return constants
        named = op.call.named(operands)
        attributes = {**op.call.attributes, **op.call.fed(operands), **known_attributes(op.call, facts)}
        if definition in (pd.data, pd.parameter):
            attributes["shape"] = self.fact(op.results[0]).shape
        elif attributes.get("allow_zero"):
            attributes["allow_zero"] = False
            if call.attributes["shape"] is AT_RUN_TIME and (exact := self.reshape_exactly(op, attributes["shape"])):
                return [exact]
        elif definition is pd.dropout:
            if self.needs_seed(op):
                entropy = self.entropy or (pd.reshape(self.scalar(SEED), shape=[1]) if self.needs_entropy(op) else None)
                named["seed_tensor"] = dropout_seed(op, named["seed_tensor"], attributes["offset"], entropy)
            attributes["offset"] = ()
        self.builder.apply(definition, list(named.values()), attributes, types)
        made = self.builder.ops[-1]
        made.attributes.update(_kept(op))
        return self.agreed(op, made.results) if draws(op) and definition is not pd.dropout else made.results

    def without_data(self, op: DefinedOp, call: Call) -> list[Symbol | None] | None:
        """The results of an op on an empty shard, if they need no kernel: many of Paddle's fail on one."""
        relation, fills = call.relation, list[tuple[Meta, Any] | None]()
        empty = _empty_factors(call)
        for index, value in enumerate(op.results):
            tensor = self.fact(value).tensor
            kinds = [kind for factor, kind in relation.pending[index] if factor in empty] if relation else []
            if tensor is None or value.first_use is None:
                fills.append(None)
            elif tensor.is_static and (0 in tensor.shape or kinds):
                fills.append((tensor, identity_of(kinds[0], tensor.dtype) if kinds else 0))
            else:
                return None
        return [fill and pd.full(shape=fill[0].shape, value=fill[1], dtype=fill[0].dtype) for fill in fills]

    def reshape_exactly(self, op: DefinedOp, sizes: Sequence[SSAValue]) -> Symbol | None:
        """Paddle reads a size of 0 as "copy", so take the shape from a tensor that has it."""
        if any(-1 in (self.fact(value).numbers or ()) for value in op.operands[1:]):
            return None
        x, shape = self.values[op["x"]], self.fact(op.results[0]).shape
        fill = pd.full(shape=[1], value=0, dtype=meta_of(x).dtype)
        like = spelled.typed(pd.full_with_tensor, [fill], shape, fill.dtype, shape=sizes, dtype=fill.dtype)
        return pd.reshape_grad(like, x)

    def needs_seed(self, op: Operation) -> bool:
        if not isinstance(op, DefinedOp) or op.DEFINITION is not pd.dropout or not draws(op):
            return False
        return self.mesh.size > 1 or op["key"] in self.exporter.repeated

    def needs_entropy(self, op: Any) -> bool:
        return self.needs_seed(op) and op["seed_tensor"] is None and not op["fix_seed"]

    def agreed(self, op: DefinedOp, results: Sequence[SSAValue]) -> Sequence[Any]:
        """Any other random op is replicated, so all ranks take the first one's numbers."""
        is_fixed = op.call.attributes.get("seed", 0) != 0
        require(
            is_fixed or op["key"] not in self.exporter.repeated, "Paddle cannot draw the same numbers a second time"
        )
        if self.mesh.size == 1:
            return results
        is_split = any(self.exporter.varying.get(v) for v in op.operands) or op.call.attributes.get("offset", ()) != ()
        require(not is_split, "Paddle cannot draw one shard of this op's numbers; keep its operands replicated")
        pipeline, peers = self.exporter.pipeline, self.exporter.stage_mesh
        is_drawn_once = pipeline is None or not pipeline.unit_of(op).is_per_micro_batch
        require(is_fixed or is_drawn_once, "Paddle cannot draw the same numbers for each micro-batch")
        if peers.size == 1:
            return results
        return [
            None if is_absent(new) else spelled.broadcast(Symbol(new), self.group(peers, old), 0)
            for old, new in zip(op.results, results)
        ]

    def emit_dist(self, op: DefinedOp, operands: list[Symbol]) -> Sequence[Any]:
        definition, attributes = op.DEFINITION, dict(op.call.attributes)
        if definition in (dist.shard_tensor, dist.reshard):
            return operands
        if definition is dist.expect_equal_sizes:
            self.keep(spelled.expect_equal([spelled.sizes_of(x)[dim] for x, dim in zip(operands, op["dims"])]))
            return ()
        facts = [self.fact(value) for value in op.results]
        if facts and all(fact.numbers is not None for fact in facts):
            return [_constant(fact.tensor, fact.numbers) for fact in facts]
        if definition is dist.axis_index:
            return [integer(position_in(op["over"], self.here(op["over"])))]
        if definition is dist.span:
            return list(map(integer, span(op["size"], op["over"], self.here(op["over"]))))
        require(definition in (*spelled.SPELLINGS, dist.slice, dist.to_partial), "Paddle has no such op")
        (x,), over = operands, attributes.pop("over")
        if over.size == 1:
            return operands
        if definition is dist.slice:
            return [spelled.part(x, op["dim"], over, self.here(over))]
        if definition is dist.to_partial:
            return [_on_first(x, position_in(over, self.here(over)), identity_of(op["kind"], x.dtype))]
        require(set(over.names) <= set(self.mesh.names), "collectives belong in a function that is marked local")
        group = self.group(over, op["x"], attributes.get("to"))
        return list(flatten([spelled.SPELLINGS[definition](x, group, **attributes)]))


def _on_first(x: Symbol, position: Size, elsewhere: Any) -> Symbol:
    if not isinstance(position, Symbol):
        return pd.full_like(x, value=elsewhere) if position else x
    return pd.where(pd.equal(position, integer(0)), x, pd.full_like(x, value=elsewhere))


def _kept(op: Operation) -> dict[str, Attribute]:
    return {key: value for key, value in op.attributes.items() if key not in (DIST_ATTR, SHARDED, STAGES, JOB)}


def _constant(tensor: Any, numbers: Any) -> Symbol:
    if len(set(numbers)) == 1:
        return pd.full(shape=tensor.shape, value=numbers[0], dtype=tensor.dtype)
    return pd.assign_value(shape=tensor.shape, dtype=tensor.dtype, values=numbers)
