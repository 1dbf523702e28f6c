"""The parts of a training step. Saved programs carry no roles, so they are inferred from dataflow."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import IntEnum

from xdsl.dialects import func
from xdsl.ir import Block, Operation, SSAValue

from ..dialects.define.definition import dist, pd
from ..dialects.define.dims import flatten
from ..dialects.errors import PirkitError
from ..dialects.ir.operation import DefinedOp, is_op
from ..dialects.ir.places import place
from ..dialects.types import meta_of
from .dataflow import enclosing_op, producers


class Role(IntEnum):
    """Paddle's `op_role` numbers."""

    FORWARD = 0
    BACKWARD = 1
    OPTIMIZE = 2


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
    roles: dict[Operation, Role]
    """For each op of the function's own block, in order. An op that no gradient feeds, such as a constant or
    recomputed work, has the earliest role of its readers."""
    updates: list[Update]
    seeds: list[DefinedOp]
    """The ops that start the backward pass: a `full_like` of the loss, or a `full`."""

    def role_of(self, op: Operation) -> Role | None:
        """Also of an op in a region. None for an op that is newer than this analysis."""
        outermost = enclosing_op(op, self.block)
        return None if outermost is None else self.roles.get(outermost)


def is_update(op: Operation) -> bool:
    if not isinstance(op, DefinedOp) or op.DEFINITION.in_place is not True:
        return False
    return any(spec.name in ("grad", "grads") for spec in op.DEFINITION.operands)


def is_fused_update(op: Operation) -> bool:
    return isinstance(op, DefinedOp) and op.DEFINITION.is_fused and is_update(op)


def is_grad_op(op: Operation) -> bool:
    names = (inner.name for inner in (op.walk() if op.regions else [op]))
    return any(name.endswith("_grad") or name == "pd_op.fused_dconv_drelu_dbn" for name in names)


def _gathers_gradient(op: Operation) -> bool:
    """Ops that finish a gradient without being grad ops: sums of its parts, collectives, and changes of shape."""
    shaping = (pd.add_n, pd.concat, pd.split, pd.reshape, pd.transpose, pd.stack)
    return is_op(op, *shaping) or (op.name.startswith("dist.") and not is_op(op, dist.shard_tensor))


def _seeds(ops: Iterable[Operation]) -> Iterator[DefinedOp]:
    for op in (op for op in ops if isinstance(op, DefinedOp) and is_grad_op(op)):
        named = op.call.named(op.operands)
        for value in flatten(entry for name, entry in named.items() if name.endswith("_grad") and entry):
            while is_op(value.owner, pd.scale, pd.cast, pd.multiply):
                value = value.owner.operands[0]
            if is_op(value.owner, pd.full_like, pd.full) and value.owner["value"] != 0:
                yield value.owner


def _optimizers_own_writes(above: dict[Operation, list[Operation]], fed: dict[Operation, Role]) -> list[Operation]:
    """The stores of state that no gradient feeds and only the updates depend on, such as Adamax's power of beta."""
    writes = {
        op["name"]: op for op in above if isinstance(op, DefinedOp) and is_op(op, pd.write_back) and op not in fed
    }
    earliest: dict[Operation, Role] = {}
    for op in reversed(above) if writes else ():
        is_result = not op.results and not is_op(op, pd.write_back)
        role = fed.get(op, Role.FORWARD if is_result else earliest.get(op))
        if role is not None:
            earliest.update((producer, min(earliest.get(producer, role), role)) for producer in above[op])
    ports = (op for op, role in earliest.items() if role is Role.OPTIMIZE and is_op(op, pd.data, pd.parameter))
    return [writes[op["name"]] for op in ports if isinstance(op, DefinedOp) and op["name"] in writes]


def _roles(block: Block, seeds: list[DefinedOp]) -> dict[Operation, Role]:
    ops, above = list(block.ops), {op: list(producers(op)) for op in block.ops}
    fed = set[Operation](seeds)
    for op in ops:
        if is_grad_op(op) or is_update(op) or any(p in fed for p in above[op]):
            fed.add(op)
    needed: set[Operation] = set()
    for op in reversed(ops):
        if op in fed and (op in needed or is_grad_op(op)):
            needed.update([op, *above[op]])
    roles: dict[Operation, Role] = {}
    for op in (op for op in ops if op in fed):
        from_backward = all(roles.get(p, Role.BACKWARD) is Role.BACKWARD for p in above[op])
        is_backward = op in needed or (from_backward and _gathers_gradient(op))
        roles[op] = Role.BACKWARD if is_backward else Role.OPTIMIZE
    roles |= dict.fromkeys(_optimizers_own_writes(above, roles), Role.OPTIMIZE)
    asked: dict[Operation, Role] = {}
    if not any(is_op(op, pd.fetch) for op in ops):
        # Nothing keeps the loss, so the forward pass is known only by what it saves for the grad ops.
        saved = (producer for op in ops if is_grad_op(op) for producer in above[op])
        asked = {op: Role.FORWARD for op in saved if "bwd_recompute_id" not in op.attributes}
    for op in reversed(ops):
        role = roles.setdefault(op, asked.get(op, Role.FORWARD))
        for producer in above[op]:
            asked[producer] = min(asked.get(producer, role), Role.FORWARD if op in seeds else role)
    return {op: roles[op] for op in ops}


def _alike(op: DefinedOp, result: SSAValue) -> list[SSAValue]:
    """The operands that a result is an element-wise function of. In an op on lists, that is its own item."""
    relation, shape = op.call.relation, meta_of(result).shape
    found = [index for index, operand in enumerate(op.operands) if meta_of(operand).shape == shape]
    position = list(op.results).index(result)  # pyright: ignore[reportArgumentType]
    if op.DEFINITION.results[0].is_list and position in found:
        return [op.operands[position]]
    joined = [index for index in found if relation and relation.operands[index] == relation.results[position]]
    return [op.operands[index] for index in joined or found]


def source_of(value: SSAValue) -> DefinedOp | None:
    """The input or state that a value is, under any annotations."""
    while isinstance(value.owner, Operation) and is_op(value.owner, dist.shard_tensor, dist.reshard):
        value = value.owner.operands[0]
    return value.owner if isinstance(value.owner, DefinedOp) and is_op(value.owner, pd.data, pd.parameter) else None


def _raw(gradient: SSAValue, roles: dict[Operation, Role]) -> SSAValue:
    """Search back from the update, through values of the gradient's shape, for one that the backward pass made."""
    waiting = [gradient]
    for value in waiting:
        owner = value.owner
        if isinstance(owner, Operation) and roles.get(owner) is Role.BACKWARD:
            return value
        if isinstance(owner, DefinedOp) and roles.get(owner) is Role.OPTIMIZE:
            waiting += [operand for operand in _alike(owner, value) if operand not in waiting]
    return gradient


def analyse(function: func.FuncOp) -> TrainingStep:
    block = function.body.block
    seeds = list(dict.fromkeys(_seeds(block.ops)))
    roles, updates = _roles(block, seeds), list[Update]()
    for op in (op for op in roles if isinstance(op, DefinedOp) and is_update(op)):
        named = op.call.named(op.operands)
        params, grads = (flatten([named.get(name) or named[f"{name}s"]]) for name in ("param", "grad"))
        updates += [Update(op, param, grad, _raw(grad, roles)) for param, grad in zip(params, grads)]
    return TrainingStep(block, roles, updates, seeds)


def training_step(function: func.FuncOp, user: str) -> TrainingStep:
    """For a pass, named `user`, that has no meaning without an optimizer."""
    step = analyse(function)
    if not step.updates:
        raise PirkitError(f"{place(function)}: {user} needs a training step, but the program has no optimizer op")
    return step
