"""The backward half of a match, derived from the ops' gradient definitions.

If the program holds exactly the gradient of the matched ops, it is replaced by the gradient of the new ops:
equal functions have equal gradients.
"""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from xdsl.ir import Block, Operation, OpResult, SSAValue

from ..dialects.autodiff import NoGradient, backpropagate, emit_gradient
from ..dialects.define.definition import pd
from ..dialects.ir.builder import Builder, Symbol
from ..dialects.ir.operation import DefinedOp, is_op
from ..dialects.types import is_absent, is_float, meta_of
from .ordering import Refusal


@dataclass
class Backward:
    seeds: dict[SSAValue, SSAValue]
    """The incoming gradient of each replaced value."""
    ops: list[DefinedOp] = field(default_factory=list)
    terms: dict[SSAValue, list[SSAValue]] = field(default_factory=dict)
    """For each input of the match, the values that add up to its gradient."""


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
    if expected is hole:
        found.append(actual)
        return found[0] is actual
    if expected.owner not in scratch or not isinstance(expected, OpResult):
        return expected is actual
    return (
        isinstance(actual, OpResult)
        and actual.index == expected.index
        and _is_like(actual.op, expected.op)
        and all(_unify(*pair, scratch, hole, found) for pair in zip(expected.op.operands, actual.op.operands))
    )


def _incoming(value: OpResult, forward: set[DefinedOp]) -> list[SSAValue]:
    """What the program may use as a value's gradient, found from the grad ops that read saved values."""
    op = value.op
    assert isinstance(op, DefinedOp)
    hole, candidates = Block(arg_types=[value.type]).args[0], list[SSAValue]()
    try:
        with _expected(op, [hole if result is value else None for result in op.results]) as (scratch, gradients):
            saved = {*op.operands, *op.results}
            anchored = next(((e, v) for e in scratch for v in e.operands if v in saved), None)
            if anchored:
                expected, anchor = anchored
                users = (use.operation for use in anchor.uses if _is_like(use.operation, expected))
                pairs = [(expected.results[0], user.results[0]) for user in users]
            else:
                inner = [
                    (g, v) for g, v in zip(gradients, op.operands) if g and isinstance(v, OpResult) and v.op in forward
                ]
                pairs = [
                    (gradient, actual) for gradient, operand in inner[:1] for actual in _incoming(operand, forward)
                ]
            for gradient, actual in pairs:
                if _unify(gradient, actual, scratch, hole, found := []):
                    candidates += found[:1]
    except NoGradient:
        pass
    return list(dict.fromkeys(candidates))


def _find_gradient(
    op: DefinedOp, incoming: Sequence[SSAValue | None], found: list[DefinedOp]
) -> list[SSAValue | None] | None:
    """The program's gradient of each operand, or None if it holds no gradient of this op."""
    actual: dict[SSAValue, SSAValue] = {}
    matched: list[DefinedOp] = []
    with _expected(op, incoming) as (scratch, gradients):
        for expected in scratch:
            operands = tuple(actual.get(value, value) for value in expected.operands)
            users = (use.operation for use in operands[-1].uses) if operands else ()
            twin = next(
                (u for u in users if _is_like(u, expected) and tuple(u.operands) == operands and u not in found), None
            )
            if not isinstance(twin, DefinedOp) or twin.parent is not op.parent:
                return None
            matched.append(twin)
            actual.update(zip(expected.results, twin.results))
        found += matched
        return [gradient and actual.get(gradient, gradient) for gradient in gradients]


def _sum_of(terms: Sequence[SSAValue], exactly: bool) -> DefinedOp | None:
    """The `add_n` that alone reads the terms."""
    op = terms[0].get_user_of_unique_use()
    if (
        not isinstance(op, DefinedOp)
        or not is_op(op, pd.add_n)
        or any(t.get_user_of_unique_use() is not op for t in terms)
    ):
        return None
    return op if not exactly or Counter(op.operands) == Counter(terms) else None


def _follow(forward: Sequence[DefinedOp], seeds: dict[SSAValue, SSAValue]) -> Backward | None:
    found, unfinished = Backward(seeds), set[SSAValue]()
    for op in reversed(forward):
        incoming: list[SSAValue | None] = []
        for result in op.results:
            terms = found.terms.pop(result, [])
            if terms and (result in seeds or result in unfinished):
                return None
            if len(terms) > 1:
                if (total := _sum_of(terms, exactly=True)) is None:
                    return None
                found.ops.append(total)
                terms = [total.results[0]]
            incoming.append(terms[0] if terms else seeds.get(result))
        gradients = _find_gradient(op, incoming, found.ops) if any(incoming) else None
        for index, operand in enumerate(op.operands):
            gradient = gradients[index] if gradients else None
            if gradient and not is_absent(gradient):
                found.terms.setdefault(operand, []).append(gradient)
            elif gradients is None or gradient:
                unfinished.add(operand)
    own = set(found.ops)
    found.terms = {value: terms for value, terms in found.terms.items() if any(term.first_use for term in terms)}
    is_whole = all(
        value not in unfinished and all(t.owner in own for t in terms) for value, terms in found.terms.items()
    )
    return found if is_whole and found.terms else None


def find_backward(forward: Sequence[DefinedOp], outputs: Sequence[SSAValue]) -> Backward | None:
    """`forward` is in program order."""
    own = set(forward)
    floats = [v for v in outputs if isinstance(v, OpResult) and not is_absent(v) and is_float(meta_of(v).dtype)]
    options = {value: candidates for value in floats if (candidates := _incoming(value, own))}
    for seeds in itertools.islice(itertools.product(*options.values()), 8) if options else ():
        try:
            if found := _follow(forward, dict(zip(options, seeds))):
                return found
        except NoGradient:
            continue
    return None


def build_backward(found: Backward, new: Sequence[DefinedOp], replaced: dict[SSAValue, SSAValue]) -> list[DefinedOp]:
    """Add the new ops' gradient to the active builder and to `replaced`. Gives the old ops that it makes dead."""
    removed, first = list(found.ops), found.ops[0]
    if not all(value in replaced for value in found.seeds):
        raise Refusal(first, "the result has no value for it to be the gradient of")
    seeds = {replaced[value]: seed for value, seed in found.seeds.items()}
    try:
        gradients = backpropagate(new, seeds, list(found.terms)) if len(seeds) == len(found.seeds) else []
    except NoGradient as error:
        raise Refusal(first, f"it cannot be replaced: {error}") from None
    if not gradients or None in gradients:
        raise Refusal(first, "the result does not give every gradient that the program uses")
    for terms, gradient in zip(found.terms.values(), gradients):
        assert gradient is not None
        if len(terms) == 1:
            replaced[terms[0]] = gradient
            continue
        if (total := _sum_of(terms, exactly=False)) is None or total in removed:
            raise Refusal(first, "the parts of one gradient are not simply added")
        others = [value for value in total.operands if value not in terms]
        replaced[total.results[0]] = pd.add_n([*others, gradient]).value if others else gradient
        removed.append(total)
    return removed
