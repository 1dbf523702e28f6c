"""The names by which a plan can reach a program's inner values."""

from collections.abc import Iterator

from xdsl.dialects import func
from xdsl.ir import SSAValue

from ...dialects.define.definition import pd
from ...dialects.define.kinds import python_value
from ...dialects.ir.builder import LAYER_PATH
from ...dialects.ir.operation import DefinedOp, is_op
from ...dialects.ir.program import ops_in
from ...dialects.types import meta_of, meta_of_type


def activations_of(function: func.FuncOp) -> dict[str, list[SSAValue]]:
    """A parameter names the result of each forward op that combines it with an input's data.

    A layer path names the last result of that layer, the layers within it included.
    """
    found: dict[str, list[SSAValue]] = {}
    for op, parameters in _forward_ops_on_inputs(function):
        value = _main_result(op)
        may_start_backward = is_op(op, pd.full_like)
        if value is None or may_start_backward:
            continue
        for name in parameters:
            found.setdefault(name, []).append(value)
        for path in _enclosing_layers(op):
            found[path] = [value]
    return found


def _forward_ops_on_inputs(function: func.FuncOp) -> Iterator[tuple[DefinedOp, list[str]]]:
    """The forward ops that depend on an input, each with the parameters that first meet an input there."""
    parameters_behind: dict[object, list[str]] = {}  # of the ops that depend on no input
    on_inputs: set[object] = set()
    backward: set[object] = set()
    for op in ops_in(function.body.block):
        producers = [value.owner for value in op.operands]
        if op.name.endswith("_grad") or not backward.isdisjoint(producers):
            backward.add(op)
        elif not isinstance(op, DefinedOp):
            on_inputs.add(op)
            on_inputs.update(block for region in op.regions for block in region.blocks)
        elif is_op(op, pd.parameter):
            parameters_behind[op] = [op["name"]]
        else:
            names = [name for producer in producers for name in parameters_behind.get(producer, ())]
            parameters = list(dict.fromkeys(names))
            is_input = is_op(op, pd.data) and not op["persistable"]
            if is_input or not on_inputs.isdisjoint(producers):
                on_inputs.add(op)
                yield op, parameters
            elif not _is_reduced_to_a_number(op):
                parameters_behind[op] = parameters


def _is_reduced_to_a_number(op: DefinedOp) -> bool:
    """A penalty on a weight no longer stands for that weight."""
    result = _main_result(op)
    return result is not None and meta_of(result).ndim == 0 and any(meta_of(value).ndim for value in op.operands)


def _main_result(op: DefinedOp) -> SSAValue | None:
    """The result named `out`, or else the first, if it is one tensor."""
    if not op.results:
        return None
    names = [spec.name for spec in op.DEFINITION.results]
    value = dict(zip(names, op.nested_results())).get("out", op.results[0])
    return value if isinstance(value, SSAValue) and meta_of_type(value.type) else None


def _enclosing_layers(op: DefinedOp) -> Iterator[str]:
    """For an op in `/A/B/`, the paths `/A/` and `/A/B/`."""
    own = str(python_value(op.attributes.get(LAYER_PATH, "")))
    path = "/"
    for layer in own.split("/")[1:-1]:
        path += f"{layer}/"
        yield path
