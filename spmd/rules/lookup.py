"""One op's sharding rule as a library call. The answers come from the relation and the engine that propagation uses."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ...dialects.define.call import Call
from ...dialects.define.definition import OPS, Op, map_tensors
from ...dialects.define.dims import Dims, Shaped, flatten, shaped
from ...dialects.define.relation import freeze
from ...dialects.define.signature import OperandSpec
from ...dialects.dist.placement import Axes, Mesh, OpPlacement, Placement
from ...dialects.errors import PirkitError, ShapeError, require, suggest
from ...dialects.types import Meta, meta, to_dtype
from ..propagation.choice import Choice
from ..propagation.rule import Rule, rule_for
from .names import ALIASES, Alias
from .specs import TensorSpec, mesh_of_spec, placed, placement_of


@dataclass(frozen=True)
class Answer:
    """Where the inputs must be, nested as they were given, and where the outputs are, flat. None is absent."""

    inputs: list[Any]
    outputs: list[TensorSpec | None]
    communicates: bool
    """The ranks exchange partial results within the op, as for a softmax along a split axis."""


@dataclass(frozen=True)
class ShardingRule:
    """An input is a `TensorSpec`, a list of them, or None. Keywords are the op's attributes."""

    name: str
    _rule_for: Callable[[Sequence[Any], Mapping[str, Any]], Rule]

    def infer_forward(self, inputs: Sequence[Any], /, **attributes: Any) -> Answer:
        """Keep as much of the inputs' placements as the op allows."""
        return self._answer(inputs, None, attributes)

    def infer_reverse(self, inputs: Sequence[Any], outputs: Sequence[Any], /, **attributes: Any) -> Answer:
        """Keep as much of the outputs' placements as the op allows. Of the inputs, only the shapes count."""
        return self._answer(inputs, list(flatten(outputs)), attributes)

    def _answer(self, inputs: Sequence[Any], outputs: list[Any] | None, attributes: Mapping[str, Any]) -> Answer:
        try:
            require(isinstance(inputs, list | tuple), "the inputs must be a list")
            mesh = _common_mesh([*flatten(inputs), *(outputs or ())])
            if self.name in _ANY_OP:
                # These rules have no op to ask, so a forward question brings the outputs' shapes along.
                require(len(inputs) == (2 if outputs is None else 1), "it takes a list of inputs, and one of outputs")
                rule = self._rule_for([inputs[0], outputs or inputs[-1]], attributes)
                inputs = inputs[:1]
            else:
                rule = self._rule_for(inputs, attributes)
            return _in_specs(rule, mesh, inputs, _place(rule, mesh, inputs, outputs))
        except ShapeError as error:
            raise ShapeError(f"rule {self.name}: {error}") from None


def _common_mesh(specs: Sequence[Any]) -> Mesh:
    present = [spec for spec in specs if spec is not None]
    for spec in present:
        require(isinstance(spec, TensorSpec), f"expected a TensorSpec, a list of them or None, got {spec!r:.60}")
    shapes = sorted({spec.mesh_shape for spec in present})
    require(len(shapes) < 2, f"the tensors lie on different meshes: {' and '.join(map(str, shapes))}")
    return mesh_of_spec(present[0]) if present else Mesh()


def _place(rule: Rule, mesh: Mesh, inputs: Sequence[Any], outputs: Sequence[Any] | None) -> OpPlacement:
    results = rule.relation.result_metas
    given = [placement_of(spec) for spec in flatten(inputs) if spec is not None]
    if outputs is None:
        return Choice(rule, mesh, given, [None] * len(results)).best()
    require(len(outputs) <= len(results), f"it has {len(results)} outputs, not {len(outputs)}")
    preferred: list[Placement | None] = [None] * len(results)
    for i, (spec, made) in enumerate(zip(outputs, results)):
        if spec is not None and made is not None:
            require(made.admits(spec.shape, made.dtype), f"output {i} has shape {made.shape}, not {spec.shape}")
            preferred[i] = placement_of(spec).settled
    replicated = [Placement.replicated(len(placement.dims)) for placement in given]
    return Choice(rule, mesh, replicated, preferred).best()


def _in_specs(rule: Rule, mesh: Mesh, inputs: Sequence[Any], placement: OpPlacement) -> Answer:
    def made(tensor: Meta, at: Placement) -> TensorSpec:
        return placed(TensorSpec(tensor.shape, mesh.sizes, [-1] * tensor.ndim, dtype=tensor.dtype.name), at)

    needs: Any = iter(placement.operands)
    return Answer(
        map_tensors(lambda spec: placed(spec, next(needs)), inputs),
        map_tensors(made, rule.relation.result_metas, placement.results),
        any(rule.relation.factors[factor].cooperative for factor in rule.assignment_of(placement)),
    )


def _metas(operand: OperandSpec, entry: Any) -> Any:
    if entry is not None and isinstance(entry, TensorSpec) == operand.is_list:
        raise ShapeError(f"input {operand.name} must be {'a list of tensors' if operand.is_list else 'one tensor'}")
    candidates = ("int64", "bool") if operand.name in ("index", "indices") else ("float32", "int64", "bool")
    usual = next(name for name in candidates if operand.kind.accepts(to_dtype(name)))

    def of(spec: TensorSpec) -> Meta:
        default = "bool" if spec.reduction in ("any", "all") else usual
        return meta(spec.shape, spec.dtype or default)

    return map_tensors(of, [entry])[0]


@dataclass(frozen=True, eq=False)
class _Limited(Rule):
    """A rule that splits an `aware` factor only into shards of at least some size."""

    least_shard: float = 0

    def allows(self, mesh: Mesh, index: int, axes: Axes) -> bool:
        relation = self.relation
        if relation.factors[index].aware:
            for factors, tensor in zip(relation.operands, relation.operand_metas):
                for factor, size in zip(factors, tensor.shape):
                    if factor == index and max(size, 0) // mesh.ways(axes) < self.least_shard:
                        return False
        return super().allows(mesh, index, axes)


def _op_rule(alias: Alias, inputs: Sequence[Any], given: Mapping[str, Any]) -> Rule:
    op, attributes = alias.translate(inputs, given)
    operands, attributes = op.bind(inputs, attributes)
    call = Call.of(op, list(map(_metas, op.operands, operands)), attributes)
    if (rule := rule_for(call)) is None:
        raise ShapeError(f"{op.name} has no dimension relation; declare one with @{op.short_name}.dims")
    relation = rule.relation
    # Paddle takes a mean's shards for terms of an average, which cannot be told from an input's pending sum.
    rescales = op.body_function and any(relation.factors[f].aware for sums in relation.pending for f, _ in sums)
    if rescales or not alias.keeps_partial:
        relation = replace(relation, linear=())
    return _Limited(relation, rule.can_partition, least_shard=alias.least_shard)


def _any_op_rule(splits_batch: bool, sides: Sequence[Any]) -> Rule:
    def shaped_side(side: Any) -> list[Shaped]:
        return [shaped(spec.shape, spec.dtype or "float32") for spec in flatten([side])]

    operands, results = map(shaped_side, sides)
    tensors = [*operands, *results]
    leading = [tensor.dims[0] for tensor in tensors if splits_batch and tensor.ndim and tensor.shape[0] != 1]
    for dim in leading:
        leading[0].join(dim)
    rest = [dim for tensor in tensors for dim in tensor.dims if dim not in leading]
    return Rule(freeze(operands, Dims(*results, whole=rest), frozenset()), can_partition=False)


_ANY_OP = {"replicated": False, "default_": True, "default_data_parallel": True}
"""The rules for an op of which nothing is known, and whether they take dimension 0 for a batch."""


def get_rule(name: str | Op) -> ShardingRule:
    """The rule of an op, or the one that Paddle knows by this name."""
    if isinstance(name, Op):
        return ShardingRule(name.name, lambda inputs, attributes: _op_rule(Alias(name), inputs, attributes))
    if name in _ANY_OP:
        return ShardingRule(name, lambda sides, _: _any_op_rule(_ANY_OP[name], sides))
    op = OPS.get(name) or OPS.get(f"pd_op.{name}")
    alias = ALIASES.get(name) or (op and Alias(op))
    if alias is None:
        known = [*ALIASES, *_ANY_OP, *(key.removeprefix("pd_op.") for key in OPS)]
        raise PirkitError(f"there is no sharding rule {name!r}{suggest(str(name), known)}")
    return ShardingRule(name, lambda inputs, attributes: _op_rule(alias, inputs, attributes))
