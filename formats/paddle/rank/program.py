"""Specialise the one program that serves all ranks into one rank's, in ops that Paddle has."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, NoReturn

from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Attribute, Block, Operation, Region, SSAValue

from ....analysis.dead_code import is_pure, remove_dead_code
from ....analysis.replicas import varying_axes
from ....analysis.shapes.facts import Fact, known_attributes, specialised
from ....analysis.shapes.ranks import RankShapes
from ....dialects.define.call import Call
from ....dialects.define.definition import AT_RUN_TIME, dist, pd
from ....dialects.define.dims import flatten
from ....dialects.define.targets import CPU
from ....dialects.dist.jobs import is_pipelined
from ....dialects.dist.ops import identity_of
from ....dialects.dist.placement import Mesh
from ....dialects.dist.program import DIST_ATTR, SHARDED, is_local, mesh_of, on_whole_mesh
from ....dialects.errors import PirkitError, ShapeError, require
from ....dialects.ir.builder import Builder, Symbol, value_of
from ....dialects.ir.control_flow import IfOp, WhileOp, YieldOp
from ....dialects.ir.expansion import expand_all
from ....dialects.ir.operation import DefinedOp, is_op
from ....dialects.ir.places import describe
from ....dialects.ir.program import main_function, new_program, ops_in
from ....dialects.pd_op.collectives import RING_OPS
from ....dialects.types import Meta, is_absent, meta_of
from ..legalise import declare_as_written, legalise
from . import collectives as spelled
from .devices import keep_collectives_on_device
from .random import draws, dropout_seed, fresh_entropy, repeated_keys, seeding_refusal

FIRST_RING = 1000
"""Paddle gives 0 to the group of all ranks, and small numbers to those of `new_group`. It ignores a second use."""


@dataclass(frozen=True)
class Ring:
    """A process group. A collective's `root`, and the order of gathered shards, follow the order of `ranks`."""

    ring_id: int
    axes: tuple[str, ...]
    ranks: tuple[int, ...]


@dataclass(frozen=True)
class RankProgram:
    program: ModuleOp
    rings: list[Ring]
    """In the order in which to create them."""


def _nested(op: Operation) -> Iterable[Operation]:
    return (inner for region in op.regions for block in region.blocks for inner in ops_in(block))


def _refuse(op: Operation, error: ShapeError) -> NoReturn:
    raise PirkitError(f"{describe(op)}: cannot be written for Paddle: {error}") from None


def _sends(op: Operation) -> bool:
    return isinstance(op, DefinedOp) and op.DEFINITION in spelled.SPELLINGS and op["over"].size > 1


def _pairs(op: Any) -> Any:
    return op.call.attributes.get("to") if _sends(op) else None


def needs_resolving(op: Operation) -> bool:
    """Whether the op must be specialised even in a program for one rank."""
    attributes = op.call.attributes if isinstance(op, DefinedOp) else {}
    is_shard = "key" in attributes and attributes.get("offset", ()) != ()
    is_fused = isinstance(op, DefinedOp) and op.DEFINITION.is_fused
    return op.name.startswith("dist.") or is_shard or is_fused or bool(attributes.get("allow_zero"))


class Exporter:
    """Works out once what the ranks know; `for_rank` then gives any rank's program."""

    def __init__(self, program: ModuleOp | func.FuncOp, target: str | None = CPU) -> None:
        function = main_function(program) if isinstance(program, ModuleOp) else program
        if is_pipelined(function):
            raise PirkitError(
                f"{describe(function)}: a pipeline runs on the engines sim and mpi; it cannot be written for Paddle"
            )
        if function.body.block.args:
            raise PirkitError(f"{describe(function)}: Paddle's inputs are pd_op.data ops, not function arguments")
        self.mesh, self.on_gpu = mesh_of(function) if is_local(function) else Mesh(), target not in (None, CPU)
        self.location = (function.parent_op() or function).location
        self.block = on_whole_mesh(function).body.block
        self.notes = legalise(self.block, target, seeding_refusal(self.block, self.mesh))
        expand_all(self.block, self._expands)
        remove_dead_code(self.block)
        for op in ops_in(self.block) if self.mesh.size > 1 else ():
            if is_op(op, *RING_OPS) or "ring_id" in op.attributes:
                raise PirkitError(f"{describe(op)}: its ring_id belongs to another job, so it cannot be split again")
        self.shapes = RankShapes(self.block, self.mesh, with_offsets=True, on_misfit=_refuse)
        self.group_of = cache(self.mesh.group)
        self.coordinates_of = cache(self.mesh.coordinates)
        self.repeated = repeated_keys(self.block)
        self.carrier = self.reach(ops_in(self.block))
        """The group that holds all others: on CPU, each rank's only ring."""
        families = [(self.reach([op, *_nested(op)]), _pairs(op)) for op in ops_in(self.block) if self.on_gpu]
        self.families = {key: index for index, key in enumerate(dict.fromkeys([(self.carrier, None), *families]))}
        """A number for each way of grouping the ranks, which is the same on all of them."""

    def reach(self, ops: Iterable[Any]) -> Mesh:
        """The smallest group within which the ops communicate."""
        groups = {self.mesh if draws(op) else op["over"] for op in ops if draws(op) or _sends(op)}
        axes = {axis for group in groups for axis in group.names}
        return groups.pop() if len(groups) == 1 else self.mesh.along(axis for axis in self.mesh.names if axis in axes)

    def _expands(self, op: Operation) -> bool:
        is_wanted = op.name.startswith("dist.") or (self.mesh.size > 1 and draws(op))
        return is_wanted and isinstance(op, DefinedOp) and op.call.body is not None

    @cached_property
    def varying(self) -> dict[SSAValue, frozenset[str]]:
        return varying_axes(self.block)

    def for_rank(self, rank: int) -> RankProgram:
        emitter, block = _Emitter(self, rank), Block()
        with emitter.builder:
            emitter.emit_block(self.block, block)
        program = new_program(block)
        program.location = self.location
        remove_dead_code(block, lambda op: is_pure(op) and emitter.checks.isdisjoint(op.walk()))
        if self.on_gpu:
            keep_collectives_on_device(block)
        declare_as_written(block)
        return RankProgram(program, [emitter.rings[ring_id] for ring_id in sorted(emitter.rings)])


class _Emitter:
    def __init__(self, exporter: Exporter, rank: int) -> None:
        self.exporter, self.mesh, self.rank = exporter, exporter.mesh, rank
        self.builder = Builder()
        self.values: dict[SSAValue, SSAValue] = {}
        self.rings: dict[int, Ring] = {}
        self.checks: set[Operation] = set()
        self.entropy: Symbol | None = None
        """A fresh number for this step or iteration, the same on all ranks."""

    def fact(self, value: SSAValue, rank: int | None = None) -> Fact:
        """What a rank knows of a value; by default, this rank."""
        return self.exporter.shapes.of(value, self.exporter.coordinates_of(self.rank if rank is None else rank))

    def carrier(self, over: Mesh) -> Mesh:
        return over if self.exporter.on_gpu else self.exporter.carrier

    def ring(self, over: Mesh, to: Any = None, *pair: int) -> int:
        over, to = self.carrier(over), to if self.exporter.on_gpu else None
        members = self.exporter.group_of(self.rank, over)
        members = tuple(members[position] for position in pair) or members
        ring_id = FIRST_RING + (2 * self.exporter.families[over, to] + bool(pair)) * self.mesh.size + members[0]
        return self.rings.setdefault(ring_id, Ring(ring_id, over.names, members)).ring_id

    def group(self, over: Mesh, value: SSAValue, to: Any = None) -> spelled.Group:
        ranks = self.exporter.group_of(self.rank, self.carrier(over))
        index = {rank: position for position, rank in enumerate(ranks)}
        groups = {
            rank: self.exporter.group_of(rank, over) for rank in (ranks if len(ranks) > over.size else [self.rank])
        }
        return spelled.Group(
            over,
            groups[self.rank].index(self.rank),
            [tuple(index[rank] for rank in members) for members in dict.fromkeys(groups.values())],
            tuple(index[rank] for rank in groups[self.rank]),
            [self.fact(value, rank).shape for rank in ranks],
            lambda *pair: self.ring(over, to, *pair),
            self.exporter.on_gpu,
        )

    def types(self, values: Sequence[SSAValue]) -> list[Attribute]:
        return [tensor.type if (tensor := self.fact(v).tensor) else v.type for v in values]

    def emit_block(self, block: Block, into: Block) -> Block:
        outer, entropy, self.builder.at = self.builder.at, self.entropy, into
        self.values.update(zip(block.args, into.args))
        if not isinstance(block.parent_op(), IfOp) and any(map(self.needs_entropy, ops_in(block))):
            drawn = fresh_entropy()
            self.entropy = pd.broadcast(drawn, ring_id=self.ring(self.mesh)) if self.mesh.size > 1 else drawn
        for op in block.ops:
            self.builder.imitate(op)
            try:
                if isinstance(op, DefinedOp):
                    made = self.emit_defined(op, [self.values[value] for value in op.operands])
                else:
                    made = () if isinstance(op, func.ReturnOp) and not op.operands else self.emit_other(op)
            except ShapeError as error:
                _refuse(op, error)
            self.values.update((old, value_of(new)) for old, new in zip(op.results, made) if new is not None)
        self.builder.at, self.entropy = outer, entropy
        return into

    def emit_other(self, op: Operation) -> Sequence[SSAValue]:
        operands, holder = (
            [self.values[value] for value in op.operands],
            op.parent_op() if isinstance(op, YieldOp) else op,
        )
        has_condition = isinstance(holder, WhileOp) or isinstance(op, IfOp)
        over = self.exporter.reach(_nested(holder)) if holder and has_condition else Mesh()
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
        facts, types = [self.fact(value) for value in op.operands], self.types(op.results)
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
                named["seed_tensor"] = dropout_seed(op, named["seed_tensor"], attributes["offset"], self.entropy)
            attributes["offset"] = ()
        self.builder.apply(definition, list(named.values()), attributes, types)
        made = self.builder.ops[-1]
        made.attributes.update(_kept(op))
        return self.agreed(op, made.results) if draws(op) and definition is not pd.dropout else made.results

    def without_data(self, op: DefinedOp, call: Call) -> list[Symbol | None] | None:
        """The results of an op on an empty shard, if they need no kernel: many of Paddle's fail on one."""
        relation, fills = call.relation, list[tuple[Meta, Any] | None]()
        operands = zip(relation.operands, call.metas) if relation else ()
        uses = Counter(f for factors, tensor in operands for f, size in zip(factors, tensor.shape) if size == 0)
        # An empty operand that shares no dimension with the others is a placeholder, such as `reserve_space`.
        empty = {factor for factor, count in uses.items() if count > 1 or call.operand_count == 1}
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
        return [
            None if is_absent(new) else spelled.broadcast(Symbol(new), self.group(self.mesh, old), 0)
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
        require(definition in (*spelled.SPELLINGS, dist.slice, dist.to_partial), "Paddle has no such op")
        (x,), over = operands, attributes.pop("over")
        require(over.size <= self.mesh.size, "collectives belong in a function that is marked local")
        if over.size == 1:
            return operands
        group = self.group(over, op["x"], attributes.get("to"))
        if definition is dist.slice:
            return [spelled.part(x, op["dim"], over, group.position)]
        if definition is dist.to_partial:
            return [pd.full_like(x, value=identity_of(op["kind"], x.dtype)) if group.position else x]
        return list(flatten([spelled.SPELLINGS[definition](x, group, **attributes)]))


def is_collective(op: Operation) -> bool:
    return is_op(op, *RING_OPS)


def _kept(op: Operation) -> dict[str, Attribute]:
    return {key: value for key, value in op.attributes.items() if key not in (DIST_ATTR, SHARDED)}


def _constant(tensor: Any, numbers: Any) -> Symbol:
    if len(set(numbers)) == 1:
        return pd.full(shape=tensor.shape, value=numbers[0], dtype=tensor.dtype)
    return pd.assign_value(shape=tensor.shape, dtype=tensor.dtype, values=numbers)
