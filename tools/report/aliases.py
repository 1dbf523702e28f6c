"""Which results take no memory of their own, because the kernel hands back a tensor that it already has."""

from collections.abc import Mapping
from functools import lru_cache

from xdsl.ir import SSAValue

from ...dialects.define.call import Call
from ...dialects.define.definition import dist, pd
from ...dialects.define.dims import flatten
from ...dialects.types import is_half


@lru_cache(maxsize=1 << 12)
def aliases_of(call: Call) -> Mapping[int, int]:
    """For a result, what it is if their types are equal: an index into the operands, followed by the results."""
    op, count = call.op, len(call.metas)
    if not op.exact and any(is_half(tensor.dtype) for tensor in call.metas):
        return {}  # rounded from float32, and so copied
    if op is pd.add_grad or op is pd.subtract_grad:
        return {0: 2, 1: 2} if op is pd.add_grad else {0: 2}
    if op is pd.einsum:
        return {1 + count + i: i for i in range(count)}
    if op is pd.dropout:
        return {0: 0} if call.attributes["is_test"] and call.attributes["mode"] == "upscale_in_train" else {}
    if op is pd.update_loss_scaling:
        return {i: i for i in range(call.sizes[0])}
    if op in (pd.depend, dist.wait, dist.shard_tensor, dist.reshard):
        return {0: 0}
    return _through_body(call) if op.kernel is op.body_function and op.in_place is not True else {}


def _through_body(call: Call) -> Mapping[int, int]:
    if (body := call.body) is None:
        return {}
    roots: dict[SSAValue, SSAValue] = {}
    for op in body.ops:
        for result, index in aliases_of(op.call).items():
            source = (*op.operands, *op.results)[index]
            if source.type == op.results[result].type:
                roots[op.results[result]] = roots.get(source, source)
    count, first = len(body.block.args), dict[SSAValue, int]((v, i) for i, v in enumerate(body.block.args))
    results: list[SSAValue | None] = list(flatten(body.results))
    found = {i: first.setdefault(roots.get(v, v), count + i) for i, v in enumerate(results) if v is not None}
    return {result: index for result, index in found.items() if index != count + result}
