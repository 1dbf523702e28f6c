"""The parts of a training step. Saved programs carry no roles, so they are inferred from dataflow."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import IntEnum
from functools import lru_cache
from typing import Any

from xdsl.dialects import func
from xdsl.ir import Block, Operation, OpResult, SSAValue

from ..dialects.caching import CACHE_SIZE
from ..dialects.define.call import Call
from ..dialects.define.definition import Op, dist, pd
from ..dialects.define.dims import flatten
from ..dialects.errors import PirkitError
from ..dialects.ir.control_flow import IfOp, yielded
from ..dialects.ir.dataflow import with_inner_ops
from ..dialects.ir.operation import DefinedOp, is_op
from ..dialects.ir.places import place
from ..dialects.ir.program import filter_kinds, of_kind, ops_of_block
from ..dialects.ir.xdsl_internals import operands_of
from ..dialects.types import is_float, meta_of, meta_of_type
from .dataflow import backward_slice, enclosing_op, forward_slice, producers

UPDATING = "updating_step"
"""Marks the `if` in which gradient merge updates."""
RECOMPUTED = "bwd_recompute_id"
"""Marks the copy of a forward op that the backward pass runs."""
LOSS_SCALE, GOOD_STEPS, BAD_STEPS = "loss_scaling", "num_good_steps", "num_bad_steps"
"""The state of dynamic loss scaling."""


class Role(IntEnum):
    """Paddle's `op_role` numbers."""

    FORWARD = 0
    BACKWARD = 1
    OPTIMIZE = 2


Roles = dict[Operation, Role]
Producers = dict[Operation, list[Operation]]
"""For each op of a block, in order."""


@dataclass(frozen=True)
class Update:
    """One parameter's part in an optimizer op."""

    op: DefinedOp
    param: SSAValue
    grad: SSAValue
    raw_grad: SSAValue
    """The gradient as the backward pass leaves it: before clipping, unscaling or decay."""


@dataclass(frozen=True)
class TrainingStep:
    block: Block
    roles: Roles
    """For each op of the function's own block, in order. An op that no gradient feeds, such as a constant or
    recomputed work, has the earliest role of its readers."""
    updates: list[Update]
    seeds: list[DefinedOp]
    """The ops that start the backward pass: a `full_like` of the loss, or a `full`."""
    gradient_ops: frozenset[Operation]
    """The backward ops that a gradient feeds. The others make constants, or recompute."""

    def role_of(self, op: Operation) -> Role | None:
        """Also of an op in a region. None for an op that is newer than this analysis."""
        outermost = enclosing_op(op, self.block)
        return None if outermost is None else self.roles.get(outermost)

    def is_gradient(self, value: SSAValue) -> bool:
        tensor = meta_of_type(value.type)
        return value.owner in self.gradient_ops and tensor is not None and is_float(tensor.dtype)


def is_update(op: Operation) -> bool:
    return isinstance(op, DefinedOp) and op.DEFINITION.in_place is True and _takes_gradients(op.DEFINITION)


@lru_cache(maxsize=1 << 8)
def _takes_gradients(definition: Op) -> bool:
    return any(spec.name in ("grad", "grads") for spec in definition.operands)


def is_fused_update(op: Operation) -> bool:
    return isinstance(op, DefinedOp) and op.DEFINITION.is_fused and is_update(op)


def params_and_grads(update: DefinedOp) -> list[tuple[SSAValue, SSAValue]]:
    """An optimizer op takes one of each, or two lists."""
    named = update.call.named(operands_of(update))
    params = named.get("param") or named["params"]
    grads = named.get("grad") or named["grads"]
    return list(zip(flatten([params]), flatten([grads])))


def is_grad_op(op: Operation) -> bool:
    """Whether it is one, or holds one in a region."""
    if op.regions:
        return any(is_grad_op(inner) for region in op.regions for block in region.blocks for inner in block.ops)
    return op.name.endswith("_grad") or op.name == "pd_op.fused_dconv_drelu_dbn"


@lru_cache(maxsize=CACHE_SIZE)
def gradient_positions(call: Call) -> tuple[int, ...]:
    """Of the operands that are named as gradients."""
    positions = call.named(range(call.operand_count))
    return tuple(flatten([entry for name, entry in positions.items() if name.endswith("_grad") and entry is not None]))


def _finishes_gradient(op: Operation) -> bool:
    """Ops that finish a gradient without being grad ops: sums of its parts, collectives, and changes of shape."""
    if op.name.startswith("dist."):
        return not is_op(op, dist.shard_tensor)
    return is_op(op, pd.add_n, pd.concat, pd.split, pd.reshape, pd.transpose, pd.stack)


def _origins(gradient: SSAValue) -> list[Any]:
    """What makes a value, looking through scales, casts and the branches of an `if`."""
    maker = gradient.owner
    if isinstance(gradient, OpResult) and isinstance(maker, IfOp):
        return [origin for region in maker.regions for origin in _origins(yielded(region)[gradient.index])]
    if isinstance(maker, Operation) and is_op(maker, pd.scale, pd.cast, pd.multiply, pd.assign):
        return _origins(maker.operands[0])
    return [maker]


def _seeds(block: Block, grad_ops: Iterable[Operation]) -> list[DefinedOp]:
    """The constants other than 0 that reach a grad op as a gradient, at most scaled or cast.

    That op may be in a region, as when the loss is made by an `if`.
    """
    found: dict[DefinedOp, None] = {}
    for op in (inner for outer in grad_ops for inner in with_inner_ops(outer)):
        if not isinstance(op, DefinedOp) or not is_grad_op(op):
            continue
        for index in gradient_positions(op.call):
            for maker in _origins(operands_of(op)[index]):
                if is_op(maker, pd.full_like, pd.full) and maker["value"] != 0 and maker.parent is block:
                    found[maker] = None
    return list(found)


def _roles_of_gradient_readers(producers_of: Producers, fed: set[Operation], grad_ops: list[Operation]) -> Roles:
    """An op that a gradient feeds is backward if it leads to a grad op or to one that finishes a gradient."""
    leading_to_grad_ops = backward_slice(grad_ops, fed.__contains__, producers_of.__getitem__)
    in_order = list(filter(fed.__contains__, producers_of))

    carrying = set(leading_to_grad_ops)  # the ops whose results are still gradients, or terms of one
    finishing: list[Operation] = []
    for op in in_order:
        if op in carrying or not carrying.issuperset(fed.intersection(producers_of[op])):
            continue
        others = [producer for producer in producers_of[op] if producer not in fed]
        adds_decay = is_op(op, pd.add_n) and not all(is_op(other, pd.full, pd.full_like) for other in others)
        if _finishes_gradient(op) and not adds_decay:
            finishing.append(op)
            carrying.add(op)
        elif is_op(op, pd.cast, pd.scale, pd.assign):  # each is its own gradient, but may as well begin the update
            carrying.add(op)
    backward = leading_to_grad_ops | backward_slice(finishing, fed.__contains__, producers_of.__getitem__)
    return dict.fromkeys(in_order, Role.OPTIMIZE) | dict.fromkeys(backward, Role.BACKWARD)


def _require_by(role: Role, ops: Iterable[Operation], earliest: Roles) -> None:
    for op in ops:
        if role < earliest.setdefault(op, role):
            earliest[op] = role


def _optimizers_own_writes(producers_of: Producers, known: Roles) -> list[Operation]:
    """The stores of state that no gradient feeds and only the updates depend on, such as Adamax's power of beta."""
    store_of = {op["name"]: op for op in of_kind(producers_of, pd.write_back) if op not in known}
    if not store_of:
        return []
    earliest: Roles = {}
    for op in reversed(producers_of):
        is_result = not op.results and not is_op(op, pd.write_back)
        role = known.get(op, Role.FORWARD if is_result else earliest.get(op))
        if role is not None:
            _require_by(role, producers_of[op], earliest)
    reads = (op for op, role in earliest.items() if role is Role.OPTIMIZE and is_op(op, pd.data, pd.parameter))
    return [store_of[op["name"]] for op in reads if isinstance(op, DefinedOp) and op["name"] in store_of]


def _roles(producers_of: Producers, grad_ops: list[Operation], seeds: list[DefinedOp], known: Roles) -> Roles:
    """An op whose role is not `known` has the earliest role of its readers."""
    known = known | dict.fromkeys(_optimizers_own_writes(producers_of, known), Role.OPTIMIZE)
    earliest: Roles = {}
    if not any(is_op(op, pd.fetch) for op in reversed(producers_of)):
        # Nothing keeps the loss, so the forward pass is known only by what it saves for the grad ops.
        saved = (producer for op in grad_ops for producer in producers_of[op])
        earliest = {op: Role.FORWARD for op in saved if RECOMPUTED not in op.attributes}
    for seed in seeds:
        earliest.update(dict.fromkeys(producers_of[seed], Role.FORWARD))

    roles = dict.fromkeys(producers_of, Role.FORWARD)
    role = Role.FORWARD
    for op, earlier in reversed(producers_of.items()):
        if op in known:
            role = known[op]
        elif op.results or not is_op(op, dist.expect_equal_sizes):  # a check goes with the op that follows it
            role = earliest.get(op, roles[op])
        roles[op] = role
        _require_by(role, earlier, earliest)
    return roles


def _elementwise_operands(op: DefinedOp, result: OpResult) -> list[SSAValue]:
    """The operands that a result is an element-wise function of. In an op on lists, that is its own item."""
    operands, call, shape = operands_of(op), op.call, meta_of(result).shape
    same_shape = [index for index, tensor in enumerate(call.metas) if tensor.shape == shape]
    if op.DEFINITION.results[0].is_list and result.index in same_shape:
        return [operands[result.index]]
    relation = call.relation
    aligned = [index for index in same_shape if relation and relation.operands[index] == relation.results[result.index]]
    return [operands[index] for index in aligned or same_shape]


def source_of(value: SSAValue) -> DefinedOp | None:
    """The input or state that a value is, under any annotations."""
    while isinstance(op := value.owner, DefinedOp):
        if op.DEFINITION is pd.data or op.DEFINITION is pd.parameter:
            return op
        if op.DEFINITION is not dist.shard_tensor and op.DEFINITION is not dist.reshard:
            break
        (value,) = operands_of(op)
    return None


def _raw_gradient(gradient: SSAValue, roles: Roles) -> SSAValue:
    """Search back from the update, through values of the gradient's shape, for one that the backward pass made."""
    waiting = [gradient]
    for value in waiting:
        if not isinstance(value, OpResult):
            continue
        role = roles.get(value.op)
        if role is Role.BACKWARD:
            return value
        if role is Role.OPTIMIZE and isinstance(value.op, DefinedOp):
            waiting += [operand for operand in _elementwise_operands(value.op, value) if operand not in waiting]
    return gradient


def _dataflow_roles(block: Block) -> tuple[Roles, Roles, list[DefinedOp]]:
    """Those of all ops, those of the ops that a gradient feeds, and the seeds."""
    producers_of = {op: producers(op) for op in ops_of_block(block)}
    grad_ops = filter_kinds(is_grad_op, producers_of)
    seeds = _seeds(block, grad_ops)
    updates = filter_kinds(is_update, producers_of)
    fed = forward_slice(block, [*seeds, *grad_ops, *updates], producers_of.__getitem__)
    of_gradient_readers = _roles_of_gradient_readers(producers_of, fed, grad_ops)
    return _roles(producers_of, grad_ops, seeds, of_gradient_readers), of_gradient_readers, seeds


def roles_of(function: func.FuncOp) -> Roles:
    """As `analyse`, for those who need no more of it."""
    return _dataflow_roles(function.body.block)[0]


def analyse(function: func.FuncOp) -> TrainingStep:
    """Of any program: one that does not train has only forward ops."""
    block = function.body.block
    roles, of_gradient_readers, seeds = _dataflow_roles(block)
    updates: list[Update] = []
    for op in filter_kinds(is_update, of_gradient_readers):
        updates += [Update(op, param, grad, _raw_gradient(grad, roles)) for param, grad in params_and_grads(op)]
    gradient_ops = frozenset(op for op, role in of_gradient_readers.items() if role is Role.BACKWARD)
    return TrainingStep(block, roles, updates, seeds, gradient_ops)


def merges_gradients(function: func.FuncOp) -> bool:
    return any(UPDATING in op.attributes for op in ops_of_block(function.body.block))


def refuse_merged(function: func.FuncOp, user: str) -> None:
    """For a pass, named `user`, that must find the updates beside the backward pass."""
    if merges_gradients(function):
        raise PirkitError(f"{place(function)}: {user} must run before auto-parallel-gradient-merge-pass")


def expect_updates(function: func.FuncOp, step: TrainingStep, user: str) -> None:
    """For a pass, named `user`, that has no meaning without an optimizer."""
    if not step.updates:
        raise PirkitError(f"{place(function)}: {user} needs a training step, but the program has no optimizer op")


def training_step(function: func.FuncOp, user: str) -> TrainingStep:
    """With its updates beside the backward pass, as the pass named `user` needs them."""
    refuse_merged(function, user)
    step = analyse(function)
    expect_updates(function, step, user)
    return step
