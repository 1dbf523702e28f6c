"""The backward pass of a block as Paddle would write it, and also through branches and ops that have only a body."""

from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any, cast

from xdsl.ir import Attribute, Block, Operation, Region, SSAValue
from xdsl.rewriter import Rewriter

from ...analysis.dataflow import data_read
from ...analysis.dead_code import erase_unused
from ...analysis.training_step import Role
from ...dialects.autodiff import Contributions, NoGradient
from ...dialects.define.definition import Op, map_tensors, pd
from ...dialects.define.kinds import INT32
from ...dialects.errors import ShapeError
from ...dialects.higher_order import any_gradient, gradients_through
from ...dialects.ir.builder import Builder, Symbol
from ...dialects.ir.control_flow import GroupOp, IfOp, YieldOp, yielded
from ...dialects.ir.operation import DefinedOp
from ...dialects.ir.places import describe
from ...dialects.types import ABSENT
from ..building.run_time_shapes import run_time_types

Seeds = Iterable[tuple[SSAValue | None, Symbol | None]]
_SEPARABLE = (pd.add, pd.subtract, pd.multiply, pd.divide, pd.matmul, pd.conv2d, pd.conv3d, pd.depthwise_conv2d)
"""Their grad ops may leave out a gradient. Some of Paddle's others, such as `cross_grad`, then crash."""


class _BackwardBuilder(Builder):
    def imitate(self, op: Operation) -> None:
        super().imitate(op)
        self.attributes["op_role"] = INT32.encode(Role.BACKWARD.value)

    def apply(
        self, op: Op, operands: Sequence[Any], attributes: Mapping[str, Any], types: Sequence[Attribute] | None = None
    ) -> list[Any]:
        """Sizes that values supply make the result's dynamic."""
        if types is None and op.fed:
            values = map_tensors(lambda x: x.value if isinstance(x, Symbol) else x, [*operands, *attributes.values()])
            types = run_time_types(op, values[: len(operands)], dict(zip(attributes, values[len(operands) :])))
        return super().apply(op, operands, attributes, types)


@dataclass(frozen=True)
class _Pass:
    builder: Builder
    is_stopped: Callable[[SSAValue], bool]

    def through(self, ops: Sequence[Operation], seeds: Seeds, sources: Sequence[SSAValue]) -> list[SSAValue | None]:
        found = gradients_through(ops, list(seeds), sources, self.rule, self.is_stopped)
        return [None if gradient is None else gradient.value for gradient in found]

    def rule(self, op: Operation, incoming: Sequence[Symbol | None], active: Set[SSAValue]) -> Contributions:
        self.builder.imitate(op)
        if isinstance(op, IfOp | GroupOp):
            sources = list(dict.fromkeys(value for value in data_read(op) if value in active))
            if isinstance(op, IfOp):
                found = self.through_branches(op, incoming, sources)
            else:
                found = self.through_copy(op.body, incoming, sources)
            return [(source, gradient and Symbol(gradient)) for source, gradient in zip(sources, found)]
        try:
            return any_gradient(op, incoming, active)
        except NoGradient as error:
            cause = str(error).replace(op.name, "it", 1)
            raise NoGradient(f"{describe(op)}: {cause}; set stop_gradient on what it makes") from None
        except ShapeError as error:
            raise NoGradient(f"{describe(op)}: its gradient cannot be built: {error}") from None

    def through_copy(
        self, region: Region, incoming: Sequence[Symbol | None], sources: Sequence[SSAValue]
    ) -> list[SSAValue | None]:
        """A region keeps its inner values to itself, so they are computed again."""
        copies: dict[SSAValue, SSAValue] = {}
        ops = [op.clone(copies) for op in list(region.block.ops)[:-1]]
        for op in ops:
            self.builder.insert(op)
        originals = {copy: value for value, copy in copies.items()}
        inner = _Pass(self.builder, lambda value: self.is_stopped(originals.get(value, value)))
        return inner.through(ops, zip((copies.get(value, value) for value in yielded(region)), incoming), sources)

    def through_branches(
        self, op: IfOp, incoming: Sequence[Symbol | None], sources: Sequence[SSAValue]
    ) -> list[SSAValue | None]:
        branches = [_BackwardBuilder(Block(), like=op) for _ in op.regions]
        found: list[list[SSAValue | None]] = []
        for region, builder in zip(op.regions, branches):
            with builder:
                found.append(_Pass(builder, self.is_stopped).through_copy(region, incoming, sources))
        reached = [index for index, pair in enumerate(zip(*found)) if any(pair)]
        for builder, own in zip(branches, found):
            with builder:
                values = [own[index] or pd.full_like(sources[index], value=0).value for index in reached]
            builder.insert(YieldOp.create(operands=values))
            _drop_unread(builder.ops[:-1], set())
        made = IfOp.create(
            operands=op.operands,
            result_types=[sources[index].type for index in reached],
            regions=[Region(cast(Block, builder.at)) for builder in branches],
            attributes=self.builder.attributes,
            location=op.location,
        )
        self.builder.insert(made)
        results = dict(zip(reached, made.results))
        return [results.get(index) for index in range(len(sources))]


def _drop_unread(ops: Sequence[Operation], wanted: Set[SSAValue | None]) -> None:
    """Remove the ops and the gradients that nothing reads."""
    erase_unused(ops, lambda op: wanted.isdisjoint(op.results))
    for op in ops:
        if op.parent is not None and isinstance(op, DefinedOp) and op.DEFINITION.forward in _SEPARABLE:
            for result in op.results:
                if result.first_use is None and result not in wanted:
                    Rewriter.replace_value_with_new_type(result, ABSENT)


def differentiate(
    block: Block,
    targets: Sequence[SSAValue],
    seeds: Sequence[SSAValue | None],
    sources: Sequence[SSAValue],
    is_stopped: Callable[[SSAValue], bool],
) -> list[SSAValue | None]:
    """Add the backward pass before the block's terminator. A seed of None is all ones. An error leaves no op behind."""
    forward = list(block.ops)
    with _BackwardBuilder(block.last_op) as builder:
        try:
            ones: list[Symbol] = []
            for target, seed in zip(targets, seeds):
                builder.imitate(cast(Operation, target.owner))
                ones.append(Symbol(seed) if seed else pd.full_like(target, value=1))
            found = _Pass(builder, is_stopped).through(forward, zip(targets, ones), sources)
        except Exception:
            builder.discard()
            raise
    _drop_unread(builder.ops, set(found))
    return found
