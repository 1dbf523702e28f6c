"""Result types of ops whose sizes come from values: such a size is dynamic, and the rest are inferred."""

from collections.abc import Mapping, Sequence
from typing import Any

from xdsl import ir

from ...dialects.define.call import Call
from ...dialects.define.definition import Op, map_tensors, pd
from ...dialects.define.dims import flatten
from ...dialects.errors import require
from ...dialects.types import DYNAMIC, meta, meta_of, product

_SLICES = (pd.slice, pd.strided_slice)


def _sizes(given: Any) -> list[int | None]:
    """None for each number that a value supplies."""
    sizes: list[Any] = []
    for item in flatten([given]):
        count = product(meta_of(item).shape) if isinstance(item, ir.SSAValue) else None
        require(count != DYNAMIC, "the number of sizes is unknown; give result_types")
        sizes += [item] if count is None else [None] * count
    return sizes


def run_time_types(op: Op, operands: Sequence[Any], attributes: Mapping[str, Any]) -> list[ir.Attribute] | None:
    """None where the op's own relation applies."""
    fed = {s.name for s in op.fed if any(isinstance(x, ir.SSAValue) for x in flatten([attributes.get(s.name)]))}
    if not fed or not all(isinstance(x, ir.SSAValue) for x in flatten(operands) if x is not None):
        return None
    metas = map_tensors(meta_of, operands)
    if op.forward is not None:
        # A gradient has the type of what it is the gradient of.
        named = {f"{spec.name}_grad": entry for spec, entry in zip(op.operands, metas)}
        entries = [named.get(spec.name) for spec in op.results]
        return None if None in entries else [tensor.type for tensor in flatten(entries)]
    if op is pd.arange:
        return [meta([DYNAMIC], attributes.get("dtype") or op.attribute["dtype"].default).type]
    if op in _SLICES:
        axes = list(flatten([attributes.get("axes", ())]))
        require(all(-metas[0].ndim <= axis < metas[0].ndim for axis in axes), f"axes {axes} do not fit")
        axes, dropped = ({a % metas[0].ndim for a in x} for x in (axes, attributes.get("decrease_axis", ())))
        shape = [DYNAMIC if axis in axes else size for axis, size in enumerate(metas[0].shape) if axis not in dropped]
        return [meta(shape, metas[0].dtype).type]
    if op is pd.tile:
        repeats, x = _sizes(attributes["repeat_times"]), metas[0]
        pairs = zip([1] * (len(repeats) - x.ndim) + list(x.shape), [1] * (x.ndim - len(repeats)) + repeats)
        return [meta([product([size, DYNAMIC if n is None else n]) for size, n in pairs], x.dtype).type]
    if "shape" not in fed:
        return None
    sizes = _sizes(attributes["shape"])
    if op in (pd.reshape, pd.expand):
        x, kept = metas[0], -1 if op is pd.expand else None if attributes.get("allow_zero") else 0
        own = dict(enumerate(x.shape, len(sizes) - x.ndim if op is pd.expand else 0))
        shape = [DYNAMIC if n is None else own.get(axis, DYNAMIC) if n == kept else n for axis, n in enumerate(sizes)]
        return [meta(shape, x.dtype).type]
    shape = [DYNAMIC if size is None else size for size in sizes]
    stand_ins = {name: 1 for name in fed} | {"shape": [abs(size) for size in shape]}
    results = Call.of(op, metas, {**attributes, **stand_ins}).nested_results()
    return [meta(shape, results[0].dtype).type] if len(results) == 1 else None
