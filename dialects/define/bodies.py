"""Ops that are written in other ops: their traced bodies, and the relation that a body implies."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, cast

from xdsl.ir import Block, SSAValue

from ..ir.builder import Builder
from ..ir.operation import DefinedOp
from ..types import is_absent, meta_of
from .definition import map_tensors
from .dims import Dim, Dims, Shaped, flatten, shaped
from .relation import Relation, keep_inseparable_whole

if TYPE_CHECKING:
    pass


@dataclass(frozen=True, eq=False)
class Body:
    """A detached block whose arguments are the op's operands. It is shared, so nothing may edit it."""

    block: Block
    results: list[Any]
    """A value, a list of values or None for each declared result."""
    unread: frozenset[int]

    @property
    def ops(self) -> list[DefinedOp]:
        return cast(list[DefinedOp], list(self.block.ops))

    def ops_for(self, wanted: Sequence[SSAValue | None]) -> list[DefinedOp]:
        """The ops that the given values depend on, in order."""
        live, found = set(wanted), []
        for op in reversed(self.ops):
            if any(result in live for result in op.results):
                live.update(op.operands)
                found.append(op)
        return found[::-1]

    def inline(self, builder: Builder, operands: Sequence[SSAValue], used: Sequence[bool]) -> list[SSAValue | None]:
        """Copy the ops behind the used results, and give the flat results."""
        wanted = [value if is_used else None for value, is_used in zip(flatten(self.results), used)]
        copies: dict[Any, Any] = {None: None, **dict(zip(self.block.args, operands))}
        for op in self.ops_for(wanted):
            inputs = [copies[value] for value in op.operands]
            copy = op.from_call(op.call, inputs, op.result_types, op.result_sizes, builder.attributes, builder.location)
            builder.insert(copy)
            copies.update(zip(op.results, copy.results))
        return [copies[value] for value in wanted]


def data_uses(value: SSAValue, most: int = 2) -> int:
    """How many operands read the value's data, not only its shape. Counting stops at `most`."""
    count = 0
    for use in value.uses:
        call = getattr(use.operation, "call", None)
        if call is None or use.index not in call.shape_only:
            count += 1
            if count == most:
                break
    return count


def body_dims(body: Body, operands: Sequence[Shaped]) -> Dims:
    """Join the relations of a body's ops. A sum that an inner op needs finished makes its factor cooperative."""
    tensors: dict[SSAValue, Shaped] = dict(zip(body.block.args, operands))
    pending: dict[SSAValue, list[tuple[Dim, str]]] = {}
    returned = Counter(flatten(body.results))
    for op in body.ops:
        relation = op.call.relation
        for result in op.results:
            if not is_absent(result):
                tensors[result] = shaped(meta_of(result).shape, meta_of(result).dtype)
        if relation is None:
            for value in (*op.operands, *op.results):
                _mark(tensors[value].dims if value in tensors else (), "whole")
                _mark([dim for dim, _ in pending.get(value, ())], "cooperative")
            continue
        factors = _join(relation, [tensors.get(value) for value in (*op.operands, *op.results)])
        incoming = [[] if i in relation.shape_only else pending.get(v, []) for i, v in enumerate(op.operands)]
        only_here = all(data_uses(v) + returned[v] == 1 for v, sums in zip(op.operands, incoming) if sums)
        passed = _passed_on(relation, incoming, factors) if only_here else []
        kept = {dim.factor for dim, _ in passed}
        _mark([dim for sums in incoming for dim, _ in sums if dim.factor not in kept], "cooperative")
        for result, own in zip(op.results, relation.pending):
            pending[result] = passed + [(factors[index], kind) for index, kind in own]
    for tensor in tensors.values():
        keep_inseparable_whole(tensor)
    results = map_tensors(lambda value: tensors[value].like(), body.results)
    dims = Dims(*results)
    for value, result in zip(flatten(body.results), flatten(results)):
        if value is not None and not data_uses(value):
            dims.pending[result] = pending.get(value, [])
    given = {dim.factor for tensor in operands for dim in tensor.dims}
    _mark([dim for result in flatten(results) if result for dim in result.dims if dim.factor not in given], "whole")
    return dims


def _mark(dims: Sequence[Dim], mark: str) -> None:
    for dim in dims:
        dim.mark(mark)


def _join(relation: Relation, tensors: Sequence[Shaped | None]) -> dict[int, Dim]:
    factors: dict[int, Dim] = {}
    for tensor, indices in zip(tensors, (*relation.operands, *relation.results)):
        for dim, index in zip(tensor.dims if tensor else (), indices or ()):
            factor = relation.factors[index]
            factors.setdefault(index, dim).join(dim, factor.divides)
            dim.mark(*(mark for mark in ("whole", "aware", "cooperative", "assumed") if getattr(factor, mark)))
    return factors


def _passed_on(
    relation: Relation, incoming: Sequence[list[tuple[Dim, str]]], factors: dict[int, Dim]
) -> list[tuple[Dim, str]]:
    """The pending reductions of the operands that the op, being linear in them, leaves pending."""
    holders: dict[tuple[Dim, str], set[int]] = {}
    for index, sums in enumerate(incoming):
        for dim, kind in sums:
            holders.setdefault((dim.factor, kind), set()).add(index)
    own, groups = {dim.factor for dim in factors.values()}, [set(group) for group in relation.linear]
    return [
        key for key, held in holders.items() if held in groups and key[1] in relation.commutes and key[0] not in own
    ]
