"""Matrix products."""

import math

import numpy as np

from ...define.definition import composite, op, pd
from ...define.dims import Dim, Dims, Shaped, broadcast, same, same_dtype
from ...define.kinds import Float, Like, Tensor
from ...define.targets import ALL_FLOATS, SINGLE_AND_DOUBLE, runs_on
from ...errors import ShapeError, require
from ...types import wide
from ..common.bodies import as_dtype, sum_over
from ..common.families import conjugated, sum_to


def _flipped(x: np.ndarray, flip: bool) -> np.ndarray:
    return x.swapaxes(-1, -2) if flip and x.ndim > 1 else x


def _rows(x: np.ndarray) -> np.ndarray:
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def _product(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """One large product is much faster than NumPy's loop over a batch."""
    return (_rows(x) @ y).reshape(*x.shape[:-1], y.shape[1]) if x.ndim > 2 and y.ndim == 2 else x @ y


@op
def matmul(x: Tensor, y: Tensor, *, transpose_x: bool = False, transpose_y: bool = False) -> Tensor:
    return _product(_flipped(x, transpose_x), _flipped(y, transpose_y))


@matmul.dims
def matmul_dims(x: Shaped, y: Shaped, *, transpose_x: bool = False, transpose_y: bool = False) -> Dims:
    require(x.ndim and y.ndim, "a scalar is not a matrix")
    *rows, inner = x.dims[-2:][:: -1 if transpose_x else 1]
    other, *columns = y.dims[-2:][:: -1 if transpose_y else 1]
    try:
        same(inner, other)
    except ShapeError:
        raise ShapeError(f"cannot multiply {x} by {y}: the inner sizes are {inner.size} and {other.size}") from None
    out = x.like([*broadcast(x.dims[:-2], y.dims[:-2]), *rows, *columns], same_dtype(x, y))
    return Dims(out, reduced=[inner], linear=[[x], [y]])


@matmul.grad("x y")
def matmul_grad(
    x: Tensor, y: Tensor, out_grad: Tensor, *, transpose_x: bool = False, transpose_y: bool = False
) -> tuple[Tensor, Tensor]:
    a, b, _ = conjugated((_flipped(x, transpose_x), _flipped(y, transpose_y), out_grad))
    if y.ndim == 1:
        b, out_grad = b[:, None], out_grad[..., None]
    if x.ndim == 1:
        a, out_grad = a[None], out_grad[..., None, :]
    for_a = sum_to(_product(out_grad, b.swapaxes(-1, -2)), a)
    for_b = _rows(a).T @ _rows(out_grad) if b.ndim == 2 else sum_to(a.swapaxes(-1, -2) @ out_grad, b)
    return (
        _flipped(for_a, transpose_x and x.ndim > 1).reshape(x.shape),
        _flipped(for_b, transpose_y and y.ndim > 1).reshape(y.shape),
    )


@op
def bmm(x: Tensor, y: Tensor) -> Tensor:
    return x @ y


@bmm.dims
def _(x: Shaped, y: Shaped) -> Dims:
    require(x.ndim == y.ndim == 3, f"shapes {x} and {y} must have three dimensions")
    same(x.dims[0], y.dims[0])
    return matmul_dims(x, y)


@bmm.grad("x y")
def _(x: Tensor, y: Tensor, out_grad: Tensor) -> tuple[Tensor, Tensor]:
    return matmul_grad.kernel(x, y, out_grad)


@composite(fused=True)
def linear_v2(input: Float, weight: Float, bias: Float, *, transpose_weight: bool = False) -> Tensor:
    require(weight.ndim == 2 and bias.ndim < 2, "the weight needs two dimensions, and the bias at most one")
    return matmul(input, weight, transpose_y=transpose_weight) + bias


@linear_v2.grad("input weight bias")
def _(
    input: Float, weight: Float, bias: Like, out_grad: Float, *, transpose_weight: bool = False
) -> tuple[Tensor, Tensor, Tensor]:
    for_bias = pd.add_grad(out_grad, bias, out_grad)[1]
    return *matmul_grad(input, weight, out_grad, transpose_y=transpose_weight), for_bias


runs_on(linear_v2, cpu=SINGLE_AND_DOUBLE, gpu=ALL_FLOATS).of_grad()


@composite(fused=True, results="dweight_out dbias_out")
def fused_linear_param_grad_add(
    x: Float,
    dout: Float,
    dweight: Float | None = None,
    dbias: Float | None = None,
    *,
    multi_precision: bool = True,
    has_bias: bool = True,
) -> tuple[Tensor, Tensor | None]:
    """Add a linear layer's parameter gradients to those so far. `multi_precision` keeps 16-bit sums in float32."""
    require(2 <= x.ndim == dout.ndim <= 9, "x and dout need the same number of dimensions, at least two")
    dtype, rows = wide(dout.dtype) if multi_precision else dout.dtype, "abcdefgh"[: x.ndim - 1]
    x, dout = as_dtype(x, dtype), as_dtype(dout, dtype)

    def added(total: Tensor | None, term: Tensor) -> Tensor:
        return term if total is None else as_dtype(total, dtype) + term

    product = (
        matmul(x, dout, transpose_x=True) if x.ndim == 2 else einsum([x, dout], equation=f"{rows}k,{rows}n->kn")[0]
    )
    return added(dweight, product), added(dbias, sum_over(dout, range(x.ndim - 1))) if has_bias else None


def _subscripts(equation: str, ndims: list[int]) -> tuple[list[list[int]], list[int]]:
    """Each operand's labels and the result's, as numbers; an ellipsis becomes labels of its own."""
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    terms = inputs.split(",")
    require(len(terms) == len(ndims), f"{equation!r} is not an equation of {len(ndims)} operands")
    letters = sorted(set(inputs) - set(".,"))
    hidden = max((n - len(term) + 3 for term, n in zip(terms, ndims) if "..." in term), default=0)
    if not arrow:
        output = "..." + "".join(letter for letter in letters if inputs.count(letter) == 1)

    def labels(term: str, extra: int) -> list[int]:
        before, dots, after = term.partition("...")
        spread = range(len(letters) + hidden - extra, len(letters) + hidden) if dots else ()
        return [*map(letters.index, before), *spread, *map(letters.index, after)]

    found = [labels(term, n - len(term) + 3) for term, n in zip(terms, ndims)]
    require([len(term) for term in found] == ndims, f"{equation!r} does not fit operands of {ndims} dimensions")
    return found, labels(output, hidden)


def _contract(operands: list[np.ndarray], terms: list[list[int]], output: list[int]) -> np.ndarray:
    pairs = [item for pair in zip(operands, terms) for item in pair]
    return np.einsum(*pairs, output, optimize=all(x.size for x in operands))


@op(results="out inner_cache[] xshape[]")
def einsum(x: list[Tensor], *, equation: str) -> tuple[Tensor, list[Tensor], list[Tensor]]:
    """The lists are for the gradient: scratch space, and the operands."""
    out = _contract(x, *_subscripts(equation, [operand.ndim for operand in x]))
    return out, [np.zeros((), operand.dtype) for operand in x], x


def _labelled(x: list[Shaped], equation: str) -> tuple[dict[int, Dim], list[int]]:
    terms, output = _subscripts(equation, [operand.ndim for operand in x])
    columns: dict[int, list[list[Dim]]] = {}
    for operand, term in zip(x, terms):
        for label, dim in zip(term, operand.dims):
            columns.setdefault(label, []).append([dim])
    return {label: broadcast(*column)[0] for label, column in columns.items()}, output


@einsum.dims
def _(x: list[Shaped], *, equation: str) -> Dims:
    dims, output = _labelled(x, equation)
    out = x[0].like([dims[label] for label in output], same_dtype(*x))
    relation = Dims(out, [operand.like([]) for operand in x], [operand.like() for operand in x], free=dims.values())
    relation.pending[out] = [(dim, "sum") for dim in dims.values()]
    return relation


@op(results="x_grad[]")
def einsum_grad(x_shape: list[Tensor], inner_cache: list[Tensor], out_grad: Tensor, *, equation: str) -> list[Tensor]:
    terms, output = _subscripts(equation, [operand.ndim for operand in x_shape])
    sizes = {label: n for x, term in zip(x_shape, terms) for label, n in zip(term, x.shape) if n != 1}
    gradients = []
    for i, (x, term) in enumerate(zip(x_shape, terms)):
        own = list(dict.fromkeys(term))
        ones = np.ones([sizes.get(label, 1) for label in own], x.dtype)
        others = [*x_shape[:i], *x_shape[i + 1 :], out_grad, ones]
        gradient: Tensor = np.zeros(x.shape, x.dtype)
        diagonal = np.einsum(*[gradient, term, own]) if term else gradient
        diagonal[...] = sum_to(_contract(others, [*terms[:i], *terms[i + 1 :], output, own], own), diagonal)
        gradients.append(gradient)
    return gradients


@einsum_grad.dims
def _(x_shape: list[Shaped], out_grad: Shaped, *, equation: str) -> Dims:
    dims, output = _labelled(x_shape, equation)
    for label, dim in zip(output, out_grad.dims, strict=True):
        same(dims[label], dim)
    return Dims([operand.like() for operand in x_shape], reduced=dims.values())


einsum.vjp(
    lambda xshape, inner_cache, out_grad, equation: (einsum_grad(xshape, inner_cache, out_grad, equation=equation),)
)
