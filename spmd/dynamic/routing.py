"""Rules for tokens that are routed with `nonzero`, as in a mixture of experts.

A rank that runs `nonzero` on its own tokens finds them in another order, and counts them from its own first. That
changes nothing if the coordinates only pick rows out of tensors that are split as the tokens are and put rows back into
such, and if all that happens in between treats each row alike. The routed rows then never leave their rank.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache

import numpy as np
from xdsl.ir import Operation, SSAValue

from ...analysis.shapes.symbolic import Size, SymbolicShapes
from ...dialects.define.definition import pd
from ...dialects.define.dims import flatten
from ...dialects.define.relation import SPLITTABLE
from ...dialects.errors import PirkitError
from ...dialects.ir.operation import DefinedOp
from ...dialects.types import meta_of, meta_of_type
from ..propagation.rule import Rule, rule_for

_REARRANGING = {
    *(pd.slice, pd.strided_slice, pd.split, pd.split_with_num, pd.unbind, pd.unstack, pd.stack, pd.concat),
    *(pd.reshape, pd.unsqueeze, pd.squeeze, pd.flatten, pd.transpose, pd.cast, pd.assign, pd.broadcast_tensors),
}
_BY_VECTOR = {pd.gather, pd.index_select, pd.scatter, pd.index_add}
_BY_COORDINATES = {pd.gather_nd, pd.scatter_nd_add, pd.index_put}
_NEEDING_NO_OFFSET = {pd.mean, pd.squeeze, pd.expand, pd.expand_as, pd.shape, pd.shape64}
"""Of the ops that must know that they are split."""

TensorDim = tuple[int, int]
"""An index among an op's operands and then results, and a dimension."""


class _Unroutable(Exception):
    """Some op would notice that each rank has routed its own tokens."""


def routing_rules(
    nonzero: DefinedOp, ops: Sequence[Operation], shapes: SymbolicShapes, rules: Mapping[Operation, Rule]
) -> dict[Operation, Rule]:
    """For `nonzero` and for `ops`, which are those with its rows; or for none. `rules` override the ops' own."""
    for token_dim in range(meta_of(nonzero.operands[0]).ndim):
        route = _Route(nonzero, token_dim, shapes)
        try:
            found = {op: route.rule_of(op, rules.get(op)) for op in ops}
        except _Unroutable:
            continue
        if route.picks_rows:
            own = rule_for(nonzero.call)
            assert own is not None
            return {nonzero: _joined(own, ((0, token_dim), (1, 0)), ()), **found}
    return {}


class _Route:
    """What becomes of the rows of one `nonzero`, if one dimension of its condition counts the tokens."""

    def __init__(self, nonzero: DefinedOp, token_dim: int, shapes: SymbolicShapes) -> None:
        self.shapes = shapes
        self.token_dim = token_dim
        self.tokens = shapes.of(nonzero.operands[0])[token_dim]
        self.rows, width = shapes.of(nonzero.results[0])
        self.columns: dict[SSAValue, np.ndarray] = {nonzero.results[0]: np.arange(width.number)[None]}
        """For each tensor of coordinates, what it would be for a single row that holds the columns' numbers."""
        self.picks_rows = False

    def rule_of(self, op: Operation, rule: Rule | None) -> Rule:
        if not isinstance(op, DefinedOp) or op.DEFINITION.effect or op.name.startswith("dist."):
            raise _Unroutable
        rule = rule or rule_for(op.call)
        row_dims = tuple(self._row_dims(op))
        if rule and op.DEFINITION is pd.depend:  # what it only waits for may be split in any way
            row_dims = tuple((index, dim) for index, dim in row_dims if index in (0, len(op.operands)))
            if not row_dims:
                return rule
        pinned = tuple((index, dim) for index, dim in row_dims if index < len(op.operands))
        if rule is None or rule.pinned or not pinned:
            raise _Unroutable

        family = op.DEFINITION.forward or op.DEFINITION
        indexed = self._indexed_by_tokens(op) if family in _BY_VECTOR | _BY_COORDINATES else None
        if indexed is not None:
            return _joined(rule, (indexed, *row_dims), pinned)

        index = rule.tensor_factors[row_dims[0][0]][row_dims[0][1]]
        factor = rule.relation.factors[index]
        members = [(i, dim) for i, own in enumerate(rule.tensor_factors) for dim, f in enumerate(own) if f == index]
        needs_offset = factor.aware and family not in _NEEDING_NO_OFFSET
        if factor.whole or factor.divides or needs_offset or self._present(op, members) != list(row_dims):
            raise _Unroutable
        self._follow_columns(op)
        return _joined(rule, (), pinned)

    def _present(self, op: Operation, dims: Sequence[TensorDim]) -> list[TensorDim]:
        values = (*op.operands, *op.results)
        return [(index, dim) for index, dim in dims if meta_of_type(values[index].type)]

    def _row_dims(self, op: Operation) -> Iterator[TensorDim]:
        for index, value in enumerate((*op.operands, *op.results)):
            for dim, size in enumerate(self.shapes.of(value) if meta_of_type(value.type) else ()):
                if size == self.rows:
                    yield index, dim
                elif mentions(size, self.rows):
                    raise _Unroutable

    def _holds_tokens(self, value: SSAValue) -> bool:
        return value in self.columns and self.token_dim in self.columns[value]

    def _follow_columns(self, op: DefinedOp) -> None:
        """Coordinates may be rearranged, which the op's own kernel then does to the columns' numbers."""
        is_plain = op.DEFINITION in _REARRANGING and op.call.operand_count == len(op.operands)
        stays_integer = all(meta_of(result).dtype in ("int32", "int64") for result in op.results) if is_plain else False
        if stays_integer and all(value in self.columns for value in op.operands):
            operands = op.call.nest([self.columns[value] for value in op.operands])
            try:
                self.columns.update(zip(op.results, flatten(op.DEFINITION.run(operands, op.call.attributes))))
            except (PirkitError, ValueError):
                raise _Unroutable from None
        elif any(self._holds_tokens(value) for i, value in enumerate(op.operands) if i not in op.call.shape_only):
            raise _Unroutable

    def _indexed_by_tokens(self, op: DefinedOp) -> TensorDim | None:
        """The dimension in which an op looks up the tokens' coordinates, if it reads them."""
        named = op.call.named(op.operands)
        indices = named.get("indices") or [named["index"]]
        if not any(map(self._holds_tokens, indices)):
            return None
        indexed = named["x"] if "x" in named else named["out_grad"]
        others = [value for value in op.operands if value not in indices]
        if any(value not in self.columns for value in indices) or any(map(self._holds_tokens, others)):
            raise _Unroutable
        columns = [column for value in indices for column in self.columns[value].flat]
        family = op.DEFINITION.forward or op.DEFINITION
        is_one_row = family is not pd.index_put and family in _BY_COORDINATES
        width = meta_of(indices[0]).shape[-1] if is_one_row else len(indices)
        if len(columns) != width or columns.count(self.token_dim) != 1:
            raise _Unroutable
        sizes = self.shapes.of(indexed)
        dim = (op.call.attributes.get("axis", 0) + columns.index(self.token_dim)) % len(sizes)
        if sizes[dim] != self.tokens:
            raise _Unroutable
        self.picks_rows |= dim == 0
        return list(op.operands).index(indexed), dim


def mentions(size: Size, unknown: Size) -> bool:
    (member,) = unknown.unknowns[0]
    return any(member in own for own in size.unknowns)


@lru_cache(maxsize=1 << 10)
def _joined(rule: Rule, dims: tuple[TensorDim, ...], pinned: tuple[TensorDim, ...]) -> Rule:
    """The rule in which the factors of these dimensions are one, which can be split."""
    relation = rule.relation
    old = {rule.tensor_factors[index][dim] for index, dim in dims}
    new = len(relation.factors)

    def renamed(factors: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(new if factor in old else factor for factor in factors)

    joined = replace(
        relation,
        factors=(*relation.factors, SPLITTABLE),
        operands=tuple(map(renamed, relation.operands)),
        results=tuple(factors and renamed(factors) for factors in relation.results),
        pending=tuple(tuple(entry for entry in own if entry[0] not in old) for own in relation.pending),
    )
    return Rule(joined, rule.can_partition, pinned=pinned)
