"""A grad op's dimension relation follows from its forward op's."""

from typing import Any

from .definition import Op, map_tensors
from .dims import Dims, Shaped, flatten, same_dims
from .relation import keep_unexplained_whole
from .signature import call_by_name


def gradient_dims(op: Op, values: dict[str, Any]) -> Dims:
    """Saved values and gradients are split as in the forward op; a gradient that lacks a factor sums over it."""
    forward = op.forward
    assert forward is not None and forward.dims_function is not None
    first = forward.results[0].name
    known = {spec.name: spec.default for spec in forward.attributes} | values
    for spec in forward.operands:
        if spec.name not in known:
            # An operand that is not saved has the shape of its updated form, or else of the first result.
            names = [f"{spec.name}_out"] + [first, f"{first}_grad"] * (
                not spec.optional and f"{spec.name}_out" not in values
            )
            stand_in = next((values[name] for name in names if values.get(name) is not None), None)
            known[spec.name] = map_tensors(lambda x: x.like(x.shape), [stand_in])[0]
    ahead: Dims = call_by_name(forward.dims_function, known)
    inputs: list[Shaped] = [x for x in flatten(known[spec.name] for spec in forward.operands) if x is not None]
    keep_unexplained_whole(inputs, ahead)
    for spec, result in zip(forward.results, ahead.results):
        for name in (spec.name, f"{spec.name}_grad"):
            if values.get(name) is not None and result is not None:
                map_tensors(same_dims, [values[name]], [result])
    gradients = map_tensors(lambda x: x.like(), [known[spec.name.removesuffix("_grad")] for spec in op.results])
    summed = [dim for x in (*inputs, *flatten(ahead.results)) if x for dim in x.dims]
    incoming = [values[spec.name] for spec in op.operands if spec.name.endswith("_grad")]
    is_linear = len(incoming) == 1 and isinstance(incoming[0], Shaped) and len(list(flatten(gradients))) == 1
    return Dims(
        *gradients,
        reduced=[dim for dim in summed if "cooperative" not in dim.factor.marks],
        linear=[incoming] if is_linear else [],
    )
