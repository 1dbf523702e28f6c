"""Values that are the same in every run, and how they become state that is computed once."""

import hashlib
from collections.abc import Container, Iterable
from functools import cached_property

from xdsl.dialects import func
from xdsl.ir import Operation, SSAValue

from ..dialects.define.definition import pd
from ..dialects.derivation import derivation_text, is_foldable
from ..dialects.dist.program import is_local
from ..dialects.errors import PirkitError
from ..dialects.interface import interface, is_state, remember_saved_state
from ..dialects.ir.builder import Builder
from ..dialects.ir.operation import DefinedOp
from ..dialects.ir.places import describe
from ..dialects.ir.program import ops_in
from ..dialects.ir.xdsl_internals import operands_of
from ..dialects.types import meta_of, meta_of_type, product
from .dataflow import backward_slice
from .dead_code import erase_unused

_FEW_ELEMENTS = 1 << 20
"""A folded tensor may have this many, or as many as the state that it comes from."""


def function_around(op: Operation | None) -> func.FuncOp | None:
    while op is not None and not isinstance(op, func.FuncOp):
        op = op.parent_op()
    return op


class Weights:
    """`value in weights` if it depends only on constants and on state that the function never writes.

    Answers are worked out on demand, for new values too. A lowered program has none, for its ranks hold shards.
    """

    def __init__(self, function: func.FuncOp | None) -> None:
        self._function = None if function is None or is_local(function) else function
        self._known: dict[object, bool] = {}

    @cached_property
    def _written(self) -> Container[str]:
        return interface(self._function).writes if self._function else ()

    def __contains__(self, value: SSAValue) -> bool:
        if self._function is None or meta_of_type(value.type) is None:
            return False
        waiting = [value.owner]
        while waiting:
            op = waiting[-1]
            if op in self._known:
                waiting.pop()
            elif not isinstance(op, DefinedOp):
                self._known[op] = False
            elif is_state(op):
                self._known[op] = op["name"] not in self._written and meta_of(op.results[0]).is_static
            elif not is_foldable(op):
                self._known[op] = False
            elif unknown := [operand.owner for operand in op.operands if operand.owner not in self._known]:
                waiting += unknown
            else:
                self._known[op] = all(self._known[operand.owner] for operand in op.operands)
        return self._known[value.owner]


def constant_values(function: func.FuncOp) -> set[SSAValue]:
    """The values, at any depth, that depend only on constants and on state that the program never writes.

    A lowered program has none, because its ranks hold different shards.
    """
    weights = Weights(function)
    return {value for op in ops_in(function.body.block) for value in op.results if value in weights}


def fold_constants(function: func.FuncOp, among: Container[Operation] | None = None) -> int:
    """Let state stand for the ops, or those `among` some, that read only weights. Gives how many ops that was.

    An op without operands stays, as does one that blows its operands up, such as a large `expand`.
    """
    weights = Weights(function)
    folded: set[Operation] = set()
    values: list[SSAValue] = []
    for op in reversed(list(ops_in(function.body.block))):
        is_chosen = among is None or op in among
        if not is_chosen or not operands_of(op) or not any(value in weights for value in op.results):
            continue
        read = [value for value in op.results if any(use.operation not in folded for use in value.uses)]
        if not any(_is_blown_up(value, op) for value in read):
            folded.add(op)
            values += read
    if values:
        derive_state(function, reversed(values))
    return len(folded) if values else 0


def _is_blown_up(value: SSAValue, maker: Operation) -> bool:
    count = product(meta_of(value).shape)
    if count <= _FEW_ELEMENTS:
        return False
    sources = filter(is_state, backward_slice([maker], producers_of=_makers))
    return count > sum(product(meta_of(op.results[0]).shape) for op in sources)


def derive_state(function: func.FuncOp, values: Iterable[SSAValue]) -> list[SSAValue]:
    """Replace each of these `constant_values` by state that is computed once, when the weights are loaded.

    The ops and the state that are then unread leave the program, which still takes its original weights.
    Gives what stands for each value now. Each call walks the program, so hand over many values at once.
    """
    values, constant = list(values), Weights(function)
    order = {op: index for index, op in enumerate(ops_in(function.body.block))}
    slices: dict[SSAValue, list[DefinedOp]] = {}
    for value in values:
        maker = value.owner
        if value not in constant or not isinstance(maker, Operation):
            where = describe(maker if isinstance(maker, Operation) else function)
            raise PirkitError(f"{where}: it cannot become state, since it depends on more than weights and constants")
        if not is_state(maker):
            needed = sorted(backward_slice([maker], producers_of=_makers), key=order.__getitem__)
            slices[value] = [op for op in needed if isinstance(op, DefinedOp)]
    if not slices:
        return values

    remember_saved_state(function)
    held = {name: variable.value for name, variable in interface(function).state.items()}
    derived: dict[SSAValue, SSAValue] = {}
    for value, ops in slices.items():
        text = derivation_text(ops, value)
        name = _name_of(ops, meta_of(value).shape, text)
        if name not in held:
            with Builder(function.body.block.first_op) as builder:
                builder.attributes = {}
                tensor = meta_of(value)
                made = pd.data(name=name, shape=tensor.shape, dtype=tensor.dtype, persistable=True, derivation=text)
            held[name] = made.value
        derived[value] = held[name]
    for value, state in derived.items():
        value.replace_all_uses_with(state)
    folded = {op for ops in slices.values() for op in ops}
    erase_unused(sorted(folded, key=order.__getitem__))
    return [derived.get(value, value) for value in values]


def _makers(op: Operation) -> list[Operation]:
    """In any block: a constant within a loop may be made from weights outside it."""
    return [value.owner for value in op.operands if isinstance(value.owner, Operation)]


def _name_of(ops: list[DefinedOp], shape: tuple[int, ...], derivation: str) -> str:
    """After the source that is nearest in size. The digest keeps two programs from meaning two things by one name."""
    sources = [op for op in ops if is_state(op)]
    nearest = min(sources, key=lambda op: abs(product(op["shape"]) - product(shape)), default=None)
    stem = nearest["name"].partition("@FOLDED")[0] if nearest else "constant"
    return f"{stem}@FOLDED_{hashlib.sha256(derivation.encode()).hexdigest()[:10]}"
