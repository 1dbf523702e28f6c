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
from ...dialects.define.definition import dist, pd
from ...dialects.errors import PirkitError
from ...dialects.interface import interface
from ...dialects.ir.builder import Builder, Symbol
from ...dialects.ir.operation import DefinedOp, is_op
from ...dialects.ir.places import describe, place
from ...dialects.pd_op.common.bodies import as_dtype, widen
from ...dialects.types import meta_of
from ..state import add_state


def _scaled_gradients(function: func.FuncOp, step: TrainingStep) -> list[SSAValue]:
    """What leaves the backward pass in proportion to its seed."""
    if len(step.seeds) != 1:
        raise PirkitError(
            f"{place(function)}: loss scaling needs a backward pass that starts from one constant, not "
            f"{len(step.seeds)}; use bfloat16, or init_loss_scaling=1 and use_dynamic_loss_scaling=false"
        )
    (seed,) = step.seeds
    scaled = set[SSAValue](seed.results)
    for op, role in step.roles.items():
        reads_scaled = not scaled.isdisjoint(values_read(op)) and not is_op(op, pd.full_like)
        if role is Role.BACKWARD and reads_scaled:
            scaled.update(filter(step.is_gradient, op.results))
        elif is_grad_op(op):
            raise PirkitError(f"{describe(op)}: its gradient does not come from the loss, so it cannot be scaled")
    optimizer = [op for op, role in step.roles.items() if role is Role.OPTIMIZE]
    read = dict.fromkeys(value for op in optimizer for value in values_read(op))
    return [value for value in read if value in scaled and value.owner is not seed]


def scale_loss(function: func.FuncOp, step: TrainingStep, initial: float, schedule: Mapping[str, Any] | None) -> int:
    """`schedule` holds the attributes of `update_loss_scaling`. Gives the number of gradients that are checked."""
    gradients = _scaled_gradients(function, step)
    state = interface(function).state
    for name in (LOSS_SCALE, GOOD_STEPS, BAD_STEPS):
        if name in state:
            raise PirkitError(f"{describe(state[name].op)}: the program already scales its loss")
    scale = add_state(function, LOSS_SCALE, shape=[1], dtype="float32", initial=[initial])
    _scale_seed(step, scale)
    with Builder(step.block.last_op) as builder:
        # One check for each gradient, so that each keeps its own placement and pipeline stage.
        flags = [_unscale(gradient, scale, step) for gradient in gradients]
        overflowed = pd.any(pd.concat(flags), axis=[0], keepdim=True)
        for op, role in step.roles.items():
            if role is Role.OPTIMIZE and not any(map(source_of, op.results)):
                op.detach()
                builder.insert(op)
        _skip_updates(function, step, overflowed, builder)
        if schedule is not None:
            _adapt_scale(function, scale, overflowed, schedule)
    return len(gradients)


def _scale_seed(step: TrainingStep, scale: SSAValue) -> None:
    (seed,) = step.seeds[0].results
    with Builder(seed.op.next_op):
        scaled = pd.multiply(seed, as_dtype(pd.reshape(scale, shape=[]), meta_of(seed).dtype))
    seed.replace_uses_with_if(scaled.value, lambda use: step.role_of(use.operation) is Role.BACKWARD)


def _unscale(gradient: SSAValue, scale: SSAValue, step: TrainingStep) -> Symbol:
    """Let the optimizer read the true gradient. Gives whether it overflowed."""
    (unscaled,), overflowed = pd.check_finite_and_unscale([widen(Symbol(gradient))], scale)
    unscaled = as_dtype(unscaled, meta_of(gradient).dtype)
    gradient.replace_uses_with_if(unscaled.value, lambda use: step.role_of(use.operation) is Role.OPTIMIZE)
    return overflowed


def _adapt_scale(function: func.FuncOp, scale: SSAValue, overflowed: Symbol, schedule: Mapping[str, Any]) -> None:
    good, bad = (add_state(function, name, shape=[1], dtype="int32", initial=[0]) for name in (GOOD_STEPS, BAD_STEPS))
    no_gradients = [pd.full(shape=[1], value=0)]
    _, *new = pd.update_loss_scaling(no_gradients, overflowed, scale, good, bad, **schedule)
    for name, value in zip((LOSS_SCALE, GOOD_STEPS, BAD_STEPS), new):
        pd.write_back(value, name=name)


def _skip_updates(function: func.FuncOp, step: TrainingStep, overflowed: Symbol, builder: Builder) -> None:
    """An optimizer that can skip is told to. Any other state of the update keeps its old value by a `where`."""
    optimizer_state: set[str] = set()
    skipping: set[Operation] = set()
    for op in dict.fromkeys(update.op for update in step.updates):
        for index in range(len(params_and_grads(op))):
            optimizer_state.update(state_operands(op, index).values())
        operands = op.call.named(op.operands)
        if "skip_update" in operands and operands["skip_update"] is None:
            skipping.add(_with_skip(op, operands | {"skip_update": overflowed}))

    variables = interface(function)
    for name, write in variables.writes.items():
        is_update = name in optimizer_state or step.roles.get(write.op) is Role.OPTIMIZE
        if not is_update or name not in variables.state:
            continue
        reader = _first_reader_of_new_value(write.op)
        new = reader.operands[0]
        if new.owner in skipping:
            continue
        if reader is write.op:
            reader.detach()
            builder.insert(reader)
        with Builder(reader):
            shape = write.meta.shape  # Paddle's `where` does not broadcast
            skips = pd.expand(overflowed, shape=shape) if shape else pd.reshape(overflowed, shape=[])
            reader.operands = [pd.where(skips, variables.state[name].value, new).value]


def _first_reader_of_new_value(write: Operation) -> Operation:
    """The write, or the first of the annotations before it, such as ZeRO's gather."""
    maker = write.operands[0].owner
    is_annotation = is_op(maker, dist.shard_tensor, dist.reshard)
    return _first_reader_of_new_value(maker) if is_annotation and isinstance(maker, Operation) else write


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
