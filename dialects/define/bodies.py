"""Ops that are written in other ops: a traced body, and the relation that it implies."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from xdsl.ir import Block, SSAValue

from ..types import is_absent, meta_of
from .definition import map_tensors
from .dims import Dim, Dims, Shaped, flatten, shaped
from .relation import Relation, keep_inseparable_whole

Pending = list[tuple[Dim, str]]
"""The dimensions whose split leaves a value partial, each with the kind of reduction."""


class Body:
    """A detached block whose arguments are the op's operands. It is shared, so nothing may edit it.

    results     a value, a list of values or None for each declared result
    ops         the block's ops, each of which has a `call`
    data_reads  how many operands read each value's data, and not only its shape
    unread      the operands whose data is never read
    """

    def __init__(self, block: Block, results: list[Any]) -> None:
        self.block = block
        self.results = results
        self.ops: list[Any] = list(block.ops)
        self.data_reads = Counter[SSAValue]()
        for op in self.ops:
            shape_only = op.call.shape_only
            self.data_reads.update(value for index, value in enumerate(op.operands) if index not in shape_only)
        needed = {*self.data_reads, *flatten(results)}
        self.unread = frozenset(index for index, argument in enumerate(block.args) if argument not in needed)

    def ops_for(self, wanted: Sequence[SSAValue | None]) -> list[Any]:
        """The ops that the given values depend on, in order."""
        live = set(wanted)
        found: list[Any] = []
        for op in reversed(self.ops):
            if not live.isdisjoint(op.results):
                live.update(op.operands)
                found.append(op)
        return found[::-1]


def body_dims(body: Body, operands: Sequence[Shaped]) -> Dims:
    """Join the relations of a body's ops. A sum that an inner op needs finished makes its factor cooperative."""
    walk = _Walk(body, operands)
    for op in body.ops:
        walk.visit(op)
    for tensor in walk.tensors.values():
        keep_inseparable_whole(tensor)

    results = map_tensors(lambda value: walk.tensors[value].like(), body.results)
    dims = Dims(*results)
    given = {dim.factor for tensor in operands for dim in tensor.dims}
    for value, result in zip(flatten(body.results), flatten(results)):
        if value is None:
            continue
        if not body.data_reads[value]:
            dims.pending[result] = walk.pending.get(value, [])
        _mark([dim for dim in result.dims if dim.factor not in given], "whole")
    return dims


class _Walk:
    """The dimensions and the pending reductions of each value of a body, found op by op."""

    def __init__(self, body: Body, operands: Sequence[Shaped]) -> None:
        self.tensors: dict[SSAValue, Shaped] = dict(zip(body.block.args, operands))
        self.pending: dict[SSAValue, Pending] = {}
        self.uses = body.data_reads + Counter(flatten(body.results))

    def visit(self, op: Any) -> None:
        relation = op.call.relation
        for result in op.results:
            if not is_absent(result):
                tensor = meta_of(result)
                self.tensors[result] = shaped(tensor.shape, tensor.dtype)
        values = (*op.operands, *op.results)
        if relation is None:
            self.keep_whole(values)
            return

        factors = _join(relation, [self.tensors.get(value) for value in values])
        passed = self.pass_or_finish(op.operands, relation, factors)
        for result, own in zip(op.results, relation.pending):
            self.pending[result] = passed + [(factors[index], kind) for index, kind in own]

    def keep_whole(self, values: Iterable[SSAValue]) -> None:
        for value in values:
            if value in self.tensors:
                _mark(self.tensors[value].dims, "whole")
            _mark([dim for dim, _ in self.pending.get(value, ())], "cooperative")

    def pass_or_finish(self, operands: Sequence[SSAValue], relation: Relation, factors: dict[int, Dim]) -> Pending:
        """The operands' pending reductions that pass through an op. The others must be finished before it."""
        incoming: list[Pending] = []
        for index, value in enumerate(operands):
            incoming.append([] if index in relation.shape_only else self.pending.get(value, []))
        is_only_reader = all(self.uses[value] == 1 for value, pending in zip(operands, incoming) if pending)
        passed = _linear_in(relation, incoming, factors) if is_only_reader else []
        kept = {dim.factor for dim, _ in passed}
        for pending in incoming:
            _mark([dim for dim, _ in pending if dim.factor not in kept], "cooperative")
        return passed


def _mark(dims: Sequence[Dim], mark: str) -> None:
    for dim in dims:
        dim.mark(mark)


def _join(relation: Relation, tensors: Sequence[Shaped | None]) -> dict[int, Dim]:
    """Apply an op's relation to its operands and results. Gives one dimension for each of its factors."""
    factors: dict[int, Dim] = {}
    for tensor, indices in zip(tensors, (*relation.operands, *relation.results)):
        if tensor is None or indices is None:
            continue
        for dim, index in zip(tensor.dims, indices):
            factor = relation.factors[index]
            first = factors.setdefault(index, dim)
            first.join(dim, factor.divides)
            dim.mark(*factor.marks)
    return factors


def _linear_in(relation: Relation, incoming: Sequence[Pending], factors: dict[int, Dim]) -> Pending:
    """The pending reductions of the operands that the op, being linear in them, leaves pending."""
    holders: dict[tuple[Dim, str], set[int]] = {}
    for index, pending in enumerate(incoming):
        for dim, kind in pending:
            holders.setdefault((dim.factor, kind), set()).add(index)
    own_factors = {dim.factor for dim in factors.values()}
    linear_groups = [set(group) for group in relation.linear]
    passed: Pending = []
    for (factor, kind), operands in holders.items():
        if operands in linear_groups and kind in relation.commutes and factor not in own_factors:
            passed.append((factor, kind))
    return passed
