"""Gradients, with the calls of `paddle.static`."""

from collections.abc import Iterable, Sequence

from xdsl.ir import OpResult, SSAValue

from ...dialects.collector import collector_paused
from ...dialects.define.kinds import python_value
from ...dialects.errors import ShapeError, suggest
from ...dialects.ir.places import describe
from ...dialects.types import is_float, meta_of
from ..errors import EditError, NotFoundError
from ..objects.graph import Program, Value
from ..objects.handles import users_line
from ..objects.value import STOP_GRADIENT, ssa_within
from .differentiation import differentiate

Named = Value | str
"""A value, or the name of an input or of state."""


def _listed(given: Named | Iterable[Named | None] | None) -> list[Named | None]:
    return [] if given is None else [given] if isinstance(given, Value | str) else list(given)


def values_named(program: Program, given: Named | Iterable[Named] | None) -> list[Value]:
    block, items, found = program.global_block().block, _listed(given), list[Value]()
    variables = program._interface() if any(isinstance(item, str) for item in items) else None
    known = variables.inputs | variables.state if variables else {}
    for item in items:
        if isinstance(item, str) and item not in known:
            raise NotFoundError(f"{users_line()}: the program has no input or state {item!r}{suggest(item, known)}")
        found.append(Value(known[item].value if isinstance(item, str) else ssa_within(item, block)))  # pyright: ignore[reportArgumentType]
    return found


def program_of(value: object) -> Program:
    if not isinstance(value, Value):
        raise ShapeError(f"{users_line()}: expected a Value, got {type(value).__name__}")
    return value.program


def _is_marked(value: SSAValue) -> bool:
    if not isinstance(value, OpResult):
        return False
    flags = python_value(value.op.attributes.get(STOP_GRADIENT, ()))
    return len(flags) == len(value.op.results) and flags[value.index]


@collector_paused()
def gradients(
    targets: Value | Sequence[Value],
    inputs: Named | Sequence[Named],
    target_gradients: Value | Sequence[Value | None] | None = None,
    no_grad_set: Iterable[Named] | None = None,
) -> list[Value | None]:
    """Add the grad ops that give each input's gradient of the targets' sum, weighted by `target_gradients`.

    It is None for an input that has `stop_gradient` set, or on which no target depends.
    """
    ends = _listed(targets)
    program = program_of(ends[0] if ends else None)
    block = program.global_block().block
    outputs, sources, barred = (
        [value.ssa for value in values_named(program, given)] for given in (targets, inputs, no_grad_set)
    )
    seeds = [None if seed is None else ssa_within(seed, block) for seed in _listed(target_gradients)]  # pyright: ignore[reportArgumentType]
    if target_gradients is not None and len(seeds) != len(outputs):
        raise ShapeError(f"{users_line()}: there are {len(outputs)} targets, but {len(seeds)} target_gradients")
    seeds = seeds or [None] * len(outputs)
    for value in (*outputs, *sources, *filter(None, seeds)):
        if not isinstance(value, OpResult) or value.op.parent is not block:
            raise EditError(f"{users_line()}: {Value(value)} is inside a region; use a result of that region's op")
    for target, seed in zip(outputs, seeds):
        tensor = meta_of(target)
        if not is_float(tensor.dtype):
            raise ShapeError(f"{users_line()}: a {tensor} has no gradient ({describe(target.owner)})")  # pyright: ignore[reportArgumentType]
        if seed is not None and not tensor.admits(meta_of(seed).shape, meta_of(seed).dtype):
            raise ShapeError(f"{users_line()}: the gradient given for a {tensor} is a {meta_of(seed)}")
    stopped = set(barred)

    def is_stopped(value: SSAValue) -> bool:
        return value in stopped or _is_marked(value)

    wanted = [value for value in sources if is_float(meta_of(value).dtype) and not is_stopped(value)]
    found = dict(zip(wanted, differentiate(block, outputs, seeds, wanted, is_stopped)))
    return [None if (gradient := found.get(source)) is None else Value(gradient) for source in sources]


def append_backward(
    loss: Value, parameter_list: Sequence[Named] | None = None, no_grad_set: Iterable[Named] | None = None
) -> list[tuple[Value, Value | None]]:
    """Add Paddle's grad ops to the end of the loss's program. Gives each parameter with its gradient, or with None."""
    program = program_of(loss)
    every = parameter_list is None
    parameters = program.global_block().all_parameters() if every else values_named(program, parameter_list)
    parameters = list(dict.fromkeys(parameters))
    return list(zip(parameters, gradients(loss, parameters, no_grad_set=no_grad_set)))
