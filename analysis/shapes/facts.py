"""What one rank knows of an op's results before it runs, from what it knows of the operands."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ...dialects.define.call import Call
from ...dialects.define.dims import flatten
from ...dialects.define.kinds import ListKind
from ...dialects.errors import PirkitError, require
from ...dialects.types import DYNAMIC, Meta, meta, product
from .shards import Shape

_MOST_NUMBERS = 16


class Fact(NamedTuple):
    tensor: Meta | None
    """The value's type on this rank; None if it is no tensor."""
    numbers: tuple[Any, ...] | None = None
    """Its elements, if it is a small constant such as a size or an offset."""

    @property
    def shape(self) -> Shape:
        return self.tensor.shape if self.tensor else ()


def refined(declared: Meta | None, found: Meta | None) -> Meta | None:
    """The declared type, with the sizes that `found` knows better."""
    if declared is None or found is None or declared is found:
        return declared
    require(declared.admits(found.shape, found.dtype), f"its result is declared {declared}, but is {found}")
    return meta(map(max, declared.shape, found.shape), declared.dtype)


def either(one: Fact, other: Fact) -> Fact:
    """What holds for a value that may be one or the other, as after a branch."""
    if one.tensor is None or other.tensor is None:
        return Fact(None)
    shape = [size if size == other_size else DYNAMIC for size, other_size in zip(one.shape, other.shape)]
    return Fact(meta(shape, one.tensor.dtype))


def known_attributes(call: Call, operands: Sequence[Fact]) -> dict[str, Any]:
    """The attributes that are computed at run time for all ranks, but are constants for this one."""
    found: dict[str, Any] = {}
    for name, facts in call.fed(operands).items():
        if all(fact.numbers is not None for fact in facts):
            numbers = [number for fact in facts for number in fact.numbers]
            is_list = isinstance(call.op.attribute[name].kind, ListKind)
            found[name] = numbers if is_list else numbers[0]
    return found


def specialised(call: Call, operands: Sequence[Fact]) -> Call:
    """The call with this rank's shapes and constants."""
    known = known_attributes(call, operands)
    metas: list[Any] = [fact.tensor for fact in operands]
    if not known and None not in metas:
        return call.with_metas(tuple(metas))
    supplied = call.fed(metas)
    still_fed = [() if spec.name in known else supplied.get(spec.name, ()) for spec in call.op.fed]
    return Call.of(call.op, call.nest(metas), {**call.attributes, **known}, still_fed)


def _folded(call: Call, operands: Sequence[Fact], results: Sequence[Meta | None]) -> list[Fact] | None:
    """Run the op, if its results are small and depend on constants alone."""
    is_random = "key" in call.attributes
    is_still_fed = len(call.metas) != call.operand_count
    if call.op.effect or is_random or is_still_fed:
        return None
    if not all(tensor and 0 <= product(tensor.shape) <= _MOST_NUMBERS for tensor in results):
        return None
    arrays: list[np.ndarray] = []
    for index, (tensor, fact) in enumerate(zip(call.metas, operands)):
        if fact.numbers is not None:
            arrays.append(np.array(fact.numbers, tensor.dtype).reshape(tensor.shape))
        elif index in call.shape_only and tensor.is_static:
            arrays.append(np.broadcast_to(np.zeros((), tensor.dtype), tensor.shape))
        else:
            return None
    try:
        with np.errstate(all="ignore"):
            values = list(flatten(call.op.run(call.nest(arrays), call.attributes)))
    except (PirkitError, ValueError, IndexError, ArithmeticError):
        return None  # a run reports it, if the op is ever reached
    return [Fact(tensor, tuple(value.reshape(-1).tolist())) for tensor, value in zip(results, values)]


def results_of(call: Call, declared: tuple[Meta | None, ...], *operands: Fact) -> list[Fact]:
    call = specialised(call, operands)
    tensors = list(map(refined, declared, call.relation.result_metas)) if call.relation else declared
    return _folded(call, operands, tensors) or [Fact(tensor) for tensor in tensors]
