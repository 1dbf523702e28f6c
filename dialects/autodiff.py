"""Gradients of straight-line code, from the ops' definitions."""

from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from typing import Any

from xdsl.ir import Operation, SSAValue

from .define.definition import Op, pd
from .define.dims import flatten
from .define.signature import call_by_name, parameter_names
from .errors import PirkitError
from .ir.builder import Symbol, named_symbols, symbols
from .ir.dataflow import data_read
from .ir.operation import DefinedOp
from .ir.places import describe
from .types import is_absent, is_float, meta_of_type

Contributions = Iterable[tuple[SSAValue, Symbol | None]]
"""What one op adds to the gradient of each value that it reads."""

IN_PYLAYER = "in_pylayer"
"""Marks an op that was read from a PyLayer, whose gradient is not that of its ops."""


class NoGradient(PirkitError):
    """An op on the path has no gradient definition."""


def gradient_inputs(op: DefinedOp, incoming: Sequence[Symbol | None]) -> dict[str, Any]:
    """All that an op's gradient can name: operands, attributes, results, and `<result>_grad`."""
    values = named_symbols(op)
    start = 0
    for spec, entry, size in zip(op.DEFINITION.results, symbols(op.nested_results()), op.result_sizes):
        values.setdefault(spec.name, entry)
        values[f"{spec.name}_grad"] = list(incoming[start : start + size]) if spec.is_list else incoming[start]
        start += size
    return values


def emit_gradient(op: DefinedOp, incoming: Sequence[Symbol | None]) -> list[Symbol | None]:
    """Add the ops of one op's gradient to the active builder. Gives a gradient or None for each flat operand."""
    definition = op.DEFINITION
    values = gradient_inputs(op, incoming)
    if definition.vjp_function is not None:
        _fill_incoming(definition, values, parameter_names(definition.vjp_function))
        made = call_by_name(definition.vjp_function, values)
        entries = list(made) if isinstance(made, tuple) else [made]
    elif definition.backward is not None:
        _fill_incoming(definition, values, parameter_names(definition.backward.kernel))
        by_name = _call_grad_op(definition.backward, values)
        entries = [by_name.get(f"{spec.name}_grad") for spec in definition.operands]
    else:
        raise NoGradient(f"{op.name} has no gradient")
    flat: list[Symbol | None] = []
    for index, size in enumerate(op.call.sizes):
        entry = entries[index] if index < len(entries) else None
        flat += entry if isinstance(entry, list) else [entry] * size
    return flat


def _fill_incoming(definition: Op, values: dict[str, Any], taken: Sequence[str]) -> None:
    """A missing gradient that is `taken` becomes zeros. One that is there and not taken would be lost."""
    for spec in definition.results:
        name = f"{spec.name}_grad"
        gradients = list(flatten([values[name]]))
        if name in taken:
            results = flatten([values[spec.name]])
            filled = [_or_zeros(gradient, result) for gradient, result in zip(gradients, results)]
            values[name] = filled if spec.is_list else filled[0]
        elif any(gradient is not None for gradient in gradients):
            raise NoGradient(f"{definition.name} has no gradient through its result {spec.name}")


def _call_grad_op(backward: Op, values: Mapping[str, Any]) -> dict[str, Any]:
    """Gives its results by name."""
    names = [spec.name for spec in (*backward.operands, *backward.attributes)]
    made = backward(**{name: values[name] for name in names if name in values})
    results = made if len(backward.results) > 1 else [made]
    return {spec.name: result for spec, result in zip(backward.results, results)}


def _or_zeros(gradient: Symbol | None, result: Symbol | None) -> Symbol | None:
    return pd.full_like(result, value=0.0) if gradient is None and result is not None else gradient


def declared_gradients(op: Operation, incoming: Sequence[Symbol | None], active: Set[SSAValue]) -> Contributions:
    if not isinstance(op, DefinedOp):
        raise NoGradient(f"{op.name} has no gradient")
    return zip(op.operands, emit_gradient(op, incoming))


def _can_carry_gradient(value: SSAValue) -> bool:
    """A list of tensors can. Its ops have no gradient, which must be an error and not a gradient of zero."""
    tensor = meta_of_type(value.type)
    return is_float(tensor.dtype) if tensor else not is_absent(value)


def backpropagate(
    ops: Sequence[Operation],
    seeds: Mapping[SSAValue, SSAValue],
    sources: Sequence[SSAValue],
    *,
    is_stopped: Callable[[SSAValue], bool] = lambda value: False,
    rule: Callable[[Operation, Sequence[Symbol | None], Set[SSAValue]], Contributions] = declared_gradients,
) -> list[SSAValue | None]:
    """Add the backward pass of `ops` to the active builder. Gives each source's gradient, or None if it has none.

    `rule` adds one op's gradient. It gets the gradients of the op's results, and the values that need one.
    """
    active = set(sources)
    for op in ops:
        if not active.isdisjoint(data_read(op)):
            active.update(r for r in op.results if _can_carry_gradient(r) and not is_stopped(r))
    terms = {value: [Symbol(seed)] for value, seed in seeds.items() if value in active}

    def total(value: SSAValue) -> Symbol | None:
        if len(terms.get(value, ())) > 1:
            terms[value] = [pd.add_n(terms[value])]
        return terms[value][0] if value in terms else None

    for op in reversed(ops):
        has_incoming = any(result in terms for result in op.results)
        if not has_incoming or active.isdisjoint(data_read(op)):
            continue
        if IN_PYLAYER in op.attributes:
            raise NoGradient(f"{describe(op)}: it is part of a PyLayer, whose gradient the file does not hold")
        incoming = [total(result) for result in op.results]
        for value, gradient in rule(op, incoming, active):
            if gradient is not None and value in active:
                terms.setdefault(value, []).append(gradient)
    totals = [total(source) for source in sources]
    return [None if gradient is None else gradient.value for gradient in totals]
