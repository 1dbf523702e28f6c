"""The state that a rank starts with: what it is given, or else what its startup function makes."""

import zlib
from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np
from xdsl.dialects import func

from ...analysis.liveness import Lifetimes
from ...dialects.define.context import KernelContext
from ...dialects.dist.placement import Mesh
from ...dialects.errors import PirkitError
from ...dialects.interface import Variable, interface
from ...dialects.ir.operation import DefinedOp
from ...dialects.ir.places import describe
from ...dialects.pd_op.random.draws import _mix  # the rows must be those of the random ops
from ...dialects.ps import ops as ps
from ...dialects.ps.job import ops_of
from ...dialects.types import meta_of, show_shape
from ..interpreter import Interpreter, Step
from ..memory import placeholder
from ..rank import Tensors
from .tables import IDS, GrowingTable, Layout, Maker, Table

_ROWS_AT_ONCE = 1 << 16


def draw_rows(ids: np.ndarray, width: int, *words: int) -> np.ndarray:
    """The rows `ids` of the uniform numbers that a random op draws for a matrix."""
    state = np.zeros(1, np.uint64)
    for word in words:
        state = _mix(state, word)
    return (_mix(_mix(state, ids)[:, None], np.arange(width)) >> np.uint64(11)) * 2.0**-53


def _recipe(op: DefinedOp, width: int, seed: int) -> Maker:
    numbers, words = op["numbers"], (op["seed"],) if op["seed"] else (0, op["key"], seed, 0)

    def make(ids: np.ndarray) -> np.ndarray:
        if op["initializer"] == "full":
            return np.full((len(ids), width), numbers[0])
        drawn = draw_rows(ids, width, 0, *words)
        if op["initializer"] == "uniform":
            return numbers[0] + (numbers[1] - numbers[0]) * drawn
        angle = 2 * np.pi * draw_rows(ids, width, 1, *words)
        return numbers[0] + numbers[1] * np.sqrt(-2 * np.log1p(-drawn)) * np.cos(angle)

    return make


def no_storage(op: DefinedOp, operands: Sequence[np.ndarray]) -> Step:
    """Serves `ps.fake_init`, and the ops that only describe."""
    yield from ()
    return [placeholder(meta_of(value).shape, meta_of(value).dtype) for value in op.results]


def made_by(startup: func.FuncOp | None) -> set[str]:
    return {*(interface(startup).writes if startup else ()), *(op["state"] for op in ops_of(startup, ps.init_rows))}


class FirstValues:
    """`given` holds this rank's shards."""

    def __init__(self, given: Tensors, startup: func.FuncOp | None, mesh: Mesh, index: int, seed: int) -> None:
        self.given, self.startup, self.mesh, self.index, self.seed = given, startup, mesh, index, seed
        self.writes = interface(startup).writes if startup else {}
        self.recipes = {op["state"]: op for op in ops_of(startup, ps.init_rows)}

    @cached_property
    def made(self) -> Tensors:
        assert self.startup is not None
        block = self.startup.body.block
        interpreter = Interpreter(
            Lifetimes(block), KernelContext(self.mesh.coordinates(self.index), (self.seed, 0)), {}, {}
        )
        interpreter.served = dict.fromkeys((ps.fake_init, ps.init_rows), no_storage)
        for request in interpreter.run(block):
            raise PirkitError(f"{describe(request.op)}: a startup function cannot wait for other ranks")
        return interpreter.written

    def dense(self, variables: Mapping[str, Variable]) -> Tensors:
        found: Tensors = {}
        for name, variable in variables.items():
            source = name if name in self.given or name in self.writes else variable.op["initial_from"]
            if source in self.given:
                value = self.given[source]
            elif self.writes[source].placement.is_replicated:
                value = variable.shard_of(self.made[source], self.mesh, self.index)
            else:
                value = self.made[source]
            found[name] = value.astype(variable.meta.dtype, copy=False)
        return found

    def _maker(self, layout: Layout, name: str) -> Maker:
        if name in self.recipes:
            return _recipe(self.recipes[name], layout.width, self.seed)
        if isinstance(first := layout.added.get(name), float):
            return lambda ids: np.full((len(ids), layout.width), first)
        if isinstance(first, str):
            return self._new_rows(layout, first)
        spread, key = layout.initial_range * (name == layout.name), zlib.crc32(name.encode())
        return lambda ids: spread * (2 * draw_rows(ids, layout.width, key, self.seed) - 1) + 0.0

    def _own_rows(self, layout: Layout, name: str) -> np.ndarray | None:
        """This server's rows of a whole table, if there is one."""
        if name in self.given and layout.name + IDS not in self.given:
            return self.given[name]
        return self.made[name][self.index :: self.mesh.size] if name in self.writes else None

    def _new_rows(self, layout: Layout, name: str) -> Maker:
        maker, known = self._maker(layout, name), self._own_rows(layout, name)

        def make(ids: np.ndarray) -> np.ndarray:
            rows = maker(ids)
            if known is not None:
                inside = (ids >= 0) & (ids < layout.rows)
                rows[inside] = known[ids[inside] // self.mesh.size]
            return rows

        return make

    def table(self, layout: Layout, resumed: Tensors) -> Table:
        """Rows that come with their ids, from a checkpoint or as given, are the table."""
        saved = next((each for each in (resumed, self.given) if layout.name + IDS in each), {})
        for name in layout.state if saved else ():
            wanted = (len(saved[layout.name + IDS]), layout.width)
            if name not in saved or saved[name].shape != wanted:
                found = show_shape(saved[name].shape) if name in saved else "missing"
                raise PirkitError(f"its share of the saved {name!r} is {found}, but should be {show_shape(wanted)}")
        if layout.on_first_use:
            return GrowingTable(layout, {name: self._new_rows(layout, name) for name in layout.state}, saved)
        ids, columns = np.arange(self.index, layout.rows, self.mesh.size), Tensors()
        if saved and not np.array_equal(saved[layout.name + IDS], ids):
            raise PirkitError(f"the saved rows of {layout.name!r} are not the {layout.rows} of the program's table")
        for name, dtype in layout.state.items():
            known, maker = saved[name] if saved else self._own_rows(layout, name), self._maker(layout, name)
            columns[name] = np.empty((len(ids), layout.width), dtype)
            for part in (slice(start, start + _ROWS_AT_ONCE) for start in range(0, len(ids), _ROWS_AT_ONCE)):
                columns[name][part] = maker(ids[part]) if known is None else known[part]
        return Table(layout, self.index, self.mesh.size, columns)
