"""Accumulate gradients over several steps, and update on the last."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
from xdsl.dialects import func
from xdsl.dialects.builtin import UnitAttr
from xdsl.ir import Operation, OpResult, SSAValue

from ...analysis.dataflow import enclosing_op, values_read
from ...analysis.dead_code import dead_ops, is_unused
from ...analysis.state import families, raw_gradients
from ...analysis.training_step import Role, TrainingStep, merges_gradients, source_of, training_step
from ...dialects.define.definition import Op, dist, pd
from ...dialects.dist.placement import MICRO, Placement
from ...dialects.dist.program import mesh_of
from ...dialects.errors import PirkitError
from ...dialects.ir.builder import Builder, Symbol
from ...dialects.ir.operation import DefinedOp, is_op
from ...dialects.ir.places import describe, place
from ...dialects.pd_op.common.bodies import widen
from ...dialects.types import meta_of, wide
from ...spmd.propagation.solver import solve
from ..base import Form, Pass, PassType, Phase, Report
from ..precision.master_grad import MASTER_GRAD
from ..state import add_state
from .guard import guard_updates
from .zero import AFTER_ACCUMULATING

COUNTER = "gradient_merge_step"


@dataclass(frozen=True)
class GradientMergePass(Pass):
    """Add up the gradients of k steps on each rank; reduce them and update once."""

    name = "auto-parallel-gradient-merge-pass"
    phase = Phase.SHARDING
    priority = 30
    needs = Form.WHOLE
    type = PassType.PARALLEL_OPT

    k_steps: int = 2
    avg: bool = True

    @property
    def steps_per_update(self) -> int | None:
        return self.k_steps if self.avg or self.k_steps == 1 else None

    def run(self, function: func.FuncOp, report: Report) -> None:
        block = function.body.block
        if self.k_steps < 1:
            raise PirkitError(f"{self.name}: k_steps is {self.k_steps}, but must be at least 1")
        if merges_gradients(function):
            raise PirkitError(f"{place(function)}: {self.name}: the program already merges its gradients")
        step = training_step(function, self.name)
        if self.k_steps == 1:
            return
        deferred = _deferred(step)
        gradients = _gradients_read(deferred, step)
        names = _state_names(function, step, gradients)
        placements = solve(function) if mesh_of(function).names else {}

        with Builder(block.last_op) as builder:
            is_last = _count_steps(function, self.k_steps)
            means: list[Operation] = []
            for gradient in gradients:
                made = placements[gradient.op].results[gradient.index] if placements else None
                total = _accumulate(function, names[gradient], gradient, made, is_last)
                start = len(builder.ops)
                _read_instead(total, self.k_steps if self.avg else 1, gradient, deferred)
                means += builder.ops[start:]
        guard_updates(function, [*means, *deferred], is_last.value)
        report.count("gradients merged", len(gradients))


def _deferred(step: TrainingStep) -> dict[Operation, None]:
    """The ops that run only on the updating step, in order."""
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
    return chosen


def _gradients_read(deferred: Mapping[Operation, None], step: TrainingStep) -> list[OpResult]:
    dead = dead_ops(step.block)
    read = dict.fromkeys(value for op in deferred if op not in dead for value in values_read(op))
    outer = [value for value in read if isinstance(value, OpResult) and value.op not in deferred]
    return [value for value in outer if step.is_gradient(value)]


def _state_names(function: func.FuncOp, step: TrainingStep, gradients: Sequence[SSAValue]) -> dict[SSAValue, str]:
    """Each sum is named after its parameter. Only a gradient that no update reads has a number instead."""
    parameter_of: dict[SSAValue, str] = {}
    for parameter, own in raw_gradients(step, families(function)).items():
        for gradient in own:
            parameter_of.setdefault(_before_scatter(gradient), parameter)
    names: dict[SSAValue, str] = {}
    counts = Counter[str]()
    for index, gradient in enumerate(gradients):
        stem = parameter_of.get(gradient, f"gradient_{index}")
        counts[stem] += 1
        names[gradient] = f"{stem}@GRAD@MERGE" + (str(counts[stem]) if counts[stem] > 1 else "")
    return names


def _before_scatter(gradient: SSAValue) -> SSAValue:
    if isinstance(gradient, OpResult) and AFTER_ACCUMULATING in gradient.op.attributes:
        return gradient.op.operands[0]
    return gradient


def _count_steps(function: func.FuncOp, k_steps: int) -> Symbol:
    """Gives whether this step updates."""
    count = Symbol(add_state(function, COUNTER, shape=[], dtype="int64", initial=[0])) + 1
    is_last = pd.equal(count, pd.full(shape=[], value=k_steps, dtype="int64"))
    pd.write_back(pd.where(is_last, pd.full_like(count, value=0), count), name=COUNTER)
    return is_last


def _accumulate(
    function: func.FuncOp, name: str, gradient: SSAValue, made: Placement | None, is_last: Symbol
) -> Symbol:
    """The sum so far, in at least float32. It is as partial as the gradient, so nothing is sent until the update."""
    kept = made and _without_micro_batches(made)

    def placed(value: Symbol, annotation: Op = dist.shard_tensor) -> Symbol:
        return value if kept is None else annotation(value, placement=kept)

    tensor = meta_of(gradient)
    state = placed(Symbol(add_state(function, name, shape=tensor.shape, dtype=wide(tensor.dtype), initial=[0])))
    wants_float32 = _is_master_grad(gradient)
    term = placed(Symbol(gradient), dist.reshard)
    if term.dtype != state.dtype:
        term = widen(term)
        if wants_float32 and isinstance(term.value, OpResult):
            term.value.op.attributes[MASTER_GRAD] = UnitAttr()
        term = placed(term)
    total = placed(state + term)
    carried = pd.where(is_last, pd.full_like(total, value=0), placed(total, dist.reshard))
    pd.write_back(placed(carried), name=name)
    return total


def _without_micro_batches(placement: Placement) -> Placement:
    dims = tuple(axes[: axes.index(MICRO)] if MICRO in axes else axes for axes in placement.dims)
    return Placement(dims, tuple((axis, kind) for axis, kind in placement.partial if axis != MICRO and kind == "sum"))


def _is_master_grad(gradient: SSAValue) -> bool:
    """Whether the gradient is to be added up and reduced in float32."""
    for use in gradient.uses:
        reader = use.operation
        if MASTER_GRAD in reader.attributes:
            return True
        if AFTER_ACCUMULATING in reader.attributes and _is_master_grad(reader.results[0]):
            return True
    return False


def _read_instead(total: Symbol, divisor: int, gradient: SSAValue, deferred: dict[Operation, None]) -> None:
    """Let the deferred ops read the merged gradient: scattered first, then divided, and narrowed only if they must."""

    @cache
    def mean(dtype: np.dtype) -> SSAValue:
        if dtype != total.dtype:
            return pd.cast(mean(total.dtype), dtype=dtype).value
        return (total / divisor if divisor > 1 else total).value

    assert isinstance(gradient, OpResult)
    for use in list(gradient.uses):
        reader = use.operation
        if enclosing_op(reader, gradient.op.parent) not in deferred:
            continue
        if isinstance(reader, DefinedOp) and AFTER_ACCUMULATING in reader.attributes:
            scattered = dist.reshard(total, placement=reader["placement"])
            _read_instead(scattered, divisor, reader.results[0], deferred)
        elif reader in deferred and is_op(reader, pd.cast) and meta_of(reader.results[0]).dtype == total.dtype:
            reader.results[0].replace_all_uses_with(mean(total.dtype))
        else:
            reader.operands[use.index] = mean(meta_of(gradient).dtype)
            continue
        if is_unused(reader):
            del deferred[reader]
            reader.detach()
            reader.erase()
