"""The names by which a plan can reach a program's inner values."""

from xdsl.dialects import func
from xdsl.ir import Operation, SSAValue

from ...dialects.define.definition import pd
from ...dialects.define.kinds import python_value
from ...dialects.ir.builder import LAYER_PATH
from ...dialects.ir.operation import DefinedOp, is_op
from ...dialects.ir.program import ops_in
from ...dialects.types import meta_of_type


def _main_result(op: DefinedOp) -> SSAValue | None:
    named = dict(zip((spec.name for spec in op.DEFINITION.results), op.nested_results()))
    value = named.get("out", op.results[0] if op.results else None)
    return value if isinstance(value, SSAValue) and meta_of_type(value.type) else None


def activations_of(function: func.FuncOp) -> dict[str, list[SSAValue]]:
    """A parameter names the result of each forward op that combines it with an input's data.

    A layer path names the last result of that layer, the layers within it included.
    """
    found: dict[str, list[SSAValue]] = {}
    weights: dict[object, list[str]] = {}
    """For an op that reads only parameters, their names."""
    from_inputs, backward = set[object](), set[object]()
    for op in ops_in(function.body.block):
        above = [value.owner for value in op.operands]
        if op.name.endswith("_grad") or any(owner in backward for owner in above):
            backward.add(op)
        elif not isinstance(op, DefinedOp):
            from_inputs.update([op, *(block for region in op.regions for block in region.blocks)])
        elif is_op(op, pd.parameter):
            weights[op] = [op["name"]]
        else:
            names = list(dict.fromkeys(name for owner in above for name in weights.get(owner, ())))
            if not (is_op(op, pd.data) and not op["persistable"]) and not any(owner in from_inputs for owner in above):
                weights[op] = names
                continue
            from_inputs.add(op)
            if (value := _main_result(op)) is not None and not _starts_backward(op):
                for name in names:
                    found.setdefault(name, []).append(value)
                parts = str(python_value(op.attributes.get(LAYER_PATH, ""))).split("/")[1:-1]
                found.update((f"/{'/'.join(parts[: end + 1])}/", [value]) for end in range(len(parts)))
    return found


def _starts_backward(op: Operation) -> bool:
    return is_op(op, pd.full_like)
