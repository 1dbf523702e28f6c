"""Run an update function on state that stays in place: a server's share, or in geo a trainer's copy."""

import zlib
from collections.abc import Mapping, Sequence

import numpy as np
from xdsl.dialects import func

from ...analysis.liveness import Lifetimes
from ...dialects.define.context import KernelContext
from ...dialects.dist.ops import combine
from ...dialects.errors import PirkitError
from ...dialects.interface import interface
from ...dialects.ir.operation import DefinedOp
from ...dialects.ir.places import describe
from ...dialects.ps import ops as ps
from ...dialects.ps.job import ops_of
from ...dialects.types import is_float
from ..interpreter import Interpreter, Step
from ..rank import Tensors
from .first_values import draw_rows, no_storage
from .messages import Push, Rows
from .tables import Table, summed


def inputs_of(function: func.FuncOp) -> dict[str, bool]:
    """What an update takes, and whether each server takes only its part."""
    found = {name: not variable.placement.is_replicated for name, variable in interface(function).inputs.items()}
    return found | {name: name in op["split"] for op in ops_of(function, ps.listen_and_serv) for name in op["names"]}


def _weighted(x: np.ndarray, weight: float) -> np.ndarray:
    return x if weight == 1 else np.asarray(x * weight if is_float(x.dtype) else np.round(x * weight)).astype(x.dtype)


class Updater:
    def __init__(self, function: func.FuncOp, dense: Tensors, tables: Mapping[str, Table]) -> None:
        self.function, self.dense, self.tables = function, dense, tables
        self.lifetimes, self.inputs = Lifetimes(function.body.block), inputs_of(function)
        self.working_bytes = 0

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for x in (*self.dense.values(), *self.tables.values()))

    def _rows(self, table: Table, pushes: Sequence[Push], weight: float, inputs: Tensors) -> np.ndarray | slice:
        """Which rows the update takes. Their gradients go into `inputs`."""
        layout, sent = table.layout, dict[str, Rows]()
        for name in layout.inputs:
            if parts := [push.sparse[name] for push in pushes if name in push.sparse]:
                sent[name] = parts[0] if len(parts) == 1 else summed(parts)
        ids = np.unique(np.concatenate([np.zeros(0, np.int64), *(rows.ids for rows in sent.values())]))
        table.before_update(ids)
        slots = table.slots(ids)
        places = np.cumsum(slots >= 0) - 1 if layout.lazy else slots
        for name, rows in sent.items():
            at = np.searchsorted(ids, rows.ids)
            count, exists = int((slots >= 0).sum()) if layout.lazy else table.count, slots[at] >= 0
            inputs[name] = np.zeros((count, layout.width), rows.values.dtype)
            inputs[name][places[at[exists]]] = _weighted(rows.values[exists], weight)
        return slots[slots >= 0] if layout.lazy else slice(table.count)

    def apply(self, pushes: Sequence[Push], weight: float, context: KernelContext) -> Step:
        """One update, on the sum of the pushes times `weight`. Gives its fetches."""
        names = dict.fromkeys(name for push in pushes for name in push.dense)
        inputs = {x: _weighted(combine([p.dense[x] for p in pushes if x in p.dense], "sum"), weight) for x in names}
        chosen = {table: self._rows(table, pushes, weight, inputs) for table in self.tables.values()}
        if missing := [name for name in self.inputs if name not in inputs]:
            raise PirkitError(f"{describe(self.function)}: the update needs {missing[0]!r}, which no trainer sends")

        def listen(op: DefinedOp, operands: Sequence[np.ndarray]) -> Step:
            yield from ()
            return [inputs[name] for name in op["names"]]

        rows = {name: table.columns[name][slots] for table, slots in chosen.items() for name in table.layout.state}
        interpreter = Interpreter(self.lifetimes, context, inputs, self.dense | rows)
        interpreter.served, resting = {ps.listen_and_serv: listen, ps.sparse_table: no_storage}, interpreter.memory.live
        yield from interpreter.run(self.function.body.block)
        self.working_bytes, written = interpreter.memory.peak - resting, interpreter.written
        self.dense = self.dense | {name: x for name, x in written.items() if name not in rows}
        # A result may be a view of the rows that are about to be overwritten.
        fresh = {name: x.copy() if x.base is not None else x for name, x in written.items() if name in rows}
        for table, slots in chosen.items():
            for name in table.layout.state.keys() & fresh.keys():
                table.columns[name][slots] = fresh[name]
            self._count(table, pushes, context)
        return interpreter.fetched

    def _count(self, table: Table, pushes: Sequence[Push], context: KernelContext) -> None:
        if counts := [rows for push in pushes for name, rows in push.counts if name == table.layout.name]:
            key = zlib.crc32(table.layout.name.encode())
            table.after_update(summed(counts), lambda ids: draw_rows(ids, 1, key, *context.moment)[:, 0])
