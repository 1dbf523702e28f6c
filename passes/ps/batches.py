"""Split the batch over the trainers, by propagation and lowering over an axis of trainers."""

from collections import Counter
from collections.abc import Collection
from typing import Any

from xdsl.dialects import func

from ...dialects.define.definition import dist, pd
from ...dialects.dist.attributes import MeshAttr
from ...dialects.dist.ops import COLLECTIVES
from ...dialects.dist.placement import Mesh, Placement
from ...dialects.dist.program import MESH, mesh_of
from ...dialects.errors import PirkitError, require, suggest
from ...dialects.interface import Variable, interface
from ...dialects.ir.builder import Builder, Symbol
from ...dialects.ir.operation import DefinedOp, is_op
from ...dialects.ir.places import describe
from ...dialects.ps.job import TRAINER, ops_of
from ...dialects.ps.settings import Settings
from ...dialects.types import DYNAMIC, is_float
from ...spmd.annotation.constraints import constrain
from ...spmd.annotation.plan import matching
from .editing import replace


def place_on(
    function: func.FuncOp, axis: str, count: int, variables: Collection[Variable], split: Collection[str]
) -> None:
    """Annotate the variables: those named in `split` along their first dimension, and the others whole."""
    function.attributes[MESH] = MeshAttr(Mesh((axis,), (count,)))
    for variable in variables:
        whole = Placement.replicated(variable.meta.ndim)
        constrain(variable, Placement(((axis,), *whole.dims[1:])) if variable.name in split else whole)


def place_batch(function: func.FuncOp, settings: Settings, sent: Collection[str]) -> int:
    """Gives the batch's size: the first size of most inputs, unless one is dynamic."""
    variables = interface(function)
    leading = {name: variable.meta.shape[0] for name, variable in variables.inputs.items() if variable.meta.ndim}
    for glob in settings.whole_inputs:
        require(
            matching(glob, variables.inputs),
            f"whole_inputs: {glob!r} matches no input{suggest(glob, variables.inputs)}",
        )
        leading = {name: size for name, size in leading.items() if not matching(glob, [name])}
    counts = Counter(leading.values())
    batch = max(counts, key=lambda size: (size == DYNAMIC, size > 1, counts[size]), default=DYNAMIC)
    annotated = [
        *variables.inputs.values(),
        *variables.state.values(),
        *(x for x in variables.fetches.values() if x.name in sent),
    ]
    place_on(function, TRAINER, settings.trainers, annotated, [name for name, size in leading.items() if size == batch])
    return batch


class Estimates:
    """Trainers that do not wait for each other scale a sum over their own samples up to the whole batch."""

    def __init__(self, function: func.FuncOp, batch: int) -> None:
        self.function, self.batch, self.trainers = function, batch, mesh_of(function)
        count = self.trainers.size
        require(batch == DYNAMIC or batch >= count, f"a batch of {batch} leaves some of {count} trainers no sample")

    def scaled(self, x: Any, is_up: bool = True) -> Symbol:
        x, count = Symbol(x), self.trainers.size
        if self.batch == DYNAMIC or self.batch % count == 0:
            return x * (count if is_up else 1 / count)
        own = pd.cast(dist.span(over=self.trainers, size=self.batch)[1], dtype=x.dtype)
        if not is_float(x.dtype):
            return pd.floor_divide(x * self.batch, own)
        return x * (self.batch / own if is_up else own / self.batch)

    def _estimate(self, op: DefinedOp) -> Symbol | None:
        x = Symbol(op.operands[0])
        if is_op(op, dist.all_reduce, dist.to_partial) and op["kind"] not in ("sum", "prod"):
            return x
        if is_op(op, dist.all_reduce) and op["kind"] == "sum":
            return self.scaled(x.value)
        if is_op(op, dist.to_partial) and op["kind"] == "sum" and is_float(x.dtype):
            return self.scaled(x.value, is_up=False)
        is_size = x.shape == (1,) and x.dtype.kind == "i" and is_op(x.value.owner, pd.unsqueeze)
        return pd.concat([x] * self.trainers.size) if is_op(op, dist.all_gather) and is_size else None

    def replace_collectives(self) -> None:
        for op in ops_of(self.function, *COLLECTIVES, dist.to_partial):
            with Builder(op):
                if (estimate := self._estimate(op)) is None:
                    reader = next((use.operation for use in op.results[0].uses), op)
                    raise PirkitError(f"{describe(reader)}: it reads other trainers' samples, so it needs mode sync")
            replace(op, [estimate.value])
