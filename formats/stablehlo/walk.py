"""Trace a block of ops, for all ranks at once."""

from collections import ChainMap
from collections.abc import Hashable, Iterator, MutableMapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from xdsl.ir import Block, Operation, SSAValue

from ...analysis.stacks import is_idle_stack_op
from ...dialects.define.context import KernelContext, enter_context
from ...dialects.define.definition import dist, pd
from ...dialects.define.kinds import python_value
from ...dialects.dist.ops import COLLECTIVES
from ...dialects.dist.placement import Mesh
from ...dialects.dist.submeshes import is_transfer, sub_mesh_of
from ...dialects.errors import PirkitError, ShapeError
from ...dialects.ir.builder import LAYER_PATH, ON
from ...dialects.ir.control_flow import GroupOp, IfOp, WhileOp, YieldOp
from ...dialects.ir.opaque import OpaqueOp
from ...dialects.ir.operation import DefinedOp, is_op
from ...dialects.ir.places import describe
from ...dialects.types import meta_of_type, show_shape
from .arrays import Check, Staged, Untraceable, is_known
from .barriers import after
from .collectives import over_group
from .kernels import traced
from .values import Scope, Value, fact_of

Values = MutableMapping[SSAValue, Value]
_MOST_UNROLLED = 128


class CannotCompile(PirkitError):
    """An op has no form in StableHLO."""

    def __init__(self, op: Operation, reason: object) -> None:
        super().__init__(f"{describe(op)}: it cannot go to XLA: {reason}")
        self.op = op


@contextmanager
def _at(op: Operation) -> Iterator[None]:
    layer = op.attributes.get(LAYER_PATH)
    path = python_value(layer).strip("/") if layer is not None else ""
    try:
        with jax.named_scope(path) if path else nullcontext(), jax.named_scope(op.name):
            yield
    except (Untraceable, ShapeError) as error:
        raise CannotCompile(op, error) from error


def run_block(scope: Scope, block: Block, values: Values, arguments: Sequence[Value] = ()) -> list[Value]:
    """What the block yields."""
    own = ChainMap(dict[SSAValue, Value](zip(block.args, arguments)), values)
    *ops, end = block.ops
    run_ops(scope, ops, own)
    return [own.get(value, Value({})) for value in end.operands] if isinstance(end, YieldOp) else []


def run_ops(scope: Scope, ops: Sequence[Operation], values: Values) -> None:
    """Where the ranks part ways, each class runs on by itself, up to an op for which it needs another."""
    index = 0
    while index < len(ops):
        op = ops[index]
        if is_op(op, pd.data, pd.parameter, pd.fetch, pd.write_back) or is_idle_stack_op(op):
            index += 1
            continue
        with _at(op):
            classes = _run_or_part(scope, op, values)
        if classes is None:
            index += 1
            continue
        class_of = {rank: number for number, ranks in enumerate(classes) for rank in ranks}
        end = next((end for end in range(index, len(ops)) if _crosses(scope, ops[end], class_of)), len(ops))
        if end == index:
            raise CannotCompile(op, "only some ranks of a group would run it")
        values.update(scope.switch(classes, partial(_run_apart, ops[index:end], values)))
        index = end


def _run_apart(ops: Sequence[Operation], values: Values, scope: Scope) -> dict[SSAValue, Value]:
    made: dict[SSAValue, Value] = {}
    run_ops(scope, ops, ChainMap(made, values))
    within = {inner for op in ops if not is_op(op, pd.fetch, pd.write_back) for inner in op.walk()}
    return {key: value for key, value in made.items() if any(use.operation not in within for use in key.uses)}


def _communicates(op: Operation) -> bool:
    return isinstance(op, DefinedOp) and (op.DEFINITION in COLLECTIVES or is_transfer(op))


def _crosses(scope: Scope, op: Operation, class_of: dict[int, int]) -> bool:
    groups: set[Mesh] = {inner["over"] for inner in op.walk() if isinstance(inner, DefinedOp) and _communicates(inner)}
    return any(
        class_of.get(scope.mesh.group(rank, over)[0]) != class_of[rank] for over in groups for rank in scope.ranks
    )


def _run_or_part(scope: Scope, op: Operation, values: Values) -> list[list[int]] | None:
    """Run an op, or else give the classes of ranks that would each run it in one way."""
    if ON in op.attributes:
        classes = scope.classes(lambda rank: sub_mesh_of(op).holds(scope.coordinates(rank)))
        if len(classes) > 1:
            return classes
        if not sub_mesh_of(op).holds(scope.coordinates(scope.ranks[0])):
            return None
    if not isinstance(op, DefinedOp):
        results = _run_regions(scope, op, values)
    elif op.DEFINITION is pd.depend:
        results = [after(values[op.operands[0]], [values[x] for x in op.operands[1:] if x in values])]
    elif is_op(op, dist.wait):
        results = [values[op.operands[0]]]
    elif isinstance(op.call.attributes.get("over"), Mesh):
        operands = [values[value] for value in op.operands]
        if _gathers_again(op):
            operands = [after(operands[0], _latest(op, values))]
        results = over_group(scope, op.call, operands)
    else:
        operands = [values[value] for value in op.operands]
        results = _constants(scope, op, operands)
        if results is None:
            classes = scope.classes(partial(_what_matters, op, operands))
            if len(classes) > 1:
                return classes
            arrays = [_operand(scope, op, index, x) for index, x in enumerate(operands)]
            results = [None if x is None else scope.value(x) for x in _compute(scope, op, arrays)]
    values.update((key, value) for key, value in zip(op.results, results) if value is not None)
    return None


def _gathers_again(op: Operation) -> bool:
    """As FSDP does for each pass. XLA would gather once, and keep the whole parameter in between."""
    return is_op(op, dist.all_gather) and sum(is_op(use.operation, dist.all_gather) for use in op.operands[0].uses) > 1


def _latest(op: Operation, values: Values) -> list[Value]:
    """The nearest result before an op that ranks compute by themselves."""
    earlier = op.prev_op
    while earlier is not None:
        made = [values[key] for key in earlier.results if key in values and key.first_use]
        if earlier.operands and not _communicates(earlier) and made and made[0].array is not None:
            return made[:1]
        earlier = earlier.prev_op
    return []


def _operand(scope: Scope, op: DefinedOp, index: int, value: Value) -> Any:
    if index in op.call.shape_only:  # the tensor is not kept for this op
        return jnp.zeros(value.facts[scope.ranks[0]].shape, value.dtype)
    return scope.array(value)


def _what_matters(op: DefinedOp, operands: Sequence[Value], rank: int) -> Hashable:
    """Shapes, and the attributes that operands supply. A random op's offset need not be a constant."""
    fed = op.call.fed(operands)
    if not op.DEFINITION.is_fused:
        fed.pop("offset", None)
    return *(x.facts[rank].tensor for x in operands), *(x.facts[rank] for own in fed.values() for x in own)


def _compute(scope: Scope, op: DefinedOp, operands: Sequence[Any]) -> list[Any]:
    declared = [meta_of_type(value.type) for value in op.results]
    checks: list[Check] = []
    enter_context(KernelContext(moment=tuple(map(Staged, scope.moment))))  # pyright: ignore[reportArgumentType]
    results = traced(op.call, operands, [tensor and tensor.dtype for tensor in declared], checks)
    for is_bad, text in checks:
        scope.check(is_bad, f"{describe(op)}: {text}")
    for tensor, x in zip(declared, results, strict=True):
        if tensor is not None and (x is None or not tensor.admits(x.shape, x.dtype)):
            raise ShapeError(f"a result is declared {tensor}, but is {'absent' if x is None else show_shape(x.shape)}")
    return results


def _constants(scope: Scope, op: DefinedOp, operands: Sequence[Value]) -> list[Value | None] | None:
    """Arithmetic on sizes is done here, for each rank, and needs no switch."""
    shape_only = op.call.shape_only
    is_known_here = all(index in shape_only or x.on(scope.ranks).is_constant for index, x in enumerate(operands))
    classes = scope.classes(lambda rank: tuple(x.facts[rank] for x in operands)) if is_known_here else []
    if len(classes) < 2:
        return None
    results: list[dict[int, Any]] = [{} for _ in op.results]
    for ranks in classes:
        inner = replace(scope, ranks=ranks)
        arrays = [_operand(inner, op, index, x) for index, x in enumerate(operands)]
        for facts, x in zip(results, _compute(inner, op, arrays)):
            if x is not None and fact_of(x).numbers is None:
                return None
            facts.update({} if x is None else dict.fromkeys(ranks, fact_of(x)))
    return [Value(facts) if facts else None for facts in results]


def _run_regions(scope: Scope, op: Operation, values: Values) -> Sequence[Value | None]:
    if isinstance(op, GroupOp):
        return run_block(scope, op.body.block, values)
    if isinstance(op, WhileOp):
        return _run_loop(scope, op, values)
    if isinstance(op, IfOp):
        return _run_if(scope, op, values)
    if isinstance(op, OpaqueOp) and op.paddle_name == "pd_op.assert":
        reason = python_value(op.attributes["reason"]) if "reason" in op.attributes else ""
        holds = jnp.all(scope.array(values[op.operands[0]]))
        scope.check(~holds, f"{describe(op)}: {reason or 'the assertion does not hold'}")
        return []
    raise Untraceable("it works on a list of tensors, has an effect outside the program, or has no kernel")


def _condition(scope: Scope, value: Value) -> Any:
    condition = scope.array(value)
    if condition.size != 1:
        raise Untraceable(f"the condition has {condition.size} elements")
    return condition.reshape(())


def _run_if(scope: Scope, op: IfOp, values: Values) -> Sequence[Value | None]:
    condition = _condition(scope, values[op.condition])
    if is_known(condition):
        return run_block(scope, (op.then_region if condition else op.else_region).block, values)

    def arm(block: Block, inner: Scope) -> dict[int, Value]:
        results = run_block(inner, block, values)
        return {index: value for index, value in enumerate(results) if op.results[index].first_use}

    arms = [(scope.ranks, partial(arm, region.block)) for region in (op.else_region, op.then_region)]
    results = scope.branch(condition.astype(np.int32), arms)
    return [results.get(index) for index in range(len(op.results))]


def _run_loop(scope: Scope, op: WhileOp, values: Values) -> Sequence[Value]:
    """A loop whose shapes change is unrolled for as long as its condition is known."""
    if not all(meta_of_type(value.type) for value in op.operands):
        raise Untraceable("it carries a list of tensors")
    carried = [values[value] for value in op.operands]
    for iteration in range(_MOST_UNROLLED):
        condition = _condition(scope, carried[0])
        if is_known(condition) and not condition:
            return carried[1:]
        try:
            return _while(scope, op, values, carried, iteration)
        except (Untraceable, CannotCompile):
            if not is_known(condition):
                raise
        inner = replace(scope, moment=(*scope.moment, np.uint64(iteration)))
        carried = run_block(inner, op.block, values, carried[1:])
        scope.fault = inner.fault
    raise Untraceable(f"its shapes still change after {_MOST_UNROLLED} iterations")


def _while(scope: Scope, op: WhileOp, values: Values, first: Sequence[Value], iteration: int) -> list[Value]:
    end = op.block.last_op
    assert end is not None
    first = [value.on(scope.ranks) for value in first]
    is_kept = [False, *(old is new for old, new in zip(op.block.args, end.operands[1:]))]

    def as_values(arrays: Sequence[Any]) -> list[Value]:
        return [old if kept else Value(old.unknown(), x) for old, kept, x in zip(first, is_kept, arrays)]

    def step(state: Any) -> Any:
        count, fault, arrays = state
        inner = replace(scope, fault=fault, moment=(*scope.moment, count))
        condition, *made = run_block(inner, op.block, values, as_values(arrays)[1:])
        for old, new in zip(first[1:], made):
            if old.unknown() != new.on(scope.ranks).unknown():
                sizes = f"from {show_shape(old.shape)} to {show_shape(new.shape)}"
                raise Untraceable(f"a value that it carries changes its shape, {sizes}")
        return count + 1, inner.fault, [_condition(inner, condition), *map(inner.array, made)]

    arrays = [_condition(scope, first[0]), *map(scope.array, first[1:])]
    _, scope.fault, arrays = lax.while_loop(
        lambda state: state[2][0], step, (np.uint64(iteration), scope.fault, arrays)
    )
    return as_values(arrays)[1:]
