"""Which dimensions of a program are split together, and what each such class of them is good for.

The ops' rules join dimensions into classes. The batch is a class that starts at the inputs and reaches no weight. The
columns of one product and the rows of the next are a class too, so splitting it needs no transfer between the two:
that is tensor parallelism.
"""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from xdsl.ir import Operation, SSAValue

from ...analysis.training_step import Role
from ...dialects.define.definition import pd
from ...dialects.ir.operation import DefinedOp, is_op
from ...dialects.types import meta_of
from ...spmd.attention import SEQUENCE, is_attention
from ...spmd.propagation.rule import Rule
from .model import Model, Weight

_NEGLIGIBLE_WORK = 0.05
"""A class with less than this share of the usual one's FLOPs, and few weights, is not worth its collectives."""


@dataclass(eq=False)
class DimClass:
    divides: int = 0
    """The number of shards must divide this; 0 allows any."""
    size: int = 1 << 62
    """Of its shortest dimension."""
    flops: float = 0
    """Of the ops that it splits."""
    elements: int = 0
    """That those ops make in the forward pass."""
    sent: dict[SSAValue, int] = field(default_factory=dict)
    """The bytes of each activation that its split leaves as a sum over the ranks, or that an op needs whole."""
    weights: list[tuple[Weight, int]] = field(default_factory=list)
    """With the dimension of each."""
    inputs: dict[str, int] = field(default_factory=dict)
    neighbours: set["DimClass"] = field(default_factory=set)
    """The classes that it meets in a tensor. One axis cannot split both."""
    mixes: bool = False
    """Its positions look at each other, as a sequence's do in attention."""
    has_statistics: bool = False
    """An op needs a few numbers from all its shards, as batch norm does."""

    def allows(self, ways: int) -> bool:
        return ways <= self.size and self.divides % ways == 0

    def divides_evenly(self, ways: int) -> bool:
        return self.allows(ways) and self.size % ways == 0

    @property
    def matrices(self) -> list[tuple[Weight, int]]:
        return [(weight, dim) for weight, dim in self.weights if meta_of(weight.value).ndim > 1]

    @property
    def weight_bytes(self) -> int:
        return sum(weight.bytes for weight, _ in self.weights)


def is_splittable(rule: Rule, factor: int) -> bool:
    marks = rule.relation.factors[factor]
    return not marks.whole and (rule.can_partition or not marks.aware)


def tensors_of(op: Operation) -> tuple[SSAValue, ...]:
    """In the order of a rule's `tensor_factors`."""
    return (*op.operands, *op.results)


def final_sum(value: SSAValue) -> SSAValue:
    """Partial terms are added up before they are sent."""
    while value.has_one_use() and value.first_use and is_op(value.first_use.operation, pd.add, pd.add_n, pd.reshape):
        value = value.first_use.operation.results[0]
    return value


class Dimensions:
    def __init__(self, model: Model) -> None:
        self._model = model
        self._classes = _join(model)
        self._products: list[tuple[Operation, Rule, int]] = []
        """The forward products of an activation with a weight, and which operand that is."""
        self._measure()
        self.batch = self._find_batch()
        self.batch_size = min((found.size for found in self.batch), default=1)
        self.experts = self._find_experts()
        self.sequence = self._find_sequence()
        self.tensor = self._find_tensor_parallel()

    def of(self, value: SSAValue) -> Sequence[DimClass]:
        return self._classes.get(value, ())

    def tensor_over(self, ways: int) -> list[DimClass]:
        """The weights of the other classes stay whole."""
        return [found for found in self.tensor if ways > 1 and found.allows(ways)]

    def _measure(self) -> None:
        model = self._model
        for weight in model.weights:
            for dim, found in enumerate(self.of(weight.value)):
                found.weights.append((weight, dim))
        for name, variable in model.variables.inputs.items():
            for dim, found in enumerate(self.of(variable.value)):
                found.inputs.setdefault(name, dim)
        for value, classes in self._classes.items():
            for found, size in zip(classes, model.shape(value)):
                found.size = min(found.size, size) if size > 0 else found.size
                found.neighbours.update(classes)
                found.mixes |= classes.count(found) > 1
        for variable in model.variables.fetches.values():
            for found in self.of(variable.value):
                found.sent[variable.value] = model.bytes(variable.value)
        for op, rule in model.rules.items():
            if model.roles[op] is not Role.OPTIMIZE:
                self._measure_op(op, rule)

    def _measure_op(self, op: Operation, rule: Rule) -> None:
        model = self._model
        flops, is_forward = model.flops(op), model.roles[op] is Role.FORWARD
        class_of: dict[int, DimClass] = {}
        for value, factors in zip(tensors_of(op), rule.tensor_factors):
            class_of.update(pair for pair in zip(factors, self.of(value)) if is_splittable(rule, pair[0]))
        for value, factors in zip(op.operands, rule.relation.operands):
            for factor, found in zip(factors, self.of(value)):
                if factor not in class_of and value.owner in model.on_inputs:
                    found.sent[value] = model.bytes(value)
        made = math.prod(map(abs, model.shape(op.results[0]))) if is_forward else 0
        for factor, found in class_of.items():
            found.divides = math.gcd(found.divides, rule.relation.factors[factor].divides)
            if is_forward and rule.relation.factors[factor].cooperative:
                found.has_statistics |= any(found in self.of(result) for result in op.results)
        for found in set(class_of.values()):
            found.flops += flops
            found.elements += made
        for result, pending in zip(op.results, rule.relation.pending):
            if pending and result.first_use and result not in model.weight_gradients:
                for factor in (factor for factor, _ in pending if factor in class_of):
                    class_of[factor].sent[final_sum(result)] = model.bytes(result)
        if isinstance(op, DefinedOp) and is_attention(op.DEFINITION):
            self.of(op.operands[0])[SEQUENCE].mixes = True
        elif flops and is_forward and op in model.on_inputs:
            weights = [index for index, value in enumerate(op.operands) if value.owner not in model.on_inputs]
            self._products += [(op, rule, index) for index in weights[:1]]

    def _find_batch(self) -> list[DimClass]:
        """The inputs' dimension that splits the most, and any as long that some op has cut off from it."""
        variables = self._model.variables.inputs.values()
        choices = [
            (found.flops, -dim, found.elements, found)
            for variable in variables
            for dim, found in enumerate(self.of(variable.value))
            if found.elements and not found.weights and found.size > 1 and (dim == 0 or not found.mixes)
        ]
        if not choices:
            return []
        main = max(choices, key=lambda choice: choice[:3])[-1]
        others = (found for _, dim, _, found in choices if dim == 0 and found.size == main.size)
        return list(dict.fromkeys([main, *(found for found in others if found not in main.neighbours)]))

    def _factors_of_weights(self) -> Iterator[tuple[Operation, DimClass, bool]]:
        """Each class of a product's result that its activation has too, and whether its weight does."""
        for op, _, index in self._products:
            activations = {
                found for value in op.operands if value is not op.operands[index] for found in self.of(value)
            }
            for found in self.of(op.results[0]):
                if found in activations and found not in self.batch:
                    is_shared = found in self.of(op.operands[index])
                    if not is_shared or len(self.of(op.operands[index])) == 3:
                        yield op, found, is_shared

    def _find_experts(self) -> list[DimClass]:
        """A stack of matrices, each of which has tokens of its own."""
        stacks = (found for _, found, is_shared in self._factors_of_weights() if is_shared and not found.mixes)
        return [found for found in dict.fromkeys(stacks) if found.matrices]

    def _find_sequence(self) -> DimClass | None:
        """What the products with weights run over, beside the batch."""
        flops = defaultdict[DimClass, float](float)
        for op, found, is_shared in self._factors_of_weights():
            if not is_shared and (found.inputs or found.neighbours.isdisjoint(self.experts)):
                flops[found] += self._model.flops(op)
        return max((found for found in flops if found.size > 1), key=flops.__getitem__, default=None)

    def _find_tensor_parallel(self) -> list[DimClass]:
        """Classes of which no two meet in a tensor. Those that split the most work for a byte sent go first."""
        taken = {*self.batch, *self.experts, self.sequence}
        classes = dict.fromkeys(found for weight in self._model.weights for found in self.of(weight.value))
        choices = [c for c in classes if c.matrices and c.elements and not (c in taken or c.inputs or c.mixes)]
        choices.sort(key=_merit, reverse=True)
        chosen: list[DimClass] = []
        for found in choices:
            if found not in taken:
                chosen.append(found)
                taken |= found.neighbours
        if not chosen:
            return []
        least_flops = _NEGLIGIBLE_WORK * statistics.median(found.flops for found in chosen)
        least_bytes = statistics.median_low(found.weight_bytes for found in chosen) / 2
        return [found for found in chosen if found.flops > least_flops or found.weight_bytes >= least_bytes]


def _merit(found: DimClass) -> tuple[float, int]:
    return found.flops / (sum(found.sent.values()) or 1), found.weight_bytes


def _join(model: Model) -> dict[SSAValue, list[DimClass]]:
    """The class of each dimension of each value, by a union-find over the ops' factors."""
    parents: list[int] = []
    first_dim: dict[SSAValue, int] = {}
    for op in model.step.roles:
        for value in op.results:
            first_dim[value] = len(parents)
            parents += range(len(parents), len(parents) + len(model.shape(value)))

    def root(item: int) -> int:
        while parents[item] != item:
            parents[item] = parents[parents[item]]
            item = parents[item]
        return item

    for op, rule in model.rules.items():
        seen: dict[int, int] = {}
        for value, factors in zip(tensors_of(op), rule.tensor_factors):
            for dim, factor in enumerate(factors[: len(model.shape(value))], first_dim[value]):
                if is_splittable(rule, factor):
                    parents[root(dim)] = root(seen.setdefault(factor, dim))

    classes = defaultdict[int, DimClass](DimClass)
    return {
        value: [classes[root(dim)] for dim in range(start, start + len(model.shape(value)))]
        for value, start in first_dim.items()
    }
