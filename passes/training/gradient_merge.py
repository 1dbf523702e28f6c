"""Accumulate gradients over several steps, and update on the last."""

from dataclasses import dataclass

from xdsl.dialects import func
from xdsl.ir import Operation, SSAValue

from ...analysis.dataflow import enclosing_op, values_read
from ...analysis.training_step import Role, TrainingStep, source_of, training_step
from ...dialects.define.definition import dist, pd
from ...dialects.dist.placement import MICRO, Placement
from ...dialects.dist.program import mesh_of
from ...dialects.errors import PirkitError
from ...dialects.interface import interface
from ...dialects.ir.builder import Builder, Symbol
from ...dialects.ir.operation import DefinedOp, is_op
from ...dialects.ir.places import describe, place
from ...dialects.pd_op.common.bodies import as_dtype, widen
from ...dialects.types import is_float, meta_of, wide
from ...spmd.propagation.solver import solve
from ..base import Form, Pass, PassType, Phase, Report
from ..state import add_state
from .guard import UPDATING, guarded
from .zero import AFTER_ACCUMULATING

COUNTER = "gradient_merge_step"


def _deferred(step: TrainingStep) -> list[Operation]:
    """The ops that run only on the updating step."""
    chosen: dict[Operation, None] = {}
    for op, role in step.roles.items():
        has_effect = isinstance(op, DefinedOp) and op.DEFINITION.effect
        is_constraint = is_op(op, dist.shard_tensor) and source_of(op.operands[0]) is not None
        if (role is Role.OPTIMIZE and not has_effect and not is_constraint) or AFTER_ACCUMULATING in op.attributes:
            chosen[op] = None
        elif is_op(op, pd.fetch) and op.operands[0].owner in chosen:
            raise PirkitError(
                f"{describe(op)}: gradient merge makes this result only on every updating step, so it cannot be fetched"
            )
    return list(chosen)


@dataclass(frozen=True)
class GradientMergePass(Pass):
    """Add up the gradients of k steps on each rank; reduce them and update once."""

    name = "auto-parallel-gradient-merge-pass"
    phase, priority, needs, type = Phase.SHARDING, 30, Form.WHOLE, PassType.PARALLEL_OPT

    k_steps: int = 2
    avg: bool = True

    @property
    def steps_per_update(self) -> int | None:
        return self.k_steps if self.avg or self.k_steps == 1 else None

    def run(self, function: func.FuncOp, report: Report) -> None:
        if self.k_steps < 1:
            raise PirkitError(f"{self.name}: k_steps is {self.k_steps}, but must be at least 1")
        block, variables = function.body.block, interface(function)
        if any(UPDATING in op.attributes for op in block.ops):
            raise PirkitError(f"{place(function)}: {self.name}: the program already merges its gradients")
        step = training_step(function, self.name)
        if self.k_steps == 1:
            return
        ops, placements = _deferred(step), solve(function) if mesh_of(function).names else {}
        inside = set(ops)
        read = dict.fromkeys(value for op in ops for value in values_read(op) if value.owner not in inside)
        gradients = [v for v in read if step.roles.get(v.owner) is Role.BACKWARD and is_float(meta_of(v).dtype)]  # pyright: ignore[reportArgumentType]
        names = {
            _before_scatter(update.raw_grad): source["name"]
            for update in step.updates
            if (source := source_of(update.param))
        }
        writes = [variable for variable in variables.writes.values() if variable.value.owner in inside]
        first_inside: list[Operation] = []
        with Builder(block.last_op) as builder:
            count = Symbol(add_state(function, COUNTER, shape=[], dtype="int64", initial=[0])) + 1
            is_last = pd.equal(count, pd.full(shape=[], value=self.k_steps, dtype="int64"))
            pd.write_back(pd.where(is_last, pd.full_like(count, value=0), count), name=COUNTER)
            for index, gradient in enumerate(gradients):
                at = placements[gradient.owner].results[gradient.index] if placements else None  # pyright: ignore
                total = _accumulate(
                    function, f"{names.get(gradient, f'gradient_{index}')}@GRAD@MERGE", gradient, is_last, at
                )
                mark = len(builder.ops)
                merged = as_dtype(total / self.k_steps if self.avg else total, meta_of(gradient).dtype)
                first_inside += builder.ops[mark:]
                gradient.replace_uses_with_if(merged.value, lambda use: enclosing_op(use.operation, block) in inside)
            unchanged = {
                variable.value: variables.state[variable.name].value
                for variable in writes
                if variable.name in variables.state
            }
            builder.insert(guarded([*first_inside, *ops], is_last.value, unchanged))
            for variable in writes:
                variable.op.detach()
                builder.insert(variable.op)
        report.count("gradients merged", len(gradients))


def _before_scatter(value: SSAValue) -> SSAValue:
    owner = value.owner
    return owner.operands[0] if isinstance(owner, Operation) and AFTER_ACCUMULATING in owner.attributes else value


def _accumulate(function: func.FuncOp, name: str, gradient: SSAValue, is_last: Symbol, at: Placement | None) -> Symbol:
    """The sum so far. Its state is as partial as the gradient is, so nothing is sent until the update."""
    tensor = meta_of(gradient)
    state = Symbol(add_state(function, name, shape=tensor.shape, dtype=wide(tensor.dtype), initial=[0]))
    at = at and Placement(
        at.dims, tuple(entry for entry in at.partial if entry[0] != MICRO and tensor.dtype == state.dtype)
    )

    def kept(x: Symbol | SSAValue, annotate: object = dist.reshard) -> Symbol:
        return annotate(x, placement=at) if at else Symbol(x) if isinstance(x, SSAValue) else x  # pyright: ignore[reportCallIssue]

    total = kept(kept(state, dist.shard_tensor) + widen(kept(gradient)), dist.shard_tensor)
    pd.write_back(kept(pd.where(is_last, pd.full_like(total, value=0), kept(total)), dist.shard_tensor), name=name)
    return total
