"""Scale the loss so that small gradients survive float16, and skip the steps on which one overflows."""

from collections.abc import Mapping
from typing import Any

from xdsl.dialects import func
from xdsl.ir import Operation, SSAValue

from ...analysis.dataflow import values_read
from ...analysis.state import state_operands
from ...analysis.training_step import (
    BAD_STEPS,
    GOOD_STEPS,
    LOSS_SCALE,
    Role,
    TrainingStep,
    is_grad_op,
    params_and_grads,
    source_of,
)
from ...dialects.define.definition import pd
from ...dialects.errors import PirkitError
from ...dialects.interface import interface
from ...dialects.ir.builder import Builder, Symbol
from ...dialects.ir.operation import DefinedOp, is_op
from ...dialects.ir.places import describe, place
from ...dialects.pd_op.common.bodies import as_dtype, widen
from ...dialects.types import is_float, meta_of
from ..state import add_state
from .casting import dtype_of


def _scaled_gradients(function: func.FuncOp, step: TrainingStep) -> list[SSAValue]:
    """What leaves the backward pass in proportion to its seed."""
    if len(step.seeds) != 1:
        raise PirkitError(
            f"{place(function)}: loss scaling needs a backward pass that starts from one constant, not "
            f"{len(step.seeds)}; use bfloat16, or init_loss_scaling=1 and use_dynamic_loss_scaling=false"
        )
    scaled = set[SSAValue](step.seeds[0].results)
    for op, role in step.roles.items():
        if role is Role.BACKWARD and any(value in scaled for value in values_read(op)) and not is_op(op, pd.full_like):
            scaled.update(v for v in op.results if (dtype := dtype_of(v)) is not None and is_float(dtype))
        elif is_grad_op(op):
            raise PirkitError(f"{describe(op)}: its gradient does not come from the loss, so it cannot be scaled")
    read = (value for op, role in step.roles.items() if role is Role.OPTIMIZE for value in values_read(op))
    return list(dict.fromkeys(value for value in read if value in scaled and value.owner not in step.seeds))


def scale_loss(function: func.FuncOp, step: TrainingStep, initial: float, schedule: Mapping[str, Any] | None) -> int:
    """`schedule` holds the attributes of `update_loss_scaling`. Gives the number of gradients that are checked."""
    block, gradients, variables = function.body.block, _scaled_gradients(function, step), interface(function)
    if taken := next((variables.state[n] for n in (LOSS_SCALE, GOOD_STEPS, BAD_STEPS) if n in variables.state), None):
        raise PirkitError(f"{describe(taken.op)}: the program already scales its loss")
    scale = add_state(function, LOSS_SCALE, shape=[1], dtype="float32", initial=[initial])
    seed = step.seeds[0].results[0]
    with Builder(step.seeds[0].next_op):
        scaled = pd.multiply(seed, as_dtype(pd.reshape(scale, shape=[]), meta_of(seed).dtype))
    seed.replace_uses_with_if(scaled.value, lambda use: step.role_of(use.operation) is Role.BACKWARD)
    with Builder(block.last_op) as builder:
        flags: list[Symbol] = []
        # One op for each gradient, so that each keeps its own placement and pipeline stage.
        for gradient in gradients:
            (unscaled,), flag = pd.check_finite_and_unscale([widen(Symbol(gradient))], scale)
            unscaled = as_dtype(unscaled, meta_of(gradient).dtype)
            gradient.replace_uses_with_if(unscaled.value, lambda use: step.role_of(use.operation) is Role.OPTIMIZE)
            flags.append(flag)
        found = pd.any(pd.concat(flags), axis=[0], keepdim=True)
        for op, role in step.roles.items():
            if role is Role.OPTIMIZE and not any(map(source_of, op.results)):
                op.detach()
                builder.insert(op)
        _skip_updates(function, step, found, builder)
        if schedule is not None:
            counters = [add_state(function, n, shape=[1], dtype="int32", initial=[0]) for n in (GOOD_STEPS, BAD_STEPS)]
            _, *new = pd.update_loss_scaling([pd.full(shape=[1], value=0)], found, scale, *counters, **schedule)
            for name, value in zip((LOSS_SCALE, GOOD_STEPS, BAD_STEPS), new):
                pd.write_back(value, name=name)
    return len(gradients)


def _skip_updates(function: func.FuncOp, step: TrainingStep, found: Symbol, builder: Builder) -> None:
    """An optimizer that can skip is told to. Any other state of the update keeps its old value by a `where`."""
    owned, skipping = set[str](), set[Operation]()
    for op in dict.fromkeys(update.op for update in step.updates):
        for index in range(len(params_and_grads(op))):
            owned.update(state_operands(op, index).values())
        named = op.call.named(op.operands)
        if named.get("skip_update", found) is None:
            skipping.add(_with_skip(op, named | {"skip_update": found}))
    variables = interface(function)
    for name, write in variables.writes.items():
        is_update = name in owned or step.roles.get(write.op) is Role.OPTIMIZE
        if is_update and name in variables.state and write.value.owner not in skipping:
            # Paddle's `where` does not broadcast.
            skips = pd.expand(found, shape=write.meta.shape) if write.meta.ndim else pd.reshape(found, shape=[])
            kept = pd.where(skips, variables.state[name].value, write.value)
            write.op.operands = [kept.value]
            write.op.detach()
            builder.insert(write.op)


def _with_skip(op: DefinedOp, operands: Mapping[str, Any]) -> Operation:
    with Builder(op) as builder:
        builder.attributes = dict(op.attributes)
        attributes = {**op.call.attributes, **op.call.fed(op.operands)}
        builder.apply(op.DEFINITION, list(operands.values()), attributes, op.result_types)
    made = builder.ops[-1]
    for old, new in zip(op.results, made.results):
        old.replace_all_uses_with(new)
    op.detach()
    op.erase()
    return made
