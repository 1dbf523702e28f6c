"""State that a pass adds to a program."""

import hashlib
from collections.abc import Iterable

from xdsl.dialects import func
from xdsl.ir import Operation, SSAValue

from ..analysis.dataflow import backward_slice
from ..analysis.dead_code import erase_unused
from ..dialects.define.definition import pd
from ..dialects.derivation import derivation_text, is_foldable
from ..dialects.dist.program import is_local
from ..dialects.errors import PirkitError
from ..dialects.interface import interface, is_state, remember_saved_state
from ..dialects.ir.builder import Builder
from ..dialects.ir.operation import DefinedOp
from ..dialects.ir.places import describe
from ..dialects.ir.program import ops_in
from ..dialects.types import DYNAMIC, meta_of, meta_of_type, product


def add_state(function: func.FuncOp, name: str, like: SSAValue | None = None, **attributes: object) -> SSAValue:
    """New state, which carries its first value: `initial=[number]`, or `initial_from=` the state that it copies."""
    given = {"shape": meta_of(like).shape, "dtype": meta_of(like).dtype} if like else {}
    with Builder(function.body.block.first_op) as builder:
        builder.attributes = {}
        return pd.data(name=name, persistable=True, **given | attributes).value


def constant_values(function: func.FuncOp) -> set[SSAValue]:
    """The values, at any depth, that depend only on constants and on state that the program never writes.

    A lowered program has none, because its ranks hold different shards.
    """
    found: set[SSAValue] = set()
    if is_local(function):
        return found
    written = interface(function).writes
    for op in ops_in(function.body.block):
        if isinstance(op, DefinedOp) and is_state(op):
            is_constant = op["name"] not in written and DYNAMIC not in meta_of(op.results[0]).shape
        else:
            is_constant = found.issuperset(op.operands) and is_foldable(op)
        if is_constant:
            found.update(result for result in op.results if meta_of_type(result.type) is not None)
    return found


def derive_state(function: func.FuncOp, values: Iterable[SSAValue]) -> list[SSAValue]:
    """Replace each of these `constant_values` by state that is computed once, when the weights are loaded.

    The ops and the state that are then unread leave the program, which still takes its original weights.
    Gives what stands for each value now. Each call walks the program, so hand over many values at once.
    """
    values, constant = list(values), constant_values(function)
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
            held[name] = add_state(function, name, value, derivation=text)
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
