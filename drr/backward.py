"""The backward half of a match, derived from the ops' gradient definitions.

If the program holds exactly the gradient of the matched ops, it is replaced by the gradient of the new ops:
equal functions have equal gradients. Casts between floats do not count on a gradient's way, since mixed precision
puts them elsewhere in the backward pass than in the forward pass.
"""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from operator import contains
from typing import TypeGuard

from xdsl.ir import Block, Operation, OpResult, SSAValue

from ..dialects.autodiff import NoGradient, backpropagate, emit_gradient
from ..dialects.define.definition import pd
from ..dialects.ir.builder import Builder, Symbol
from ..dialects.ir.operation import DefinedOp, is_op
from ..dialects.types import is_absent, is_float, meta_of
from .errors import Refusal

_MOST_SEED_CHOICES = 8


@dataclass
class Backward:
    seeds: dict[SSAValue, SSAValue]
    """The incoming gradient of each replaced value."""
    ops: list[DefinedOp] = field(default_factory=list)
    terms: dict[SSAValue, list[SSAValue]] = field(default_factory=dict)
    """For each input of the match, the values that add up to its gradient."""
    forward: Sequence[DefinedOp] = ()


def _is_float_cast(op: object) -> TypeGuard[DefinedOp]:
    if not isinstance(op, DefinedOp) or op.DEFINITION is not pd.cast:
        return False
    dtypes = (meta_of(value).dtype for value in (op.operands[0], op.results[0]))
    return all(is_float(dtype) and dtype.kind != "c" for dtype in dtypes)


def _before_casts(value: SSAValue) -> list[SSAValue]:
    """The value, what it is a cast of, and so on."""
    chain = [value]
    while _is_float_cast(op := chain[-1].owner):
        chain.append(op.operands[0])
    return chain


def _after_casts(value: SSAValue) -> Iterator[SSAValue]:
    """The value, its casts, and theirs."""
    yield value
    for use in value.uses:
        if _is_float_cast(use.operation):
            yield from _after_casts(use.operation.results[0])


def _in_dtype_of(like: SSAValue, value: SSAValue) -> SSAValue:
    dtype = meta_of(like).dtype
    ready = (earlier for earlier in _before_casts(value) if meta_of(earlier).dtype == dtype)
    return next(ready, None) or pd.cast(value, dtype=dtype).value


@contextmanager
def _expected(
    op: DefinedOp, incoming: Sequence[SSAValue | None]
) -> Iterator[tuple[list[Operation], list[SSAValue | None]]]:
    """The ops of an op's gradient, outside the program, and the gradient of each operand."""
    builder = Builder()
    try:
        with builder:
            gradients = emit_gradient(op, [value and Symbol(value) for value in incoming])
        yield builder.ops, [gradient and gradient.value for gradient in gradients]
    finally:
        builder.discard()


def _is_like(actual: object, expected: Operation) -> bool:
    return (
        isinstance(actual, DefinedOp)
        and isinstance(expected, DefinedOp)
        and actual.parent is not None
        and actual.DEFINITION is expected.DEFINITION
        and actual.call.sizes == expected.call.sizes
        and actual.call.attributes == expected.call.attributes
    )


def _unify(
    expected: SSAValue, actual: SSAValue, scratch: Sequence[Operation], hole: SSAValue, found: list[SSAValue]
) -> bool:
    """Whether the program computes `actual` as the scratch ops do `expected`. `found` gets what fills the hole."""
    if expected is hole:
        found.append(actual)
        return found[0] is actual
    if expected.owner not in scratch or not isinstance(expected, OpResult):
        return expected is actual
    if _is_float_cast(expected.op):
        return _unify(expected.op.operands[0], actual, scratch, hole, found)
    actual = _before_casts(actual)[-1]
    if not isinstance(actual, OpResult) or actual.index != expected.index or not _is_like(actual.op, expected.op):
        return False
    operands = zip(expected.op.operands, actual.op.operands)
    return all(_unify(wanted, given, scratch, hole, found) for wanted, given in operands)


def _incoming(value: OpResult, forward: set[DefinedOp]) -> list[SSAValue]:
    """What the program may use as a value's gradient. The op's gradient is built around a hole, and then looked for."""
    op = value.op
    assert isinstance(op, DefinedOp)
    hole = Block(arg_types=[value.type]).args[0]
    incoming = [hole if result is value else None for result in op.results]
    candidates: list[SSAValue] = []
    with suppress(NoGradient), _expected(op, incoming) as (scratch, gradients):
        for expected, actual in _counterparts(op, scratch, gradients, forward):
            fillers: list[SSAValue] = []
            if _unify(expected, actual, scratch, hole, fillers):
                candidates += fillers[:1]
    return list(dict.fromkeys(candidates))


def _counterparts(
    op: DefinedOp, scratch: Sequence[Operation], gradients: Sequence[SSAValue | None], forward: set[DefinedOp]
) -> list[tuple[SSAValue, SSAValue]]:
    """A value of the op's expected gradient, paired with each value of the program that may be it."""
    saved = {*op.operands, *op.results}
    for expected in scratch:
        for operand in expected.operands:
            if operand in saved:
                readers = [use.operation for use in operand.uses if _is_like(use.operation, expected)]
                return [(expected.results[0], reader.results[0]) for reader in readers]
    # This gradient reads no saved value, so find it as what comes in to the op before.
    for gradient, operand in zip(gradients, op.operands):
        if gradient is not None and isinstance(operand, OpResult) and operand.op in forward:
            return [(gradient, actual) for actual in _incoming(operand, forward)]
    return []


def _find_twin(
    expected: Operation, operands: Sequence[SSAValue], saved: set[SSAValue], taken: Sequence[Operation]
) -> Operation | None:
    """An op of the program that is like `expected` and reads these operands, or casts of those that are not saved."""
    if not operands:
        return None
    allowed = [[value] if value in saved else list(_after_casts(value)) for value in operands]
    for last in allowed[-1]:
        for use in last.uses:
            reader = use.operation
            if _is_like(reader, expected) and reader not in taken and all(map(contains, allowed, reader.operands)):
                return reader
    return None


def _is_idle(op: Operation) -> bool:
    """The gradient of adding a number. A program that was simplified no longer holds it."""
    return isinstance(op, DefinedOp) and is_op(op, pd.scale) and op["scale"] == 1 and op["bias"] == 0


def _find_gradient(op: DefinedOp, incoming: Sequence[SSAValue | None], found: Backward) -> list[SSAValue | None] | None:
    """The program's gradient of each operand, or None if it holds no gradient of this op."""
    saved = {*op.operands, *op.results}
    actual: dict[SSAValue, SSAValue] = {}
    matched: list[DefinedOp] = []
    with Builder() as conversions:
        typed = [value and _in_dtype_of(result, value) for result, value in zip(op.results, incoming)]
    actual.update((new, old) for new, old in zip(typed, incoming) if new and old)
    try:
        with _expected(op, typed) as (scratch, gradients):
            for expected in scratch:
                operands = [actual.get(value, value) for value in expected.operands]
                twin = None if _is_float_cast(expected) else _find_twin(expected, operands, saved, taken=found.ops)
                if isinstance(twin, DefinedOp) and twin.parent is op.parent:
                    matched.append(twin)
                    actual.update(zip(expected.results, twin.results))
                elif _is_float_cast(expected) or _is_idle(expected):
                    actual[expected.results[0]] = operands[0]
                else:
                    return None
            found.ops += matched
            return [gradient and actual.get(gradient, gradient) for gradient in gradients]
    finally:
        conversions.discard()


def _as_summand(term: SSAValue) -> SSAValue:
    """The term after the casts that alone read it."""
    while _is_float_cast(reader := term.get_user_of_unique_use()):
        term = reader.results[0]
    return term


def _sum_of(terms: Sequence[SSAValue], exactly: bool) -> DefinedOp | None:
    """The `add_n` that alone reads the terms; if `exactly`, it adds nothing else."""
    summands = list(map(_as_summand, terms))
    op = summands[0].get_user_of_unique_use()
    if not isinstance(op, DefinedOp) or not is_op(op, pd.add_n):
        return None
    if any(summand.get_user_of_unique_use() is not op for summand in summands):
        return None
    if exactly and Counter(op.operands) != Counter(summands):
        return None
    return op


def _is_summed_later(value: SSAValue, found: Backward, unfinished: set[SSAValue]) -> bool:
    """Whether the parts of a cast's gradient are added only together with those of its operand."""
    terms = found.terms.get(value, ())
    is_whole = value not in unfinished and value not in found.seeds
    return is_whole and len(terms) > 1 and _sum_of(terms, exactly=True) is None


def _follow(forward: Sequence[DefinedOp], seeds: dict[SSAValue, SSAValue]) -> Backward | None:
    """Find each op's gradient in the program, the last op first. None unless all of it is there."""
    found = Backward(seeds, forward=forward)
    unfinished = set[SSAValue]()  # values of whose gradient a part was not found
    for op in reversed(forward):
        if _is_float_cast(op) and _is_summed_later(op.results[0], found, unfinished):
            found.terms.setdefault(op.operands[0], []).extend(found.terms.pop(op.results[0]))
            continue
        incoming: list[SSAValue | None] = []
        for result in op.results:
            terms = found.terms.pop(result, [])
            if not any(term.first_use for term in terms):
                terms = []
            if terms and (result in seeds or result in unfinished):
                return None
            if len(terms) > 1:
                if (total := _sum_of(terms, exactly=True)) is None:
                    return None
                found.ops.append(total)
                terms = [total.results[0]]
            incoming.append(terms[0] if terms else seeds.get(result))
        gradients = _find_gradient(op, incoming, found) if any(incoming) else None
        for index, operand in enumerate(op.operands):
            gradient = gradients[index] if gradients else None
            if gradient and not is_absent(gradient):
                found.terms.setdefault(operand, []).append(gradient)
            elif (gradients is None or gradient) and index not in op.call.shape_only:
                unfinished.add(operand)
    own = set(found.ops)
    found.terms = {value: terms for value, terms in found.terms.items() if any(term.first_use for term in terms)}
    for value, terms in found.terms.items():
        if value in unfinished or any(term.owner not in own for term in terms):
            return None
    return found if found.terms else None


def find_backward(forward: Sequence[DefinedOp], outputs: Sequence[SSAValue]) -> Backward | None:
    """`forward` is in program order."""
    own = set(forward)
    options: dict[SSAValue, list[SSAValue]] = {}
    for value in outputs:
        if isinstance(value, OpResult) and not is_absent(value) and is_float(meta_of(value).dtype):
            if candidates := _incoming(value, own):
                options[value] = candidates
    if not options:
        return None
    choices = itertools.product(*options.values())
    for seeds in itertools.islice(choices, _MOST_SEED_CHOICES):
        with suppress(NoGradient):
            if found := _follow(forward, dict(zip(options, seeds))):
                return found
    return None


def build_backward(found: Backward, new: Sequence[DefinedOp], replaced: dict[SSAValue, SSAValue]) -> list[DefinedOp]:
    """Add the new ops' gradient to the active builder and to `replaced`. Gives the old ops that it makes dead."""
    removed = list(found.ops)
    first = found.ops[0]
    if not all(value in replaced for value in found.seeds):
        raise Refusal(first, "the result has no value for it to be the gradient of")
    seeds = {replaced[value]: _in_dtype_of(value, seed) for value, seed in found.seeds.items()}
    try:
        gradients = backpropagate(new, seeds, list(found.terms)) if len(seeds) == len(found.seeds) else []
    except NoGradient as error:
        raise Refusal(first, f"it cannot be replaced: {error}") from None
    if not gradients or None in gradients:
        raise Refusal(first, "the result does not give every gradient that the program uses")
    for terms, gradient in zip(found.terms.values(), gradients):
        assert gradient is not None
        if len(terms) == 1:
            replaced[terms[0]] = _in_dtype_of(terms[0], gradient)
            continue
        total = _sum_of(terms, exactly=False)
        if total is None or total in removed:
            raise Refusal(first, "the parts of one gradient are not simply added")
        summands = list(map(_as_summand, terms))
        others = [value for value in total.operands if value not in summands]
        gradient = _in_dtype_of(total.results[0], gradient)
        replaced[total.results[0]] = pd.add_n([*others, gradient]).value if others else gradient
        removed.append(total)
    return removed + _casts_between(removed, found.forward, kept=set(replaced.values()))


def _casts_between(backward: Sequence[DefinedOp], forward: Sequence[DefinedOp], kept: set[SSAValue]) -> list[DefinedOp]:
    """The casts that only these ops read."""
    gone: set[Operation] = {*backward, *forward}
    casts: list[DefinedOp] = []
    waiting = [value for op in backward for value in op.operands]
    while waiting:
        value = waiting.pop()
        op = value.owner
        if not _is_float_cast(op) or op in gone or value in kept or op.parent is not backward[0].parent:
            continue
        if all(use.operation in gone for use in value.uses):
            gone.add(op)
            casts.append(op)
            waiting.append(op.operands[0])
    return casts
