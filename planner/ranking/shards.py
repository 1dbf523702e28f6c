"""What one mesh axis does to each op, if the classes that it splits are given: a sketch of what lowering would do."""

from collections.abc import Sequence, Set
from functools import cache
from typing import NamedTuple

from xdsl.ir import Operation, SSAValue

from ...dialects.ir.dataflow import data_read
from ...dialects.ir.operation import DefinedOp
from ...spmd.attention import SEQUENCE, is_attention
from ..structure.dimensions import DimClass, Dimensions, final_sum, is_splittable, tensors_of
from ..structure.model import Model

STATISTICS = "statistics"
"""An all-reduce of next to no bytes."""


class OpShards(NamedTuple):
    is_split: tuple[bool, ...]
    """For each operand and result, while the op runs."""
    collectives: list[tuple[str, SSAValue]]


class AxisShards:
    """A tensor is split along its first dimension in the first tier of classes that it has."""

    def __init__(self, model: Model, dimensions: Dimensions, tiers: Sequence[Set[DimClass]]) -> None:
        self._model = model
        self._dimensions = dimensions
        self._tiers = tiers
        self._has_statistics = any(found.has_statistics for tier in tiers for found in tier)
        self.dim_of = cache(self._dim_of)
        self.of = cache(self._of)

    def _dim_of(self, value: SSAValue) -> int | None:
        classes = self._dimensions.of(value)
        return next((dim for tier in self._tiers for dim, found in enumerate(classes) if found in tier), None)

    def _factor(self, op: Operation) -> int | None:
        """The largest tensor has its way."""
        rule = self._model.rules.get(op)
        if rule is None:
            return None
        tensors = sorted(zip(tensors_of(op), rule.tensor_factors), key=lambda pair: -self._model.bytes(pair[0]))
        for tier in self._tiers:
            for value, factors in tensors:
                for factor, found in zip(factors, self._dimensions.of(value)):
                    if found in tier and is_splittable(rule, factor):
                        return factor
        return None

    def _of(self, op: Operation) -> OpShards:
        model, factor = self._model, self._factor(op)
        read = [value for value in data_read(op) if value.owner in model.on_inputs]
        if factor is None:
            gathered = [("all_gather", value) for value in read if self.dim_of(value) is not None]
            return OpShards((False,) * len(tensors_of(op)), gathered)

        rule = model.rules[op]
        collectives: list[tuple[str, SSAValue]] = []
        for value, factors in zip(op.operands, rule.relation.operands):
            dim = self.dim_of(value)
            if value in read and dim is not None and factors[dim] != factor:
                collectives.append(("all_to_all" if factor in factors else "all_gather", value))
        for value, pending in zip(op.results, rule.relation.pending):
            if factor in dict(pending) and value.first_use and value not in model.weight_gradients:
                total = final_sum(value)
                collectives.append(("all_reduce" if self.dim_of(total) is None else "reduce_scatter", total))
        if rule.relation.factors[factor].cooperative and self._has_statistics:
            collectives.append((STATISTICS, op.results[0]))
        if isinstance(op, DefinedOp) and is_attention(op.DEFINITION) and rule.relation.operands[0][SEQUENCE] == factor:
            traded = (
                [*op.operands[:3], op.results[0]] if op.DEFINITION.forward is None else [op["out"], *op.results[:3]]
            )
            collectives += [("all_to_all", value) for value in traded]
        return OpShards(tuple(factor in factors for factors in rule.tensor_factors), collectives)
