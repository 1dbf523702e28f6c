"""Lower ops that have placements: local shapes, and collectives."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, lru_cache
from typing import Any

from xdsl.ir import Attribute, Block, Operation, Region, SSAValue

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
from ...dialects.ir.xdsl_internals import operands_of
from ...dialects.types import Meta, meta, meta_of, meta_of_type
from ..annotation.constraints import asked_by
from ..partitioners import PARTITIONERS, Piece, Split
from ..propagation.choice import moving_cost, rule_for
from ..propagation.solver import Placements, data_needs, propagate_body, whole
from ..routes import Move, route, whole_bytes
from .reasons import Reason, set_reasons

Copies = dict[Placement | None, SSAValue]
"""A global value's local forms. The first is the one that its op made."""
Needs = dict[SSAValue, Placement | None]


@dataclass(frozen=True)
class Fallback:
    """An op needed a split tensor whole along some dimension."""

    op: Operation
    operand: int
    bytes: int


@dataclass(frozen=True)
class _Recipe:
    """How to lower every op that has one signature and one placement."""

    shape_only: frozenset[int] = frozenset()
    is_split: bool = False
    needs_body: bool = False
    assumed: tuple[tuple[tuple[int, int], ...], ...] = ()
    """Groups of (operand, dimension) that are split on the assumption that none is a broadcast 1."""
    fallback: frozenset[tuple[int, int]] = frozenset()
    """The (operand, dimension) pairs that the op cannot take split."""
    types: dict[tuple[int, ...], tuple[Sequence[Attribute], Sequence[Attribute]]] = field(default_factory=dict)
    """Declared result types and their local forms, by the identity of the former, which are slow to hash."""


class Lowering:
    def __init__(self, mesh: Mesh, block: Block, explain: bool) -> None:
        self.mesh, self.builder, self.explain = mesh, Builder(block), explain
        self.op: Operation
        """The op of the program that is being lowered."""
        self.copies: dict[SSAValue, Copies] = {}
        self.added: list[tuple[Copies, Placement | None]] = []
        self.fallbacks: list[Fallback] = []
        self.returned: set[SSAValue] = set()
        self.stored: dict[str, Placement] = {}
        self.local_meta = cache(self._local_meta)
        self.recipe = cache(self._recipe)
        self.bodies: dict[tuple[object, ...], tuple[list[DefinedOp], Placements]] = {}

    def _local_meta(self, tensor: Meta, placement: Placement) -> Meta:
        placement.check(self.mesh, tensor.ndim)
        return meta(placement.local_shape(tensor.shape, self.mesh), tensor.dtype)

    def local_type(self, value: SSAValue, placement: Placement | None) -> Attribute:
        tensor = meta_of_type(value.type)
        if tensor is not None and placement is None:
            raise ShapeError("its dist_attr has no placement for a tensor")
        return self.local_meta(tensor, placement).type if tensor and placement else value.type

    def _recipe(self, call: Call | None, placement: OpPlacement) -> _Recipe:
        if call is None:
            return _Recipe()
        rule = rule_for(call)
        if rule is None:
            _expect_whole(placement)
            everything = frozenset((i, dim) for i, tensor in enumerate(call.metas) for dim in range(tensor.ndim))
            return _Recipe(fallback=everything)
        for at in filter(None, (*placement.operands, *placement.results)):
            at.check(self.mesh, len(at.dims))
        if not rule.is_sound(self.mesh, placement):
            raise ShapeError(f"its dist_attr {placement} would change its result; {_PROPAGATE_AGAIN}")
        relation, assignment = rule.relation, rule.assignment_of(placement)
        dims = [(i, dim, factor) for i, factors in enumerate(relation.operands) for dim, factor in enumerate(factors)]
        assumed = (
            tuple((i, dim) for i, dim, f in dims if f == split)
            for split in assignment
            if relation.factors[split].assumed
        )
        return _Recipe(
            relation.shape_only,
            is_split=bool(assignment),
            needs_body=any(relation.factors[f].aware for f in assignment) and call.op not in PARTITIONERS,
            assumed=tuple(assumed),
            fallback=frozenset(
                (i, dim) for i, dim, f in dims if relation.factors[f].whole or relation.factors[f].divides
            ),
        )

    def need(self, value: SSAValue, placement: Placement | None) -> SSAValue:
        """A value at a placement. It is resharded once, from its nearest copy, for all its readers."""
        copies = self.copies[value]
        if (found := copies.get(placement)) is not None:
            return found
        if placement is None:
            raise ShapeError("its dist_attr has no placement for a tensor")
        tensor = meta_of(value)
        self.local_meta(tensor, placement)
        source = min((p for p in copies if p), key=lambda p: moving_cost(self.mesh, tensor, p, placement))
        current = copies[source]
        for move in route(self.mesh, source, placement).moves:
            if move.result not in copies:
                self.keep(copies, move.result, self.emit(move, value, current, source, placement))
            current = copies[move.result]
        return current

    def keep(self, copies: Copies, placement: Placement, copy: SSAValue) -> None:
        copies[placement] = copy
        self.added.append((copies, placement))

    def emit(self, move: Move, value: SSAValue, copy: SSAValue, source: Placement, target: Placement) -> SSAValue:
        """One move of a value's route from `source` to `target`."""
        if move.op is None:
            return copy
        attributes = {"over": self.mesh.along(move.axes), **dict(move.attributes)}
        types = [self.local_meta(meta_of(value), move.result).type]
        moved = self.builder.apply(move.op, [copy], attributes, types)[0].value
        if self.explain:
            is_fallback = any(f.op.operands[f.operand] is value for f in self.fallbacks[-8:])
            set_reasons(self.builder.ops[-1], [Reason(value, source, target, self.op, is_fallback)])
        return moved

    def need_shape(self, value: SSAValue, placement: Placement | None) -> SSAValue:
        """Any tensor of the right local shape will do, so nothing is sent for it."""
        tensor = meta_of(value)
        for have, copy in self.copies[value].items():
            if have and placement and have.dims == placement.dims:
                return copy
        if placement is None or not tensor.is_static:
            return self.need(value, placement)
        call = Call.of(pd.full, [], {"shape": tensor.shape, "value": 0, "dtype": tensor.dtype})
        types = [self.local_meta(tensor, placement).type]
        return value_of(
            PARTITIONERS[pd.full](Split(call, [], [Piece(tensor, placement, self.mesh)], self.builder, types))[0]
        )

    def lower_ops(self, ops: Iterable[Operation], placements: Placements, is_body: bool = False) -> None:
        ops = list(ops)
        first_needs = self.first_needs(ops, placements)
        for op in ops:
            if is_body:
                self.lower_op(op, placements, first_needs, is_body)
                continue
            self.op = op
            self.builder.imitate(op)
            try:
                placement = placements[op]
                if len(placement.operands) != len(operands_of(op)) or len(placement.results) != len(op.results):
                    raise ShapeError("its dist_attr does not fit its operands and results")
                self.lower_op(op, placements, first_needs, is_body)
            except ShapeError as error:
                raise PirkitError(f"{describe(op)}: {error}") from None

    def first_needs(self, ops: Sequence[Operation], placements: Placements) -> Needs:
        return {value: need for op in reversed(ops) for value, need in data_needs(op, placements[op])}

    def lower_op(self, op: Operation, placements: Placements, first_needs: Needs, is_body: bool) -> None:
        placement = placements[op]
        if isinstance(op, DefinedOp):
            self.lower_defined(op, placement, is_body)
        else:
            self.lower_other(op, placement, placements)
        # A sum is finished at once, so that a gradient that is scattered is never held whole for long.
        for result, made in zip(op.results, placement.results):
            if made and made.partial and (need := first_needs.get(result)) and not need.partial:
                if set(made.settled.axes) <= set(need.axes):
                    self.need(result, need)

    def lower_defined(self, op: DefinedOp, placement: OpPlacement, is_body: bool) -> None:
        definition, call = op.DEFINITION, op.call
        if definition is dist.shard_tensor or definition is dist.reshard:
            target = placement.results[0]
            source = op.operands[0]
            if target != asked_by(op, self.mesh):
                raise ShapeError(f"it asks for {op['placement']}, but its dist_attr has {target}; {_PROPAGATE_AGAIN}")
            if definition is dist.reshard and op["fresh"]:
                self.copies[op.results[0]], source = dict([next(iter(self.copies[source].items()))]), op.results[0]
            self.copies[op.results[0]] = {target: self.need(source, target)}
            return
        if definition.name.startswith("dist."):
            raise ShapeError("a program with explicit collectives is already local")
        # Each port has a name of its own, so nothing is shared by keeping their recipes apart.
        recipe = self.recipe(None if definition in _PORTS else call, placement)
        for index, dim in recipe.fallback:
            self.note_fallback(op, index, dim, placement)
        if recipe.needs_body:
            self.lower_body(op, placement)
            return
        operands = [
            (self.need_shape if i in recipe.shape_only else self.need)(value, need)
            for i, (value, need) in enumerate(zip(operands_of(op), placement.operands))
        ]
        for group in recipe.assumed:
            dist.expect_equal_sizes([operands[i] for i, _ in group], dims=[dim for _, dim in group])
        declared = tuple([value.type for value in op.results])
        if (known := recipe.types.get(key := tuple(map(id, declared)))) is None:
            local = [self.local_type(value, at) for value, at in zip(op.results, placement.results)]
            known = recipe.types[key] = (declared, local)
        types, attributes = known[1], self.builder.attributes if is_body else op.attributes
        if recipe.is_split and definition in PARTITIONERS:
            results = self.partition(op, placement, operands, types)
        else:
            call = call.with_metas(tuple(map(meta_of, operands)))
            if definition in _PORTS:
                call, attributes = self.port(op, call, placement, attributes)
            made = op.from_call(call, operands, types, op.result_sizes, attributes, self.builder.location)
            made.attributes.pop(DIST_ATTR, None)
            self.builder.insert(made)
            results = made.results
        for old, at, new in zip(op.results, placement.results, results):
            if new is not None:
                self.copies[old] = {at: new}

    def note_fallback(self, op: Operation, index: int, dim: int, placement: OpPlacement) -> None:
        have, need = next(iter(self.copies[op.operands[index]])), placement.operands[index]
        if have and need and have.dims[dim] and not need.dims[dim] and not set(have.dims[dim]) & set(need.axes):
            found = Fallback(op, index, whole_bytes(meta_of(op.operands[index])))
            if found not in self.fallbacks[-8:] and not (isinstance(op, DefinedOp) and index in op.call.shape_only):
                self.fallbacks.append(found)

    def port(
        self, op: DefinedOp, call: Call, placement: OpPlacement, attributes: Mapping[str, Attribute]
    ) -> tuple[Call, Any]:
        """Inputs, state and fetches remember the whole tensor that they are a piece of."""
        (value,), (at,) = op.results or operands_of(op), placement.results or placement.operands
        if at is None:
            raise ShapeError("its dist_attr has no placement for a tensor")
        if at.partial and call.op is pd.fetch:
            raise ShapeError("a fetch cannot be partial")
        name, is_state = call.attributes["name"], call.op is not pd.fetch and call.attributes.get("persistable", True)
        if is_state and (stored := self.stored.setdefault(name, at)) != at:
            raise ShapeError(f"{name!r} is stored at {stored}, but its dist_attr has {at}; {_PROPAGATE_AGAIN}")
        tensor = meta_of(value)
        if op.results and (shape := self.local_meta(tensor, at).shape) != call.attributes["shape"]:
            call = call.with_attributes(shape=shape)
        return call, attributes if at.is_replicated else {**attributes, SHARDED: _sharded(tensor.shape, at)}

    def partition(
        self, op: DefinedOp, placement: OpPlacement, operands: Sequence[SSAValue], types: Sequence[Attribute]
    ) -> list[SSAValue | None]:
        call = op.call
        assert call.relation is not None
        pieces = [
            Piece(m, at, self.mesh, Symbol(v)) for m, at, v in zip(call.metas, placement.operands, operands) if at
        ]
        results = [m and at and Piece(m, at, self.mesh) for m, at in zip(call.relation.result_metas, placement.results)]
        made = PARTITIONERS[call.op](Split(call, pieces, results, self.builder, types))
        return [value and value_of(value) for value in flatten(made if isinstance(made, list | tuple) else [made])]

    def lower_body(self, op: DefinedOp, placement: OpPlacement) -> None:
        body = op.call.body
        assert body is not None
        returned = [
            (inner, outer, at) for inner, outer, at in zip(flatten(body.results), op.results, placement.results)
        ]
        returned = [
            (inner, outer, at) for inner, outer, at in returned if at and (outer.first_use or outer in self.returned)
        ]
        key = (op.call, placement, tuple(outer.index for _, outer, _ in returned))
        self.returned.update(inner for inner, _, _ in returned)
        if key not in self.bodies:
            wanted = {inner: at for inner, _, at in returned if at}
            ops = body.ops_for(list(wanted))
            self.bodies[key] = ops, propagate_body(self.mesh, body.block, ops, placement.operands, wanted)
        self.copies.update((argument, self.copies[value]) for argument, value in zip(body.block.args, op.operands))
        self.lower_ops(*self.bodies[key], is_body=True)
        for inner, outer, at in returned:
            self.copies[outer] = dict(self.copies[inner]) if at in self.copies[inner] else {at: self.need(inner, at)}

    def lower_other(self, op: Operation, placement: OpPlacement, placements: Placements) -> None:
        _expect_consistent(op, placement, placements)
        for index, value in enumerate(op.operands if not isinstance(op, IfOp | WhileOp | YieldOp) else ()):
            for dim in range(tensor.ndim if (tensor := meta_of_type(value.type)) else 0):
                self.note_fallback(op, index, dim, placement)
        operands = [self.need(value, need) for value, need in zip(op.operands, placement.operands)]
        carried = placement.results if isinstance(op, WhileOp) else None
        regions = [Region([self.lower_block(b, carried, placements) for b in region.blocks]) for region in op.regions]
        made = op.create(
            operands=operands,
            result_types=[self.local_type(value, at) for value, at in zip(op.results, placement.results)],
            properties=op.properties,
            attributes={key: value for key, value in op.attributes.items() if key != DIST_ATTR},
            regions=regions,
            location=op.location,
        )
        self.builder.insert(made)
        self.copies.update((old, {at: new}) for old, at, new in zip(op.results, placement.results, made.results))

    def lower_block(self, block: Block, arguments: Sequence[Placement | None] | None, placements: Placements) -> Block:
        arguments = list(map(whole, block.args)) if arguments is None else arguments
        local = Block(arg_types=[self.local_type(value, at) for value, at in zip(block.args, arguments)])
        self.copies.update((old, {at: new}) for old, at, new in zip(block.args, arguments, local.args))
        outer, mark, self.builder.at = self.builder.at, len(self.added), local
        self.lower_ops(ops_of_block(block), placements)
        # Copies made in a region do not exist outside it.
        while len(self.added) > mark:
            copies, placement = self.added.pop()
            del copies[placement]
        self.builder.at = outer
        return local


_PORTS = {pd.data, pd.parameter, pd.fetch, pd.write_back}
_PROPAGATE_AGAIN = "run spmd-propagate again"


@lru_cache(maxsize=1 << 12)
def _sharded(shape: tuple[int, ...], placement: Placement) -> ShardedAttr:
    return ShardedAttr(Sharded(shape, placement))


def _expect_whole(placement: OpPlacement) -> None:
    if not all(at is None or at.is_replicated for at in (*placement.operands, *placement.results)):
        raise ShapeError("it has no sharding rule, so its dist_attr must be replicated")


def _expect_consistent(op: Operation, placement: OpPlacement, placements: Placements) -> None:
    if isinstance(op, IfOp | WhileOp):
        loop = isinstance(op, WhileOp)
        ends = [placements[region.block.last_op].operands for region in op.regions if region.block.last_op]
        _expect_whole(OpPlacement((placement.operands[0], *(end[0] for end in ends if loop)), ()))
        if any(end[loop:] != placement.results for end in ends) or (
            loop and placement.operands[1:] != placement.results
        ):
            raise ShapeError(f"its regions yield other placements than its results have; {_PROPAGATE_AGAIN}")
    elif not (isinstance(op, YieldOp) and isinstance(op.parent_op(), IfOp | WhileOp)):
        _expect_whole(placement)
