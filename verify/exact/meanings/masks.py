"""Causal masks. However one is spelled, it is a + b * later, where `later` is 1 above a diagonal and 0 elsewhere."""

from typing import NamedTuple

from ....dialects.define.call import Call
from ..algebra.nodes import Scaled
from ..algebra.numbers import INFINITY, Number, is_unknown
from ..algebra.terms import Term, Terms
from .atoms import kind_of
from .table import MOVES, defining

_HIDES = -(10**9)
"""Added to a score, this hides it from a softmax as -inf does, unless scores differ by almost as much."""


class Step(NamedTuple):
    """A tensor of two values."""

    later: Term | None
    low: Number
    high: Number


def _later(terms: Terms, rows: int, columns: int, diagonal: Number) -> Term:
    return terms.atom(("later", rows, columns, diagonal), [], [rows, columns])


def step_of(terms: Terms, x: Term) -> Step | None:
    if x.is_uniform:
        return Step(None, x.scale, x.scale)
    summands = terms.nodes.summands_of(x.node, "later")
    steps = [monomial for monomial in summands if monomial.factors]
    heads = [terms.nodes.all[factor.node].head for step in steps for factor in step.factors]
    if [head and head[0] for head in heads] != ["later"]:
        return None
    low = x.scale * sum(scale for monomial, scale in summands.items() if not monomial.factors)
    return Step(terms.like(x, terms.nodes.product(steps[0])), low, low + x.scale * summands[steps[0]])


@defining(MOVES, "less_equal less_than")
def _ordered(terms: Terms, x: Term, y: Term, call: Call) -> Term | None:
    """Of each row's position and each column's."""
    if "positions" not in x.node.summands | y.node.summands or kind_of(call.metas[0].dtype) not in ("integer", "real"):
        return None
    gap = terms.add(x, y.times(-1))
    sizes = tuple(size for size in gap.stored if size != 1)
    slopes: dict[object, Number] = {}
    for monomial, scale in terms.nodes.summands_of(gap.node, "positions").items():
        heads = [terms.nodes.all[factor.node].head for factor in monomial.factors]
        if heads and (heads != [("positions",)] or monomial.sizes != sizes):
            return None
        slopes[monomial.factors[0].labels if heads else None] = scale * gap.scale
    offset, slope = slopes.pop(None, 0), slopes.get((1,))
    is_whole = offset.denominator == 1 and (not is_unknown(offset) or kind_of(call.metas[0].dtype) == "integer")
    if len(sizes) != 2 or slope not in (1, -1) or slopes != {(0,): -slope, (1,): slope} or not is_whole:
        return None
    offset += call.op.short_name == "less_than"
    later = _later(terms, *sizes, -offset if slope == 1 else offset - 1)
    found = terms.reshape(later, gap.stored).stretched(gap.shape)
    return terms.add(terms.constant(1), found.times(-1)) if slope == 1 else found


@defining(MOVES, "tril triu")
def _triangle(terms: Terms, x: Term, diagonal: int, call: Call) -> Term | None:
    rows, columns = x.shape[-2:]
    if not x.is_uniform or min(rows, columns) < 2:
        return None
    if call.op.short_name == "triu":
        return terms.multiply(x, _later(terms, rows, columns, diagonal - 1))
    return terms.add(x, terms.multiply(x, _later(terms, rows, columns, diagonal)).times(-1))


def with_infinite_mask(terms: Terms, scores: Term, axis: int) -> Term:
    """For a softmax along the last axis, where each row keeps its first key."""
    if "later" not in scores.node.summands or axis not in (-1, len(scores.shape) - 1):
        return scores
    summands: list[Scaled] = []
    for monomial, scale in terms.nodes.summands_of(scores.node, "later").items():
        own, node = terms.nodes.product(monomial)
        factor = monomial.factors[0] if monomial.factors else None
        head = factor and terms.nodes.all[factor.node].head
        weight = own * scale * scores.scale
        if factor and head and head[0] == "later" and not is_unknown(head[3]) and head[3] >= 0:
            is_along_rows = head[2] == scores.shape[-1] and factor.labels[-1] == monomial.free - 1
            if is_along_rows and weight <= _HIDES and not is_unknown(weight):
                weight = -INFINITY
        summands.append(Scaled(weight, node))
    return terms.like(scores, terms.nodes.sum(summands))
