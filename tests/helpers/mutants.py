"""Wrong patterns, each made by one small change to a right one."""

import hashlib
from contextlib import contextmanager

from pirkit.dialects.define.definition import OPS, Op
from pirkit.dialects.define.kinds import BOOL, FloatKind
from pirkit.drr.graph import ANY, Capture, Computed, reachable

SIBLINGS = {"add": "subtract", "multiply": "divide", "rsqrt": "sqrt", "relu": "relu6"}


@contextmanager
def changed(holder, field, value):
    old = getattr(holder, field)
    setattr(holder, field, value)
    try:
        yield
    finally:
        setattr(holder, field, old)


def _other_number(value):
    return [number * 1.5 for number in value] if isinstance(value, list) else value * 1.5


def _of_result_op(term):
    op, name = term.function, term.function.short_name
    if name in SIBLINGS:
        yield f"{name} becomes {SIBLINGS[name]}", changed(term, "function", OPS.get(f"pd_op.{SIBLINGS[name]}"))
    for key, value in term.keywords.items():
        kind = op.attribute[key].kind
        if kind is BOOL:
            wrong = Computed(lambda value: not value, [value])
        elif isinstance(kind, FloatKind):
            wrong = Computed(_other_number, [value])
        elif not isinstance(op.attribute[key].default, type) and value != op.attribute[key].default:
            wrong = op.attribute[key].default
        else:
            continue
        yield f"{name} has another {key}", changed(term, "keywords", {**term.keywords, key: wrong})
    present = [at for at, operand in enumerate(term.arguments) if operand is not None]
    for at in present:
        if op.operands[at].optional:
            operands = [*term.arguments[:at], None, *term.arguments[at + 1 :]]
            yield f"{name} loses {op.operands[at].name}", changed(term, "arguments", operands)
    for left, right in () if op.commutative else zip(present, present[1:]):
        operands = list(term.arguments)
        operands[left], operands[right] = operands[right], operands[left]
        yield (
            f"{name} swaps {op.operands[left].name} and {op.operands[right].name}",
            changed(term, "arguments", operands),
        )


def mutants(pattern):
    """Each mutant's description, and a context within which the pattern is that mutant."""
    for term in reachable(list(pattern.replacements.values()), into=Computed):
        if isinstance(term, Computed) and isinstance(term.function, Op):
            yield from _of_result_op(term)
    source = pattern.source
    for condition in source.conditions:
        others = [other for other in source.conditions if other is not condition]
        yield f"it does not need {condition[0]}", changed(source, "conditions", others)
    for op in source.ops:
        for key, value in op.attributes.items():
            if not isinstance(value, Capture) or value.is_closed:
                opened = {**op.attributes, key: ANY}
                yield f"{op.definition.short_name} may have any {key}", changed(op, "attributes", opened)


def sampled_mutants(pattern, count, seed):
    """The same ones from run to run, and mostly still after the pattern has been edited."""
    found = dict(mutants(pattern))
    chosen = sorted(found, key=lambda words: hashlib.sha1(f"{seed} {pattern.name}: {words}".encode()).digest())[:count]
    return {words: found[words] for words in chosen}
