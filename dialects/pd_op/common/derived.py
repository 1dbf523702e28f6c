"""Grad ops of fused ops, derived from the forward op's body."""

import inspect
from typing import Any

from ...autodiff import backpropagate
from ...define.call import Call
from ...define.definition import Op, active_builder, map_tensors
from ...define.dims import flatten
from ...define.kinds import Tensor
from ...ir.bodies import inline
from ...ir.builder import Symbol, value_of
from ...ir.operation import DefinedOp
from ...types import meta, meta_of


def derive_grad(forward: Op, operands: str, of: str, *, omit: str = "", **fixed: Any) -> Op:
    """Declare `<op>_grad` with Paddle's operands; `name?` may be absent. It has the attributes not named in `omit`.

    Its body is the forward body's gradient, which reads the saved results and recomputes the rest.
    `fixed` gives the omitted attributes.
    """
    names = [name.removesuffix("?") for name in operands.split()]

    def gradients(*tensors: Any, **attributes: Any) -> Any:
        if active_builder.get() is None:
            return _evaluate(backward, list(tensors), attributes)
        given = dict(zip(names, map_tensors(value_of, tensors)))
        found = _differentiate(forward, given, attributes | fixed, of.split())
        return tuple(found) if len(found) > 1 else found[0]

    positional = inspect.Parameter.POSITIONAL_OR_KEYWORD
    parameters = [
        inspect.Parameter(name, positional, annotation=Tensor | None if written.endswith("?") else Tensor)
        for name, written in zip(names, operands.split())
    ]
    inherited = inspect.signature(forward.kernel).parameters
    parameters += [inherited[spec.name] for spec in forward.attributes if spec.name not in omit.split()]
    gradients.__signature__ = inspect.Signature(parameters)  # pyright: ignore[reportFunctionMemberAccess]
    backward = forward.grad(of)(gradients)
    return backward


def _differentiate(forward: Op, given: dict[str, Any], attributes: dict[str, Any], of: list[str]) -> list[Any]:
    builder = active_builder.get()
    inputs: dict[str, Any] = {spec.name: given.get(spec.name) for spec in forward.operands}
    present = [value for value in inputs.values() if value is not None]
    body = Call.of(forward, map_tensors(meta_of, list(inputs.values())), attributes).body
    assert body is not None

    start = len(builder.ops)
    recomputed = inline(body, builder, present, used=[True] * len(body.results))
    results = {spec.name: value for spec, value in zip(forward.results, recomputed)}
    ops = [op for op in builder.ops[start:] if isinstance(op, DefinedOp)]

    sources = [name for name in of if inputs.get(name) is not None]
    out = results[forward.main_result]
    assert out is not None
    gradients = backpropagate(ops, {out: given[f"{forward.main_result}_grad"]}, [inputs[name] for name in sources])
    by_name = {name: Symbol(value) for name, value in zip(sources, gradients) if value is not None}

    for name, value in results.items():
        saved = given.get(name)
        if value is not None and saved is not None and value not in present:
            value.replace_all_uses_with(saved)
    return [by_name.get(name) for name in of]


def _evaluate(op: Op, arrays: list[Any], attributes: dict[str, Any]) -> Any:
    """A gradient exists only as ops, so the kernel traces them for these shapes and runs them."""
    body = Call.of(op, map_tensors(lambda x: meta(x.shape, x.dtype), arrays), attributes).body
    assert body is not None
    values: dict[Any, Any] = dict(zip(body.block.args, (x for x in arrays if x is not None)))
    for inner in body.ops:
        made = inner.DEFINITION.run(inner.call.nest([values[value] for value in inner.operands]), inner.call.attributes)
        values.update(zip(inner.results, flatten(made)))
    results = map_tensors(values.__getitem__, body.results)
    return tuple(results) if len(results) > 1 else results[0]
