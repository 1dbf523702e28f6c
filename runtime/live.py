"""A program whose ranks are running and hold its state. Whole tensors go in and come out."""

import importlib
import math
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation

from ..dialects.dist.placement import Mesh
from ..dialects.dist.program import has_sub_meshes, is_local, mesh_of, on_whole_mesh
from ..dialects.errors import PirkitError, suggest
from ..dialects.interface import Interface, interface
from ..dialects.ir.operation import DefinedOp, is_op
from ..dialects.ir.places import describe
from ..dialects.ir.program import main_function, ops_in
from ..dialects.pd_op.collectives import NEEDS_PEERS, RING_OPS
from ..dialects.ps.job import expect_no_job, interface_of
from ..dialects.types import Meta, meta_of_type
from ..formats.files import Content, write_files
from ..formats.limits import memory_bytes, show_bytes
from ..formats.weights.checkpoint import SEED, STEP
from ..formats.weights.npz import stream_npz
from ..formats.weights.stored import Whole, read_all
from .engines.ranks import Ranks
from .engines.sim import SimulatedRanks
from .rank import Tensors
from .shards import assemble, conformed, first_state, handed_out, shards_for

Engine = Callable[[func.FuncOp, Sequence[str]], Ranks]
"""Starts the ranks of a function. Ranks in other processes first import the files of ops."""
_READ_BYTES = 256 << 20
"""About how much state is fetched from the ranks at once."""


def _imported(module: str, name: str) -> Engine:
    """Imported on first use, to keep the start quick."""
    return lambda *job: getattr(importlib.import_module(f"{__package__}.{module}"), name)(*job)


ENGINES: dict[str, Engine] = {
    "sim": SimulatedRanks,
    "mpi": _imported("engines.mpi.engine", "start_mpi"),
    "paddle": _imported("engines.paddle.engine", "start_paddle"),
    "xla": _imported("engines.xla.start", "start_xla"),
}
MAX_RANKS = 4096


def expect_runnable(function: func.FuncOp) -> None:
    """Refuse, before anything is allocated, what no inputs can make run."""
    if function.body.block.args:
        raise PirkitError(f"{describe(function)}: to be run, a program takes its inputs from pd_op.data ops")
    if is_local(function) and (ranks := mesh_of(function).size) > MAX_RANKS:
        raise PirkitError(f"{describe(function)}: cannot run {ranks} ranks here; the limit is {MAX_RANKS}")
    memory, seen = memory_bytes(), set[Meta | None]([None])
    for op in ops_in(function.body.block):
        if is_op(op, *RING_OPS):
            raise PirkitError(f"{describe(op)}: {NEEDS_PEERS}")
        if op.name == "ps.fake_init":
            continue
        for tensor in {meta_of_type(value.type) for value in op.results} - seen:
            seen.add(tensor)
            if tensor and (size := math.prod(map(abs, tensor.shape)) * tensor.dtype.itemsize) > memory:
                needs = f"{tensor} takes {show_bytes(size)}, but this machine has {show_bytes(memory)}"
                raise PirkitError(f"{describe(op)}: {needs}")


def expect_engine(module: ModuleOp, engine: str) -> None:
    if engine not in ENGINES:
        raise PirkitError(f"there is no engine {engine!r}{suggest(engine, ENGINES)}")
    if engine in ("paddle", "xla"):
        expect_no_job(module, f"the {engine} engine")


def _draws(op: Operation) -> bool:
    if not isinstance(op, DefinedOp) or op.call.attributes.get("is_test"):
        return False
    return bool(op.DEFINITION.random_keys)


def counts_steps(module: ModuleOp, params: Container[str]) -> bool:
    """Whether the number of steps so far is state that the next step needs."""
    if STEP in params:
        return True
    return bool(interface_of(module).writes) and any(map(_draws, ops_in(module.body.block)))


def position(steps: int, seed: int) -> Tensors:
    """Where a run is in its stream of random numbers."""
    return {STEP: np.array(steps, np.int64)} | ({SEED: np.array(seed % 2**64, np.uint64)} if seed else {})


def whole_number(params: Mapping[str, Whole], name: str, default: int, source: str) -> int:
    if name not in params:
        return default
    value = np.asarray(params[name])
    if value.size != 1 or value.dtype.kind not in "iu" or value.item() < 0:
        raise PirkitError(f"{source}: {name!r} must be one whole number")
    return value.item()


class LiveProgram:
    """Making it checks the state, and `with` starts the ranks. `source` is how errors name `params`."""

    def __init__(
        self,
        module: ModuleOp,
        params: Mapping[str, Whole],
        source: str,
        seed: int | None,
        engine: str,
        load: Sequence[str],
    ) -> None:
        expect_engine(module, engine)
        function = main_function(module)
        if engine == "paddle" and has_sub_meshes(function):
            function = on_whole_mesh(function)
        expect_runnable(function)
        self.mesh = mesh_of(function) if is_local(function) else Mesh()
        self.variables: Interface = interface(function)
        self.steps = whole_number(params, STEP, 0, source)
        self.seed = whole_number(params, SEED, 0, source) if seed is None else seed % 2**64
        self.counts_steps = counts_steps(module, params)
        self.stats: list[dict[str, Any]] = []
        self._first_state = first_state(self.variables.state, params, source)
        if engine == "sim":  # one process holds it all, so each tensor is read once, and shards are views
            self._first_state = dict[str, Whole](read_all(self._first_state, source))
        self._start = lambda: ENGINES[engine](function, load)
        self._ranks: Ranks | None = None

    def __enter__(self) -> Self:
        self._ranks = self._start()
        try:
            self.load(self._first_state)
        except BaseException as error:
            self.__exit__(type(error))
            raise
        self._first_state = {}
        return self

    def __exit__(self, failure: object = None, *details: object) -> None:
        ranks, self._ranks = self._ranks, None
        if ranks is not None:
            if failure:
                ranks.abandon()
            ranks.close()

    @property
    def ranks(self) -> Ranks:
        if self._ranks is None or not self._ranks.is_sound:
            raise PirkitError("the ranks have ended, and their state with them; start again from a checkpoint")
        return self._ranks

    def load(self, state: Mapping[str, Whole]) -> None:
        """Replace some state, which is known to fit."""
        self.ranks.load(handed_out(self.variables.state, self.mesh, state))

    def run(self, inputs: Mapping[str, np.ndarray], count: int) -> dict[str, list[np.ndarray]]:
        """Each fetch at each step."""
        variables, mesh = self.variables, self.mesh
        whole = conformed(variables.inputs, inputs, "input", "inputs")
        shards = [shards_for(rank, mesh, variables.inputs, whole) for rank in range(mesh.size)]
        with np.errstate(all="ignore"):
            results = self.ranks.run(shards, self.seed, range(self.steps, self.steps + count))
        self.steps += count
        self.stats = [result.stats for result in results]
        return {
            name: [assemble(name, variable, mesh, [rank.fetches[step] for rank in results]) for step in range(count)]
            for name, variable in variables.fetches.items()
        }

    def read(self, names: Iterable[str]) -> Iterator[tuple[str, np.ndarray]]:
        """Whole tensors of state, a few at a time."""
        variables, waiting = self.variables.state | self.variables.writes, list(names)[::-1]
        while waiting:
            group, size = list[str](), 0
            while waiting and size < _READ_BYTES:
                group.append(waiting.pop())
                tensor = variables[group[-1]].meta
                size += math.prod(map(abs, tensor.shape)) * tensor.dtype.itemsize
            held = self.ranks.read(group)
            for name in group:
                if any(name in own for own in held):
                    with np.errstate(all="ignore"):
                        whole = assemble(f"state/{name}", variables[name], self.mesh, held)
                    yield name, whole

    def position(self) -> Tensors:
        return position(self.steps, self.seed)

    def write(self, path: Path, tensors: Iterator[tuple[str, np.ndarray]], others: Mapping[Path, Content] = {}) -> None:
        """Write an `.npz` as its tensors come from the ranks. Under a launcher all call this, and one writes."""
        ranks = self.ranks
        try:
            if ranks.is_first:
                write_files({path: lambda stream: stream_npz(stream, tensors), **others}, durable=True)
        except BaseException:
            ranks.abandon()
            raise
        for _ in tensors:
            pass
        ranks.read([])  # no rank goes on, perhaps to read the file, before it is written
