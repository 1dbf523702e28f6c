"""A grad op's dimension relation follows from its forward op's."""

from typing import Any

from .definition import Op, map_tensors
from .dims import Dims, Shaped, flatten, same_dims, unjoined
from .relation import keep_unexplained_whole
from .signature import OperandSpec, call_by_name


def gradient_dims(op: Op, values: dict[str, Any]) -> Dims:
    """Saved values and gradients are split as in the forward op; a gradient that lacks a factor sums over it."""
    forward = op.forward
    assert forward is not None and forward.dims_function is not None
    arguments = {spec.name: spec.default for spec in forward.attributes} | values
    for spec in forward.operands:
        if spec.name not in arguments:
            arguments[spec.name] = _stand_in(spec, forward, values)

    forward_dims: Dims = call_by_name(forward.dims_function, arguments)
    forward_operands = _present([arguments[spec.name] for spec in forward.operands])
    keep_unexplained_whole(forward_operands, forward_dims)
    for spec, result in zip(forward.results, forward_dims.results):
        for name in (spec.name, f"{spec.name}_grad"):
            if values.get(name) is not None and result is not None:
                map_tensors(same_dims, [values[name]], [result])

    differentiated = [arguments[spec.name.removesuffix("_grad")] for spec in op.results]
    gradients = map_tensors(lambda tensor: tensor.like(), differentiated)
    forward_tensors = forward_operands + _present(forward_dims.results)
    summed = [dim for tensor in forward_tensors for dim in tensor.dims if "cooperative" not in dim.factor.marks]

    incoming = [values[spec.name] for spec in op.operands if spec.name.endswith("_grad")]
    takes_one = len(incoming) == 1 and isinstance(incoming[0], Shaped)
    gives_one = len(list(flatten(gradients))) == 1
    return Dims(*gradients, reduced=summed, linear=[incoming] if takes_one and gives_one else [])


def _present(entries: Any) -> list[Shaped]:
    return [tensor for tensor in flatten(entries) if tensor is not None]


def _stand_in(operand: OperandSpec, forward: Op, values: dict[str, Any]) -> Any:
    """An operand that is not saved has the shape of its updated form, or else of the first result."""
    updated = f"{operand.name}_out"
    names = [updated]
    if not operand.optional and updated not in values:
        first = forward.results[0].name
        names += [first, f"{first}_grad"]
    model = next((values[name] for name in names if values.get(name) is not None), None)
    return map_tensors(unjoined, [model])[0]
