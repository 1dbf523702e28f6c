"""Lower ops that have placements, one by one, into the ops of one rank.

Each operand is first resharded to where the op needs it. Most ops then run unchanged on the shards. One that must know
that it is split, such as a reshape or a softmax along a split axis, is replaced by what its partitioner builds, or else
by its body, which is propagated and lowered in turn.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache, lru_cache, partial

from xdsl.ir import Attribute, Block, Operation, Region, SSAValue

from ...analysis.dead_code import dead_ops
from ...dialects.define.call import Call
from ...dialects.define.definition import dist, pd
from ...dialects.define.dims import flatten
from ...dialects.dist.attributes import ShardedAttr
from ...dialects.dist.placement import Mesh, OpPlacement, Placement, Sharded
from ...dialects.dist.program import DIST_ATTR, SHARDED
from ...dialects.errors import PirkitError, ShapeError
from ...dialects.ir.builder import Builder, Symbol, value_of
from ...dialects.ir.control_flow import IfOp, WhileOp, YieldOp
from ...dialects.ir.operation import DefinedOp
from ...dialects.ir.places import describe
from ...dialects.ir.program import ops_of_block
from ...dialects.ir.xdsl_internals import operands_of, uses_of
from ...dialects.types import Meta, meta_of, meta_of_type, metas_of
from ..annotation.constraints import requested_placement
from ..dynamic.splits import DynamicSplits
from ..partitioners import Partitioner, Shard, Split
from ..propagation.placements import Placements, replicated
from ..propagation.rule import rule_for
from ..propagation.solver import propagate_body
from .attention_dropout import attend_with_dropout, has_whole_heads
from .checks import PROPAGATE_AGAIN, check_pinned, check_without_rule, expect_placed
from .fallbacks import FallbackLog
from .recipes import Recipe, Recipes
from .resharding import Resharder

Positions = dict[Operation, int]
"""The ops that are being lowered, of a block or of a body, with their numbers in order."""


class Lowering:
    """Builds new blocks, and leaves the program's own as they are."""

    def __init__(self, mesh: Mesh, block: Block, explain: bool, on_sub_meshes: bool = False) -> None:
        self.mesh = mesh
        self.builder = Builder(block)
        self.fallbacks = FallbackLog()
        self.dead = dead_ops(block)
        self.dynamic = DynamicSplits(block, self.dead, on_sub_meshes)
        self.resharder = Resharder(mesh, self.builder, self.dynamic, self.fallbacks, explain)
        self.copies = self.resharder.copies
        self._recipe_for = cache(Recipes(mesh).find)
        self._state_placements: dict[str, Placement] = {}
        self._placed_bodies: dict[tuple[object, ...], tuple[list[DefinedOp], Placements]] = {}
        self._body_results: set[SSAValue] = set()
        """Values that are read outside their body, though they have no uses."""

    def lower_block(
        self, block: Block, placements: Placements, arguments: Sequence[Placement | None] | None = None
    ) -> Block:
        """The block's arguments are replicated, unless `arguments` places them."""
        if arguments is None:
            arguments = [replicated(value) for value in block.args]
        local = Block(arg_types=self._local_types(block.args, arguments))
        self._define(block.args, arguments, local.args)

        ops = [op for op in ops_of_block(block) if op not in self.dead]
        order = _positions(ops)
        outer = self.builder.at
        self.builder.at = local
        with self.resharder.scope():
            for op in ops:
                self.resharder.current_op = op
                self.builder.imitate(op)
                placement = placements[op]
                try:
                    if len(placement.operands) != len(operands_of(op)) or len(placement.results) != len(op.results):
                        raise ShapeError("its dist_attr does not fit its operands and results")
                    self.lower_op(op, placements, order)
                except ShapeError as error:
                    raise PirkitError(f"{describe(op)}: {error}") from None
        self.builder.at = outer
        return local

    def first_need(self, value: SSAValue, order: Positions, placements: Placements) -> Placement | None:
        """Where the first op that reads a value's data needs it."""
        first = self._first_data_use(value, order)
        return first and placements[first[0]].operands[first[1]]

    def _first_data_use(self, value: SSAValue, order: Positions) -> tuple[Operation, int] | None:
        reads: list[tuple[int, int, Operation]] = []
        for reader, index in uses_of(value):
            if reader in order and not (isinstance(reader, DefinedOp) and index in reader.call.shape_only):
                reads.append((order[reader], -index, reader))
        if not reads:
            return None
        _, last_index, reader = min(reads)
        return reader, -last_index

    def lower_op(self, op: Operation, placements: Placements, order: Positions) -> None:
        """For an op of the program, not of a body."""
        if isinstance(op, DefinedOp):
            self._lower_defined(op, placements[op], op.attributes)
        else:
            self._lower_without_rule(op, placements)
        self._reduce_early(op, placements, order)

    def _reduce_early(self, op: Operation, placements: Placements, order: Positions) -> None:
        """Reduce a partial result at once, unless that also gathers it: a gradient is then not held whole for long."""
        made_at = placements[op].results
        for result in op.results:
            made = made_at[result.index]
            if made is None or not made.partial:
                continue
            need = self.first_need(result, order, placements)
            if need and _only_reduces(made, need):
                self.resharder.copy_at(result, need)

    def _lower_defined(self, op: DefinedOp, placement: OpPlacement, attributes: Mapping[str, Attribute]) -> None:
        """`attributes` are the marks, such as the layer path, that the local op gets."""
        definition = op.DEFINITION
        if definition.is_named:
            self._lower_interface_op(op, placement)
        elif definition is dist.shard_tensor or definition is dist.reshard:
            self._lower_constraint(op, placement.results[0])
        elif definition.name.startswith("dist."):
            raise ShapeError("a program with explicit collectives is already local")
        elif self.dynamic.holders and (size := self.resharder.sizes.read_size(op)):
            self._define(op.results, placement.results, [size])
        else:
            self._lower_by_recipe(op, placement, attributes)

    def _lower_constraint(self, op: DefinedOp, target: Placement | None) -> None:
        """A `shard_tensor` or a `reshard` leaves only the collectives that bring its operand to the placement."""
        if target != requested_placement(op, self.mesh):
            raise ShapeError(f"it asks for {op['placement']}, but its dist_attr has {target}; {PROPAGATE_AGAIN}")
        (source,), (result,) = operands_of(op), op.results
        if op.DEFINITION is dist.reshard and op["fresh"]:
            # Start again from the value as it was made, and share no copy with its other readers.
            original = self.resharder.made_at(source)
            self.copies[result] = {original: self.copies[source][original]}
            source = result
        self.copies[result] = {target: self.resharder.copy_at(source, target)}

    def _lower_interface_op(self, op: DefinedOp, placement: OpPlacement) -> None:
        """An input, a state or a result remembers the whole tensor that it is a shard of."""
        (value,) = op.results or operands_of(op)
        at = expect_placed((placement.results or placement.operands)[0])
        tensor = meta_of(value)
        call = op.call
        if op.results:
            local = self.resharder.local_meta(tensor, at)
            operands = []
            types = [local.type]
            if local.shape != call.attributes["shape"]:
                call = call.with_attributes(shape=local.shape)
        else:
            operands = [self.resharder.copy_at(value, at)]
            types = []
            call = call.with_metas(metas_of(operands))
        self._check_interface_op(call, at)
        made = self._insert_like(op, placement, call, operands, types, op.attributes)
        if sharded := _sharded_attribute(tensor, at):
            made.attributes[SHARDED] = sharded

    def _check_interface_op(self, call: Call, at: Placement) -> None:
        if call.op is pd.fetch:
            if at.partial:
                raise ShapeError("a fetch cannot be partial")
        elif call.attributes.get("persistable", True):
            name = call.attributes["name"]
            stored = self._state_placements.setdefault(name, at)
            if stored != at:
                raise ShapeError(f"{name!r} is stored at {stored}, but its dist_attr has {at}; {PROPAGATE_AGAIN}")

    def _lower_by_recipe(self, op: DefinedOp, placement: OpPlacement, attributes: Mapping[str, Attribute]) -> None:
        rule = self.dynamic.rules.get(op)
        call = op.call
        recipe = self._recipe_for(call, placement, rule)
        placement = recipe.placement or placement
        if rule is not None:
            check_pinned(rule, placement, [self.resharder.made_at(value) for value in op.operands])
        for index, dim in recipe.restricted:
            self._note_fallback(op, index, dim, placement)
        if recipe.uses_body:
            if not has_whole_heads(call, placement):
                self._lower_body(op, placement)
                return
            recipe = replace(recipe, uses_body=False, partitioner=attend_with_dropout)
        operands = self._local_operands(op, placement, recipe)
        types = self._local_result_types(op, placement, recipe)
        partitioner = recipe.partitioner
        if recipe.is_split and op in self.dynamic.shapings:
            partitioner = partial(self.resharder.sizes.partition, op)
        if partitioner is not None:
            self._define(op.results, placement.results, self._partition(partitioner, op, placement, operands, types))
        else:
            self._insert_like(op, placement, call.with_metas(metas_of(operands)), operands, types, attributes)

    def _local_operands(self, op: DefinedOp, placement: OpPlacement, recipe: Recipe) -> list[SSAValue]:
        operands: list[SSAValue] = []
        for value in operands_of(op):
            index = len(operands)
            need = placement.operands[index]
            if index in recipe.shape_only:
                operands.append(self.resharder.shape_at(value, need))
            else:
                operands.append(self.copies[value].get(need) or self.resharder.copy_at(value, need))
        for group in recipe.assumed_equal:
            dist.expect_equal_sizes([operands[index] for index, _ in group], dims=[dim for _, dim in group])
        return operands

    def _local_result_types(self, op: DefinedOp, placement: OpPlacement, recipe: Recipe) -> Sequence[Attribute]:
        key = tuple([id(result.type) for result in op.results])
        known = recipe.local_types.get(key)
        if known is None:
            # The entry holds the global types too, so that their ids stay taken.
            known = recipe.local_types[key] = (op.result_types, self._local_types(op.results, placement.results))
        return known[1]

    def _partition(
        self,
        partitioner: Partitioner,
        op: DefinedOp,
        placement: OpPlacement,
        operands: Sequence[SSAValue],
        types: Sequence[Attribute],
    ) -> list[SSAValue | None]:
        call = op.call
        rule = self.dynamic.rules.get(op) or rule_for(call)
        assert rule is not None
        operand_shards = [
            Shard(tensor, at, self.mesh, Symbol(local))
            for tensor, at, local in zip(call.metas, placement.operands, operands)
            if at is not None
        ]
        result_shards = [
            Shard(tensor, at, self.mesh) if tensor and at else None
            for tensor, at in zip(rule.relation.result_metas, placement.results)
        ]
        made = partitioner(Split(call, operand_shards, result_shards, self.builder, types))
        nested = made if isinstance(made, list | tuple) else [made]
        return [None if result is None else value_of(result) for result in flatten(nested)]

    def _lower_body(self, op: DefinedOp, placement: OpPlacement) -> None:
        """Lower in the op's place the part of its body that makes the results which are read."""
        body = op.call.body
        assert body is not None
        read = [
            (inner, outer, at)
            for inner, outer, at in zip(flatten(body.results), op.results, placement.results)
            if at is not None and (outer.first_use or outer in self._body_results)
        ]
        wanted = {inner: at for inner, _, at in read}
        self._body_results.update(wanted)

        key = (op.call, placement, tuple(outer.index for _, outer, _ in read))
        if key not in self._placed_bodies:
            ops = body.ops_for(list(wanted))
            self._placed_bodies[key] = (ops, propagate_body(self.mesh, body.block, ops, placement.operands, wanted))
        ops, placements = self._placed_bodies[key]

        for argument, operand in zip(body.block.args, op.operands):
            self.copies[argument] = self.copies[operand]
            if self.dynamic.leads:
                self.dynamic.shapes.alias(argument, operand)
        order = _positions(ops)
        for inner_op in ops:
            self._lower_defined(inner_op, placements[inner_op], self.builder.attributes)
            self._reduce_early(inner_op, placements, order)
        for inner, outer, at in read:
            if at in self.copies[inner]:
                self.copies[outer] = dict(self.copies[inner])
            else:
                self.copies[outer] = {at: self.resharder.copy_at(inner, at)}

    def _lower_without_rule(self, op: Operation, placements: Placements) -> None:
        """Control flow, terminators and unknown ops are copied, with their regions lowered."""
        placement = placements[op]
        check_without_rule(op, placements)
        if not isinstance(op, IfOp | WhileOp | YieldOp):
            for index, value in enumerate(op.operands):
                if tensor := meta_of_type(value.type):
                    for dim in range(tensor.ndim):
                        self._note_fallback(op, index, dim, placement)
        operands = [self.resharder.copy_at(value, need) for value, need in zip(op.operands, placement.operands)]
        carried = placement.results if isinstance(op, WhileOp) else None
        regions: list[Region] = []
        for region in op.regions:
            regions.append(Region([self.lower_block(block, placements, carried) for block in region.blocks]))
        made = op.create(
            operands=operands,
            result_types=self._local_types(op.results, placement.results),
            properties=op.properties,
            attributes={key: value for key, value in op.attributes.items() if key != DIST_ATTR},
            regions=regions,
            location=op.location,
        )
        self.builder.insert(made)
        self._define(op.results, placement.results, made.results)

    def _insert_like(
        self,
        op: DefinedOp,
        placement: OpPlacement,
        call: Call,
        operands: Sequence[SSAValue],
        types: Sequence[Attribute],
        attributes: Mapping[str, Attribute],
    ) -> DefinedOp:
        result_sizes = op.result_sizes if call.op.has_list_result else ()
        made = op.from_call(call, operands, types, result_sizes, attributes, self.builder.location)
        made.attributes.pop(DIST_ATTR, None)
        self.builder.insert(made)
        made_at, shards = placement.results, tuple(made.results)
        for result in op.results:
            self.copies[result] = {made_at[result.index]: shards[result.index]}
        return made

    def _define(
        self, values: Sequence[SSAValue], placements: Sequence[Placement | None], shards: Sequence[SSAValue | None]
    ) -> None:
        """Record the first local copy of each global value."""
        for value, at, shard in zip(values, placements, shards):
            if shard is not None:
                self.copies[value] = {at: shard}

    def _local_types(self, values: Sequence[SSAValue], placements: Sequence[Placement | None]) -> list[Attribute]:
        return [self.resharder.local_type(value, at) for value, at in zip(values, placements)]

    def _note_fallback(self, op: Operation, index: int, dim: int, placement: OpPlacement) -> None:
        have = self.resharder.made_at(operands_of(op)[index])
        self.fallbacks.note(op, index, dim, have, placement.operands[index])


def _positions(ops: Sequence[Operation]) -> Positions:
    return dict(zip(ops, range(len(ops))))


@lru_cache(maxsize=1 << 12)
def _only_reduces(made: Placement, need: Placement) -> bool:
    return not need.partial and set(made.settled.axes) <= set(need.axes)


@lru_cache(maxsize=1 << 12)
def _sharded_attribute(tensor: Meta, placement: Placement) -> ShardedAttr | None:
    return None if placement.is_replicated else ShardedAttr(Sharded(tensor.shape, placement))
