"""A parameter's family: all the state that exists because of it, whichever pass added which.

It is found from dataflow and `initial_from`, never from names, in a whole, a lowered or a pipelined program.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple

from xdsl.dialects import func
from xdsl.ir import Block, OpResult, SSAValue

from ..dialects.define.definition import pd
from ..dialects.define.dims import flatten
from ..dialects.interface import Variable, interface, is_state, named_ops, variables_of
from ..dialects.ir.control_flow import WhileOp, YieldOp
from ..dialects.ir.operation import DefinedOp, is_op
from ..dialects.ir.program import filter_kinds, ops_in
from ..dialects.ir.xdsl_internals import operands_of
from ..dialects.types import is_float, meta_of_type, product
from .dataflow import data_read
from .training_step import TrainingStep, is_grad_op, is_update, params_and_grads, source_of


class Kind(Enum):
    PARAMETER = "parameter"
    TIED_COPY = "tied copy"
    MASTER = "master copy"
    OPTIMIZER_STATE = "optimizer state"
    MERGED_GRADIENT = "merged gradient"


class Member(NamedTuple):
    variable: Variable
    kind: Kind
    operand: str = ""
    """As which operand an optimizer reads it, such as `moment1`; empty if none does."""


@dataclass
class Family:
    parameter: Variable
    members: dict[str, Member] = field(default_factory=dict)
    """By name, the parameter among them. A tied copy brings optimizer state of its own."""

    def of_kind(self, kind: Kind) -> list[Variable]:
        return [member.variable for member in self.members.values() if member.kind is kind]


def state_operands(update: DefinedOp, index: int = 0) -> dict[str, str]:
    """The name of the state behind each of an optimizer op's operands, for its `index`-th parameter.

    The gradient is left out, and so is what steers all updates alike: the learning rate and the flag to skip.
    """
    overwritten = update.DEFINITION.overwrites.values()
    found: dict[str, str] = {}
    for operand, entry in update.call.named(operands_of(update)).items():
        if not entry or (operand in ("grad", "grads", "learning_rate", "skip_update") and operand not in overwritten):
            continue
        values = entry if isinstance(entry, list) else [entry]
        value = values[index] if len(values) > 1 else values[0]
        if (name := _nearest_state(value)) is not None:
            found[_singular(operand) if isinstance(entry, list) else operand] = name
    return found


def _singular(operand: str) -> str:
    """`fused_adam` calls its lists `params` and `moments1`."""
    return operand.replace("moments", "moment").removesuffix("s")


def families(function: func.FuncOp) -> dict[str, Family]:
    """By the parameter's name. State that belongs to no one parameter, such as the loss scale, is in none."""
    named = named_ops(function)
    state = variables_of(named.state)
    model_state = _state_read_by_backward(function.body.block)
    found: dict[str, Family] = {}

    def add(parameter: str, member: Member) -> None:
        if parameter not in found:
            found[parameter] = Family(state[parameter], {parameter: Member(state[parameter], Kind.PARAMETER)})
        found[parameter].members[member.variable.name] = member

    def kind_of_weight(name: str) -> Kind:
        if _original(name, state) == name:
            return Kind.PARAMETER
        return Kind.TIED_COPY if name in model_state else Kind.MASTER

    for name, variable in state.items():
        original = _original(name, state)
        if is_op(state[original].op, pd.parameter):
            add(original, Member(variable, kind_of_weight(name)))

    zeroed = {name for name in named.writes if name in state and _starts_as_zeros(state[name])}
    for operands, gradient in _updates(function.body.block):
        if "param" not in operands:
            continue
        parameter = _original(operands["param"], state)
        for operand, name in operands.items():
            if operand == "param":
                add(parameter, Member(state[name], kind_of_weight(name), operand))
            elif name in named.writes:
                kind = Kind.MASTER if operand == "master_param" else Kind.OPTIMIZER_STATE
                add(parameter, Member(state[name], kind, operand))
        merged = _nearest_state(gradient, zeroed.__contains__) if zeroed else None
        if merged is not None and state[merged].meta.shape == state[parameter].meta.shape:
            add(parameter, Member(state[merged], Kind.MERGED_GRADIENT, "grad"))

    # One power of beta may serve all parameters.
    family_count = Counter(name for family in found.values() for name in family.members)
    for family in found.values():
        family.members = {name: member for name, member in family.members.items() if family_count[name] == 1}
    return found


def copies(function: func.FuncOp) -> dict[str, str]:
    """Each master or tied copy that an optimizer keeps equal to other state, with the name of that state."""
    if not _may_hold_copies(function):
        return {}
    found: dict[str, str] = {}
    for parameter, family in families(function).items():
        for name, (variable, kind, operand) in family.members.items():
            if operand and kind in (Kind.MASTER, Kind.TIED_COPY):
                found[name] = parameter
            elif kind is Kind.OPTIMIZER_STATE and variable.is_added and variable.op["initial_from"] in family.members:
                found[name] = variable.op["initial_from"]
    return found


def _may_hold_copies(function: func.FuncOp) -> bool:
    """A quick test, since every run asks and few programs do."""
    variables = interface(function)
    if not variables.writes:
        return False
    if any(variable.is_added and variable.op["initial_from"] for variable in variables.state.values()):
        return True
    updates = filter_kinds(is_update, ops_in(function.body.block))
    operands = (item for op in updates for item in op.call.named(op.operands).items())
    return any(name.startswith("master_param") and entry for name, entry in operands)


def raw_gradients(step: TrainingStep, found: Mapping[str, Family]) -> dict[str, list[SSAValue]]:
    """By the parameter's name: what the backward pass leaves for the updates of its family."""
    parameter_of = {name: parameter for parameter, family in found.items() for name in family.members}
    gradients: dict[str, dict[SSAValue, None]] = {}
    for update in step.updates:
        source = source_of(update.param)
        if source is not None and source["name"] in parameter_of:
            gradients.setdefault(parameter_of[source["name"]], {})[update.raw_grad] = None
    return {parameter: list(own) for parameter, own in gradients.items()}


def learning_rates(function: func.FuncOp) -> list[str]:
    """The state from which the optimizers take their learning rates. None, if the program changes any itself."""
    updates = filter_kinds(is_update, ops_in(function.body.block))
    rates = {value for op in updates for value in flatten([op.call.named(op.operands).get("learning_rate")]) if value}
    names = {_nearest_state(rate) for rate in rates}
    if None in names or not names.isdisjoint(interface(function).writes):
        return []
    return sorted(map(str, names))


def _updates(block: Block) -> Iterator[tuple[dict[str, str], SSAValue]]:
    """For each parameter of each optimizer op, at any depth: its state operands and its gradient."""
    for op in filter_kinds(is_update, ops_in(block)):
        for index, (_, gradient) in enumerate(params_and_grads(op)):
            yield state_operands(op, index), gradient


def _original(name: str, state: Mapping[str, Variable]) -> str:
    """The state that this one starts as a copy of, through any number of copies."""
    seen: set[str] = set()
    while name not in seen and (source := state[name].op.call.attributes.get("initial_from")) and source in state:
        seen.add(name)
        name = source
    return name


def _starts_as_zeros(variable: Variable) -> bool:
    return variable.op.call.attributes.get("initial") == (0,) and is_float(variable.meta.dtype)


def _yielded_for(result: OpResult) -> list[SSAValue]:
    """What each region of its op yields for a result."""
    index = result.index + isinstance(result.op, WhileOp)  # a loop yields its condition first
    ends = (block.last_op for region in result.op.regions for block in region.blocks)
    return [end.operands[index] for end in ends if isinstance(end, YieldOp)]


def _state_read_by_backward(block: Block) -> set[str]:
    """The state that the gradients depend on. A tied copy is among it, and a master copy is not."""
    grad_ops = filter_kinds(lambda op: not op.regions and is_grad_op(op), ops_in(block))
    waiting = [value for op in grad_ops for value in operands_of(op)]
    seen: set[SSAValue] = set()
    found: set[str] = set()
    while waiting:
        value = waiting.pop()
        if value not in seen and isinstance(value, OpResult):
            seen.add(value)
            waiting += operands_of(value.op)
            if value.op.regions:
                waiting += _yielded_for(value)
            if isinstance(value.op, DefinedOp) and is_state(value.op):
                found.add(value.op["name"])
    return found


class _Item(NamedTuple):
    """Which of several tensors a search follows, while they travel together in a list or a bucket."""

    position: int
    length: int


def _nearest_state(start: SSAValue, is_wanted: Callable[[str], bool] = lambda name: True) -> str | None:
    """Search back, breadth first, for the state whose elements a value carries. The backward pass ends the search."""
    waiting: list[tuple[SSAValue, _Item | None]] = [(start, None)]
    seen = set(waiting)
    for value, item in waiting:
        if not isinstance(value, OpResult):
            continue
        op = value.op
        if not isinstance(op, DefinedOp):
            earlier = [(yielded, item) for yielded in _yielded_for(value)]
        elif is_state(op) and is_wanted(op["name"]):
            return op["name"]
        elif is_grad_op(op) or is_update(op):
            continue
        else:
            earlier = _carriers(op, value, item)
        waiting += [step for step in earlier if step not in seen]
        seen.update(earlier)
    return None


def _carriers(op: DefinedOp, result: OpResult, item: _Item | None) -> list[tuple[SSAValue, _Item | None]]:
    """The operands whose elements end up in a result."""
    if op.DEFINITION is pd.depend:
        return [(op.operands[0], item)]
    if op.DEFINITION.results[0].is_list and result.index < op.result_sizes[0]:
        item = _Item(result.index, op.result_sizes[0])
    takes_list = bool(op.DEFINITION.operands) and op.DEFINITION.operands[0].is_list
    if takes_list and item is not None and item.length == op.call.sizes[0]:
        return [(op.operands[item.position], None)]
    operands = data_read(op)
    # A factor such as that of clipping depends on all gradients, and carries none.
    tensors = [operand for operand in operands if not _is_one_number(operand)]
    return [(operand, item) for operand in tensors or operands]


def _is_one_number(value: SSAValue) -> bool:
    tensor = meta_of_type(value.type)
    return tensor is not None and product(tensor.shape) == 1
