"""A convolution is a product of its filter with the windows of its input. So a norm can be folded into the filter."""

import math
from collections.abc import Sequence

from ....dialects.define.call import Call
from ....dialects.types import DYNAMIC
from ..algebra.numbers import is_unknown
from ..algebra.terms import Term, Terms
from .table import ARITHMETIC, defining

_BATCH, _GROUP, _TAP, _CHANNEL, _PLACE = range(5)


@defining(ARITHMETIC, "conv2d conv3d depthwise_conv2d")
def _convolution(
    terms: Terms,
    input: Term,
    filter: Term,
    strides: Sequence[int],
    paddings: Sequence[int],
    padding_algorithm: str,
    dilations: Sequence[int],
    groups: int,
    data_format: str,
    call: Call,
) -> Term | None:
    has_activation = call.attributes.get("fuse_relu_before_depthwise_conv")
    is_plain = input.stored == input.shape and not any(map(is_unknown, filter.shape)) and not has_activation
    if not is_plain or call.relation is None or (result := call.relation.result_metas[0]) is None:
        return None
    is_last = data_format[-1] == "C"
    dims = slice(1, -1) if is_last else slice(2, None)
    head = ("windows", filter.shape[2:], strides, paddings, padding_algorithm, dilations, is_last)
    counts = [
        terms.size((head, dim, size)) if count == DYNAMIC else count
        for dim, (size, count) in enumerate(zip(input.shape[dims], result.shape[dims]))
    ]
    batch, made, taps = input.shape[0], filter.shape[0], math.prod(filter.shape[1:])
    sizes = {_BATCH: batch, _GROUP: groups, _TAP: taps, _CHANNEL: made // groups, _PLACE: math.prod(counts)}
    windows = terms.atom(head, [input._replace(scale=1)], [batch, groups, taps, sizes[_PLACE]]).times(input.scale)
    weights = terms.reshape(filter, [groups, made // groups, taps])
    operands = [(windows, [_BATCH, _GROUP, _TAP, _PLACE]), (weights, [_GROUP, _CHANNEL, _TAP])]
    out = [_BATCH, _PLACE, _GROUP, _CHANNEL] if is_last else [_BATCH, _GROUP, _CHANNEL, _PLACE]
    shape = [batch, *counts, made] if is_last else [batch, made, *counts]
    return terms.reshape(terms.contract(operands, out, sizes), shape)
