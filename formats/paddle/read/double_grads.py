"""Read Paddle's double and triple grad ops as the ops that differentiating a grad op gives."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ....analysis.dead_code import erase_unused
from ....dialects.define.definition import OPS, Op, active_builder, pd
from ....dialects.define.dims import flatten
from ....dialects.errors import ShapeError
from ....dialects.higher_order import gradients_through
from ....dialects.ir.builder import Builder, Symbol
from ....dialects.types import ABSENT
from ..codec import Json, read_type, read_value
from .scope import Scope, attributes_of, ids_of

Tensors = dict[str, Any]


class _Signature(NamedTuple):
    """In the grad op's names. `^x` is the gradient that comes in for its result `x_grad`."""

    operands: str
    of: str
    """The operands whose gradients are the results."""


_FAMILIES = {
    "abs leaky_relu": _Signature("x ^x", "out_grad"),
    "relu": _Signature("out ^x", "out_grad"),
    "celu cos elu log pow sin softplus square": _Signature("x out_grad ^x", "x out_grad"),
    "sigmoid tanh": _Signature("out out_grad ^x", "out out_grad"),
    "rsqrt sqrt": _Signature("out x_grad ^x", "out out_grad"),
    "add subtract": _Signature("y out_grad ^x ^y", "out_grad"),
    "matmul multiply": _Signature("x y out_grad ^x ^y", "x y out_grad"),
    "divide": _Signature("y out out_grad x_grad ^x ^y", "y out out_grad"),
    "conv2d conv3d depthwise_conv2d": _Signature("input filter out_grad ^input ^filter", "input filter out_grad"),
    "pool2d": _Signature("x ^x kernel_size", "out_grad"),
    "reshape": _Signature("out_grad ^x", "out_grad"),
    "instance_norm": _Signature("x scale saved_mean saved_variance y_grad ^x ^scale ^bias", "x scale y_grad"),
    "batch_norm": _Signature(
        "x scale mean_out variance_out saved_mean saved_variance out_grad ^x ^scale ^bias", "x scale out_grad"
    ),
}
_SIGNATURES = {name: signature for names, signature in _FAMILIES.items() for name in names.split()}
HIGHER_GRADS = {f"pd_op.{name}_double_grad": name for name in _SIGNATURES} | {"pd_op.conv2d_grad_grad": "conv2d"}
HIGHER_GRADS |= {
    f"pd_op.{name}_triple_grad": name for name in ("add", "cos", "matmul", "multiply", "pow", "sigmoid", "sin", "tanh")
}


def _call(op: Op, values: Mapping[str, Any]) -> list[Any]:
    names = (spec.name for spec in (*op.operands, *op.attributes))
    return list(flatten([op(**{name: values[name] for name in names if name in values})]))


def _differentiated(
    function: Callable[[Tensors], list[Any]], given: Tensors, of: list[str], seeds: list[Any]
) -> list[Any]:
    """The gradients of the tensors named in `of`, through the ops that the function adds."""
    builder = active_builder.get()
    # One tensor may be several operands, each with a gradient of its own.
    sources = {name: pd.assign(given[name]) for name in of if given.get(name) is not None}
    start = len(builder.ops)
    results = function(given | sources)
    seeds = [seed and result and _stretched(seed, result) for seed, result in zip(seeds, results)]
    found = dict(
        zip(sources, gradients_through(builder.ops[start:], list(zip(results, seeds)), list(sources.values())))
    )
    return [found[name] or pd.full_like(given[name], value=0) if name in sources else None for name in of]


def _stretched(seed: Symbol, like: Symbol) -> Symbol:
    return seed if seed.shape == like.shape else seed + pd.full_like(like, value=0)


def _first_gradients(forward: Op, given: Tensors) -> list[Any]:
    """The grad op's results. What Paddle does not hand on is computed again, or matters only for its shape."""
    assert forward.backward is not None
    values = dict(given)
    if forward is pd.divide:
        values["x"] = given["out"] * given["y"]
    values.setdefault("x", given.get("^x") or given.get("out_grad"))
    values.setdefault("bias", given.get("^bias") or given.get("scale"))
    if "out" not in values and any(spec.name == "out" for spec in forward.backward.operands):
        values["out"] = _call(forward, values)[0]
    return _call(forward.backward, values)


def _second_gradients(name: str, given: Tensors) -> list[Any]:
    forward, signature = OPS[f"pd_op.{name}"], _SIGNATURES[name]
    assert forward.backward is not None
    values = dict(given)
    if name in ("rsqrt", "sqrt"):
        values["out_grad"] = given["x_grad"] / forward.backward(given["out"], pd.full_like(given["out"], value=1))
    elif name in ("abs", "leaky_relu", "pool2d", "relu"):
        values["out_grad"] = _call(forward, given | {"x": given["^x"]})[0]
    seeds = [given.get("^" + spec.name.removesuffix("_grad")) for spec in forward.backward.results]
    return _differentiated(lambda own: _first_gradients(forward, own), values, signature.of.split(), seeds)


def _gradients(name: str, is_third: bool, operands: list[Any], attributes: Tensors) -> list[Any]:
    signature = _SIGNATURES[name]
    names = signature.operands.split()
    if is_third and name == "add":
        x, y, incoming = operands
        return list(pd.add_grad(x or incoming, y or incoming, incoming))
    if len(operands) != len(names) + is_third * len(signature.of.split()):
        raise ShapeError(f"it cannot take {len(operands)} operands")
    given = attributes | dict(zip(names, operands))
    if not is_third:
        return _second_gradients(name, given)
    return _differentiated(lambda own: _second_gradients(name, own), given, names, operands[len(names) :])


def read_higher_grad(scope: Scope, name: str, raw: Json) -> None:
    ids, attributes = ids_of(raw, "I"), attributes_of(raw)
    backward = OPS[f"pd_op.{HIGHER_GRADS[name]}_grad"]
    known = {key: read_value(attributes.pop(key)) for key in list(attributes) if key in backward.attribute}
    operands: list[Any] = [(value := scope.values.tensor(id)) and Symbol(value) for id in ids]
    if backward is pd.pool2d_grad:
        operands[-1] = scope.values.numbers(ids[-1]) or operands[-1]
    with Builder(scope.block) as builder:
        builder.location = scope.location
        builder.attributes = scope.extras(name, {key: a for key, a in attributes.items() if key != "stop_gradient"})
        gradients = _gradients(HIGHER_GRADS[name], name.endswith("_triple_grad"), operands, known)
    wanted = set()
    for result, gradient in zip(raw["O"], gradients, strict=True):
        if gradient is not None and read_type(result["TT"]) != ABSENT:
            scope.define(result["%"], gradient.value)
            wanted.add(gradient.value)
    erase_unused(builder.ops, lambda op: wanted.isdisjoint(op.results))
