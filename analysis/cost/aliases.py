"""Which results take no memory of their own, because the kernel hands back a tensor that it already has."""

from collections.abc import Mapping
from functools import lru_cache

from xdsl.ir import SSAValue

from ...dialects.define.call import Call
from ...dialects.define.definition import dist, pd
from ...dialects.define.dims import flatten
from ...dialects.types import Meta, is_half

_VIEWS = frozenset({"reshape", "flatten", "squeeze", "unsqueeze", "assign", "share_data"})


@lru_cache(maxsize=1 << 12)
def aliases_of(call: Call) -> Mapping[int, int]:
    """For a result, what it is if their types are equal: an index into the operands, followed by the results."""
    if not call.op.exact and any(is_half(tensor.dtype) for tensor in call.metas):
        return {}  # the interpreter rounds it from float32, and so copies it
    return _handed_back(call)


@lru_cache(maxsize=1 << 12)
def aliases_on_device(call: Call, results: tuple[Meta | None, ...]) -> Mapping[int, int]:
    """The results that a GPU does not make, each with what it is. A reshape is one; the interpreter copies it."""
    if (call.op.forward or call.op).short_name in _VIEWS:
        return {0: next(index for index in range(len(call.metas)) if index not in call.shape_only)}
    tensors = (*call.metas, *results)
    candidates = {0: 0} if call.op is pd.cast else _handed_back(call)
    return {result: index for result, index in candidates.items() if tensors[index] is results[result]}


def _handed_back(call: Call) -> Mapping[int, int]:
    op, operand_count = call.op, len(call.metas)
    if op is pd.add_grad:
        return {0: 2, 1: 2}
    if op is pd.subtract_grad:
        return {0: 2}
    if op is pd.einsum:
        return {1 + operand_count + index: index for index in range(operand_count)}
    if op is pd.dropout:
        does_nothing = call.attributes["is_test"] and call.attributes["mode"] == "upscale_in_train"
        return {0: 0} if does_nothing else {}
    if op is pd.update_loss_scaling:
        return {index: index for index in range(call.sizes[0])}
    if op in (pd.depend, dist.wait, dist.shard_tensor, dist.reshard):
        return {0: 0}
    runs_its_body = op.kernel is op.body_function and op.in_place is not True
    return _through_body(call) if runs_its_body else {}


def _through_body(call: Call) -> Mapping[int, int]:
    body = call.body
    if body is None:
        return {}
    owner_of: dict[SSAValue, SSAValue] = {}
    for op in body.ops:
        for result, index in aliases_of(op.call).items():
            source = (*op.operands, *op.results)[index]
            if source.type == op.results[result].type:
                owner_of[op.results[result]] = owner_of.get(source) or source

    index_of: dict[SSAValue, int] = {argument: index for index, argument in enumerate(body.block.args)}
    found: dict[int, int] = {}
    for result, value in enumerate(flatten(body.results)):
        if value is not None:
            own_index = len(body.block.args) + result
            index = index_of.setdefault(owner_of.get(value) or value, own_index)
            if index != own_index:
                found[result] = index
    return found
