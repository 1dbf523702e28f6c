"""Ops that are polynomials, and the few other functions of which something is known."""

from collections.abc import Sequence

from ....dialects.define.call import Call
from ....dialects.define.dims import axes_of, axis_of
from ....dialects.types import finfo, is_float
from ..algebra.monomials import Factor, canonical
from ..algebra.numbers import INFINITY, Number, exact, is_unknown, ratio
from ..algebra.terms import Term, Terms
from .movement import positions, result_dtype, tiled_shapes
from .sizes import Sizes
from .table import ARITHMETIC, MOVES, defining

_LARGEST_POWER = 8
_LARGEST_FLOAT = exact(float(finfo("float32").max))


@defining(ARITHMETIC, "add")
def _add(terms: Terms, x: Term, y: Term) -> Term:
    return terms.add(x, y)


@defining(ARITHMETIC, "add_n")
def _add_n(terms: Terms, inputs: Sequence[Term]) -> Term:
    return terms.add(*inputs)


@defining(ARITHMETIC, "subtract")
def _subtract(terms: Terms, x: Term, y: Term) -> Term:
    return terms.add(x, y.times(-1))


@defining(ARITHMETIC, "multiply")
def _multiply(terms: Terms, x: Term, y: Term) -> Term:
    return terms.multiply(x, y)


@defining(ARITHMETIC, "divide")
def _divide(terms: Terms, x: Term, y: Term) -> Term:
    return terms.multiply(x, terms.power(y, -1))


@defining(ARITHMETIC, "scale")
def _scale(terms: Terms, x: Term, scale: Number, bias: Number, bias_after_scale: bool, call: Call) -> Term | None:
    if not is_float(call.metas[0].dtype):
        is_computed = any(is_float(tensor.dtype) for tensor in call.metas)
        if is_computed or scale.denominator != 1 or bias.denominator != 1:
            return None
    if not bias:
        return x.times(scale) if scale else terms.constant(0, x.shape)
    return terms.add(x.times(scale), terms.constant(bias if bias_after_scale else bias * scale))


@defining(ARITHMETIC, "pow")
def _pow(terms: Terms, x: Term, y: Number) -> Term | None:
    if (2 * y).denominator != 1 or abs(y) > _LARGEST_POWER:
        return None
    if not y:
        return terms.constant(1, x.shape)
    return terms.power(x, int(y)) if y.denominator == 1 else terms.power(_sqrt(terms, x), int(2 * y))


@defining(ARITHMETIC, "sqrt")
def _sqrt(terms: Terms, x: Term) -> Term:
    return terms.pointwise(("sqrt",), [x])


@defining(ARITHMETIC, "exp")
def _exp(terms: Terms, x: Term) -> Term:
    return terms.exp(x)


@defining(ARITHMETIC, "log")
def _log(terms: Terms, x: Term) -> Term:
    if x.is_uniform and x.scale in (0, 1):
        return terms.constant(0 if x.scale else -INFINITY, x.shape)
    return terms.pointwise(("log",), [x])


@defining(ARITHMETIC, "clip")
def _clip(x: Term, min: Number, max: Number, call: Call) -> Term | None:
    """Bodies clip to the largest floats, to keep infinities apart."""
    if x.is_uniform and not is_unknown(x.scale) and len(call.metas) == 1:
        return x if call.attributes["min"] <= x.scale <= call.attributes["max"] else None
    return x if -min == max and max in (_LARGEST_FLOAT, exact(float(finfo("float64").max))) else None


@defining(MOVES, "maximum minimum")
def _of_equals(x: Term, y: Term) -> Term | None:
    return x if x == y else None


def _reduced_shape(x: Term, axes: Sequence[int], keepdim: bool) -> list[int]:
    return [1 if dim in axes else size for dim, size in enumerate(x.shape) if keepdim or dim not in axes]


@defining(ARITHMETIC, "sum")
def _sum(terms: Terms, x: Term, axis: Sequence[int], keepdim: bool, call: Call) -> Term | None:
    if any(map(is_unknown, axis)) or (is_float(call.metas[0].dtype) and not is_float(result_dtype(call))):
        return None
    axes = axes_of(axis, len(x.shape))
    shape = _reduced_shape(x, axes, keepdim)
    if x.node.head == ("selected",) and x.shape == (x.node.size,):
        x = terms.multiply(*x.node.operands).times(x.scale)
        axes = range(len(x.shape))
    return terms.reshape(terms.sum(x, axes), shape)


@defining(MOVES, "masked_select")
def _masked_select(terms: Terms, sizes: Sizes, x: Term, mask: Term) -> Term | None:
    """Its sum and its size are sums over the mask, which is how a pipeline spells `loss[loss > 0].mean()`."""
    if x.shape != mask.shape or not is_unknown(count := terms.sum(mask, range(len(mask.shape))).scale):
        return None
    sizes.counted[size := terms.size(count)] = count
    return terms.atom(("selected",), [x, mask], [size])


@defining(MOVES, "masked_select_grad")
def _masked_select_grad(x: Term, mask: Term, out_grad: Term) -> Term | None:
    return mask.times(out_grad.scale) if out_grad.is_uniform and x.shape == mask.shape and out_grad.scale else None


@defining(ARITHMETIC, "sum_grad")
def _sum_grad(terms: Terms, x: Term, out_grad: Term, axis: Sequence[int], reduce_all: bool) -> Term | None:
    if any(map(is_unknown, axis)):
        return None
    axes = axes_of(() if reduce_all else axis, len(x.shape))
    return terms.reshape(out_grad, _reduced_shape(x, axes, keepdim=True)).stretched(x.shape)


@defining(ARITHMETIC, "expand_grad expand_as_grad")
def _summed_to(terms: Terms, x: Term, out_grad: Term) -> Term | None:
    own = (1,) * (len(out_grad.shape) - len(x.shape)) + x.shape
    if any(size not in (1, wide) for size, wide in zip(own, out_grad.shape)):
        return None
    axes = [dim for dim, size in enumerate(own) if size != out_grad.shape[dim]]
    return terms.reshape(terms.sum(out_grad, axes) if axes else out_grad, x.shape)


@defining(ARITHMETIC, "tile_grad")
def _tile_grad(terms: Terms, x: Term, out_grad: Term, repeat_times: Sequence[int]) -> Term | None:
    _, wide, shape = tiled_shapes(x.shape, repeat_times)
    if tuple(shape) != out_grad.shape:
        return None
    return terms.reshape(terms.sum(terms.reshape(out_grad, wide), range(0, len(wide), 2)), x.shape)


@defining(ARITHMETIC, "cumsum")
def _cumsum(terms: Terms, x: Term, axis: int, flatten: bool, exclusive: bool, reverse: bool) -> Term | None:
    """Bodies count positions so, where a size is dynamic."""
    if flatten or reverse or is_unknown(axis) or not x.shape or x.stored[axis] != 1:
        return None
    trailing = len(x.shape) - axis_of(axis, len(x.shape)) - 1
    counts = terms.add(positions(terms, x.shape[axis]), terms.constant(0 if exclusive else 1))
    return terms.multiply(x, terms.reshape(counts, [x.shape[axis], *[1] * trailing]))


def _contracted(terms: Terms, call: Call, operands: Sequence[Term], chosen: Sequence[int], result: int) -> Term | None:
    """The op's dimension relation has the labels."""
    relation = call.relation
    if relation is None or any(len(set(labels)) < len(labels) for labels in relation.operands):
        return None
    sizes = {label: size for x, labels in zip(operands, relation.operands) for label, size in zip(labels, x.shape)}
    out = relation.results[result] or ()
    used = [*out, *(label for index in chosen for label in relation.operands[index])]
    factors = [(operands[index], relation.operands[index]) for index in chosen]
    return terms.contract(factors, out, {label: sizes[label] for label in used})


@defining(ARITHMETIC, "matmul bmm")
def _matmul(terms: Terms, x: Term, y: Term, call: Call) -> Term | None:
    return _contracted(terms, call, [x, y], [0, 1], 0)


@defining(ARITHMETIC, "matmul_grad bmm_grad")
def _matmul_grad(terms: Terms, x: Term, y: Term, out_grad: Term, call: Call) -> list[Term | None]:
    return [_contracted(terms, call, [x, y, out_grad], [1 - index, 2], index) for index in (0, 1)]


@defining(ARITHMETIC, "einsum")
def _einsum(terms: Terms, x: Sequence[Term], call: Call) -> list[Term] | None:
    out = _contracted(terms, call, x, range(len(x)), 0)
    return out and [out, *[terms.constant(0)] * len(x), *x]


@defining(ARITHMETIC, "einsum_grad")
def _einsum_grad(
    terms: Terms, x_shape: Sequence[Term], inner_cache: Sequence[Term], out_grad: Term, call: Call
) -> list[Term | None] | None:
    operands = [*x_shape, *inner_cache, out_grad]
    read = [*range(len(x_shape)), len(operands) - 1]
    found = [_contracted(terms, call, operands, [i for i in read if i != own], own) for own in range(len(x_shape))]
    return None if None in found else found


@defining(MOVES, "max min amax amin any all")
def _extreme(terms: Terms, x: Term, axis: Sequence[int], keepdim: bool, call: Call) -> Term | None:
    """Repeating an element changes nothing, and neither does the shape of those that it compares."""
    kind = call.op.short_name
    if any(map(is_unknown, axis)) or 0 in x.shape or (kind in ("any", "all") and call.metas[0].dtype.kind != "b"):
        return None
    axes = axes_of(axis, len(x.shape))
    if kind in ("any", "all") and any(x.stored[dim] == 1 and is_unknown(x.shape[dim]) for dim in axes):
        x = terms.filled(x)  # there may be no repetition at all
    sizes = {dim: size for dim, size in enumerate(x.stored) if size != 1}
    stored = [1 if dim in axes else size for dim, size in enumerate(x.stored)]
    found = x._replace(shape=x.stored)
    if any(dim in axes for dim in sizes):
        _, pattern = canonical(tuple(dim for dim in sizes if dim not in axes), [Factor(0, 1, tuple(sizes))], sizes)
        head = ({"amax": "max", "amin": "min"}.get(kind, kind), pattern)
        found = terms.atom(head, [terms.reshape(found, [x.node.size])], stored)
    return terms.reshape(found.stretched(_reduced_shape(x, axes, keepdim=True)), _reduced_shape(x, axes, keepdim))


@defining(ARITHMETIC, "pow_grad")
def _pow_grad(terms: Terms, x: Term, out_grad: Term, y: Number) -> Term | None:
    slope = _pow(terms, x, y - 1) if y else None
    return slope and terms.multiply(slope.times(y), out_grad)


@defining(ARITHMETIC, "sqrt_grad")
def _sqrt_grad(terms: Terms, out: Term, out_grad: Term) -> Term:
    return _divide(terms, out_grad, out).times(ratio(1, 2))
