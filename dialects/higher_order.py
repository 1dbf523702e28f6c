"""Gradients of ops that declare none, and so of grad ops: a gradient can be differentiated again, to any order.

No op has a second derivative of its own. A grad op is written in other ops, which are then differentiated.
"""

from collections.abc import Callable, Mapping, Sequence, Set
from typing import Any

from xdsl.ir import Operation, SSAValue

from .autodiff import Contributions, backpropagate, declared_gradients
from .define.call import Call
from .define.definition import Op, active_builder, map_tensors, pd
from .define.dims import flatten
from .define.signature import call_by_name
from .ir.bodies import inline
from .ir.builder import Symbol, named_symbols, value_of
from .ir.operation import DefinedOp
from .types import meta_of

Incoming = Sequence[Symbol | None]
Rule = Callable[[Operation, Incoming, Set[SSAValue]], Contributions]


def any_gradient(op: Operation, incoming: Incoming, active: Set[SSAValue]) -> Contributions:
    """A rule for `backpropagate`: the declared gradient, or else that of the op written in other ops."""
    if not isinstance(op, DefinedOp) or op.DEFINITION.backward or op.DEFINITION.vjp_function:
        return declared_gradients(op, incoming, active)
    if (found := _through_linear_forward(op, incoming)) is not None:
        return found
    builder = active_builder.get()
    start = len(builder.ops)
    results = _in_other_ops(op, [gradient is not None for gradient in incoming])
    if results is None:
        return declared_gradients(op, incoming, active)
    sources = list(dict.fromkeys(value for value in op.operands if value in active))
    return zip(sources, gradients_through(builder.ops[start:], list(zip(results, incoming)), sources))


def gradients_through(
    ops: Sequence[Operation],
    seeds: Sequence[tuple[Any, Symbol | None]],
    sources: Sequence[Any],
    rule: Rule = any_gradient,
    is_stopped: Callable[[SSAValue], bool] = lambda value: False,
) -> list[Symbol | None]:
    """As `backpropagate`, for values or symbols. A value may have several seeds, or None for one."""
    terms: dict[SSAValue, list[Symbol]] = {}
    for value, seed in seeds:
        if value is not None and seed is not None:
            terms.setdefault(value_of(value), []).append(seed)
    totals = {value: (pd.add_n(own) if len(own) > 1 else own[0]).value for value, own in terms.items()}
    found = backpropagate(ops, totals, list(map(value_of, sources)), is_stopped=is_stopped, rule=rule)
    return [None if gradient is None else Symbol(gradient) for gradient in found]


def _in_other_ops(op: DefinedOp, used: Sequence[bool]) -> Sequence[Any] | None:
    definition = op.DEFINITION
    if definition.traced_function is not None:
        return list(flatten([call_by_name(definition.traced_function, named_symbols(op))]))
    if (forward := _forward_call(op)) is not None and forward[0].body is not None:
        return _from_forward_body(op, *forward)
    if op.call.body is None or _reads_statistics(definition):
        return None
    return inline(op.call.body, active_builder.get(), op.operands, used)


def _reads_statistics(definition: Op) -> bool:
    """Whether it reads what its forward op only saved for it. No gradient flows back through such a value."""
    if definition.forward is None:
        return False
    saved = {spec.name for spec in definition.forward.results[1:]}
    return any(spec.name in saved and spec.kind.description != "an integer tensor" for spec in definition.operands)


def _forward_call(op: DefinedOp) -> tuple[Call, dict[str, Any]] | None:
    """A grad op's forward call and that call's operands, if the grad op is given all that it takes."""
    forward, given = op.DEFINITION.forward, named_symbols(op)
    if forward is None or op.call.operand_count != len(op.operands):
        return None
    operands = {spec.name: given.get(spec.name, given.get(f"{spec.name}_out")) for spec in forward.operands}
    if any(operands[spec.name] is None and not (spec.optional and spec.name in given) for spec in forward.operands):
        return None
    attributes = {spec.name: given[spec.name] for spec in forward.attributes if spec.name in given}
    if given.get("reduce_all") or any(
        spec.name not in attributes and spec.name != "dtype" for spec in forward.attributes
    ):
        return None
    metas = map_tensors(lambda symbol: meta_of(symbol.value), list(operands.values()))
    return Call.of(forward, metas, attributes), operands


def _incoming_name(definition: Op) -> str | None:
    names = [spec.name for spec in definition.operands if spec.name.endswith("_grad")]
    return names[0] if len(names) == 1 else None


def _from_forward_body(op: DefinedOp, forward: Call, operands: Mapping[str, Any]) -> Sequence[Any] | None:
    """Nothing saved is read, since it would hide how it depends on the operands."""
    builder, given = active_builder.get(), named_symbols(op)
    if forward.op.has_list_result or any(spec.is_list for spec in forward.op.operands):
        return None
    assert forward.body is not None
    # One tensor may be several operands, each with a gradient of its own.
    copies = {name: pd.assign(symbol) for name, symbol in operands.items() if symbol is not None}
    start = len(builder.ops)
    seeds = [given.get(f"{spec.name}_grad") for spec in forward.op.results]
    results = inline(forward.body, builder, list(map(value_of, copies.values())), [bool(seed) for seed in seeds])
    gradients = gradients_through(builder.ops[start:], list(zip(results, seeds)), list(copies.values()))
    by_name = {f"{name}_grad": gradient for name, gradient in zip(copies, gradients)}
    return [by_name.get(spec.name) for spec in op.DEFINITION.results]


def _through_linear_forward(op: DefinedOp, incoming: Incoming) -> Contributions | None:
    """For the grad op of f(a, b, ...), where f is linear in each group of operands: a sum, a product, a slice.

    Each group in turn takes the values of its incoming gradients. Then f gives a term of the gradient for `out_grad`,
    and the grad op itself gives a term for each operand of the other groups.
    """
    backward, seed_name = op.DEFINITION, _incoming_name(op.DEFINITION)
    found = _forward_call(op)
    if found is None or seed_name is None or len(found[0].op.results) != 1:
        return None
    forward, operands = found
    relation = forward.relation
    if relation is None or "sum" not in relation.commutes:
        return None
    flat = [symbol for symbol in flatten(operands.values()) if symbol is not None]
    positions = forward.named(range(len(flat)))
    differentiated = list(flatten(positions[spec.name.removesuffix("_grad")] for spec in backward.results))
    if not set(differentiated) - {None} <= set(flatten(relation.linear)):
        return None

    given, tangents = named_symbols(op), dict(zip(differentiated, incoming))
    terms: list[tuple[SSAValue, Symbol | None]] = []
    for group in relation.linear:
        if not any(tangents.get(index) for index in group):
            continue
        moved = list(flat)
        for index in group:
            moved[index] = tangents.get(index) or pd.full_like(flat[index], value=0)
        terms.append((given[seed_name].value, forward.op(*forward.nest(moved), **forward.attributes)))
        if others := [index for index in differentiated if index is not None and index not in group]:
            values = given | forward.named(moved)
            again = backward(*(values[spec.name] for spec in backward.operands), **op.call.attributes)
            terms += [(flat[i].value, term) for i, term in zip(differentiated, flatten(again)) if i in others]
    return terms
