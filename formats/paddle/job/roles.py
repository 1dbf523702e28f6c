"""Write the programs of a job. Ranks that would get the same ones have one role, which is written once."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue

from ....dialects.define.definition import pd
from ....dialects.dist.ops import identity_of
from ....dialects.dist.pipeline import is_accumulation
from ....dialects.errors import PirkitError, ShapeError
from ....dialects.ir.builder import Symbol
from ....dialects.ir.operation import DefinedOp
from ....dialects.ir.places import describe
from ....dialects.pd_op.common.bodies import as_dtype
from ....dialects.types import Meta
from ..notes import ExportNote
from ..rank.emitter import Emitter, Ring
from ..rank.inlined import Unit
from ..rank.program import Exporter, refuse
from ..write.writer import write_paddle
from .cutting import Cut
from .description import EACH, PaddleJob, Role, Task
from .order import Message

Coordinates = dict[str, int]
_COMBINE = {
    "sum": "add",
    "max": "maximum",
    "min": "minimum",
    "prod": "multiply",
    "any": "logical_or",
    "all": "logical_and",
}
_SENT_AS = {"bool": "int8", "uint8": "int32", "int16": "int32"}
"""`send_v2` has no kernel for these."""


class WrittenJob(NamedTuple):
    description: PaddleJob
    programs: dict[str, str]
    """The text of each file."""
    notes: list[ExportNote]


def write_job(function: func.FuncOp, target: str, is_shared: bool = True) -> WrittenJob:
    """Unless `is_shared`, each rank gets the program that it gets when it is written alone."""
    exporter = Exporter(function, target, is_shared)
    mesh, pipeline = exporter.mesh, exporter.pipeline
    try:
        cut = pipeline and Cut(exporter.block, pipeline)
    except ShapeError as error:
        raise PirkitError(f"{describe(function)}: the pipeline cannot be written for Paddle: {error}") from None
    job, writer = PaddleJob(target, mesh, pipeline and pipeline.axis), _RoleWriter(exporter, cut)
    served: list[Coordinates] = []
    """For each role, the coordinates of the ranks that have it."""
    for rank in range(mesh.size):
        here = mesh.coordinates(rank)
        number = next((number for number, fixed in enumerate(served) if fixed.items() <= here.items()), len(served))
        if number == len(served):
            role, fixed = writer.role(rank, number)
            job.roles.append(role)
            served.append(fixed)
        job.role_of_rank.append(number)
    return WrittenJob(job, {name: text for text, name in writer.files.items()}, exporter.notes)


class _Written(NamedTuple):
    """A task, for the ranks that have these coordinates."""

    task: Task
    rings: list[Ring]
    fixed: Coordinates


class _RoleWriter:
    def __init__(self, exporter: Exporter, cut: Cut | None) -> None:
        self.exporter, self._cut = exporter, cut
        self.stages = exporter.mesh.along([cut.pipeline.axis] if cut else [])
        self.files: dict[str, str] = {}
        """The name of each text, so that equal programs share one."""
        self.written = defaultdict[str, list[_Written]](list)

    @property
    def cut(self) -> Cut:
        assert self._cut is not None
        return self._cut

    def role(self, rank: int, number: int) -> tuple[Role, Coordinates]:
        self.emitter, self.number, here = Emitter(self.exporter, rank), number, self.exporter.coordinates_of(rank)
        fixed = {axis: here[axis] for axis in self.stages.names}
        if self.exporter.on_gpu and self.stages.size > 1:
            self.emitter.ring(self.stages)  # every stage takes part in making it
        rings, tasks, steps = set(self.emitter.rings), dict[str, Task](), list[tuple[str, int]]()
        for name, micro_batch, write in self.steps(self.stages.rank(here)):
            steps.append((name, micro_batch))
            if name not in tasks:
                written = self.task(name, here, write)
                tasks[name] = written.task
                rings.update(written.rings)
                fixed |= written.fixed
        return Role(sorted(rings, key=lambda ring: ring.ring_id), tasks, steps), fixed

    def task(self, name: str, here: Coordinates, write: Callable[[], Task]) -> _Written:
        """Roles that differ in one task still share the others."""
        for written in self.written[name]:
            if written.fixed.items() <= here.items():
                return written
        self.emitter.begin()
        task = write()
        self.written[name].append(_Written(task, self.emitter.rings, {x: here[x] for x in self.emitter.fixed_axes}))
        return self.written[name][-1]

    def steps(self, stage: int) -> Iterator[tuple[str, int, Callable[[], Task]]]:
        """Each one's name, its micro-batch, and what writes its task."""
        if self._cut is None:
            yield "step", 0, lambda: Task(self.file("step", self.emitter.whole_program()))
            return
        for event in self.cut.events[stage]:
            unit, micro_batch = event.run if isinstance(event, Message) else event
            if isinstance(event, Message):
                verb, write = ("send", self.send) if event.source == stage else ("receive", self.receive)
                name = f"{verb}-{unit.name}-to{event.target}" + "-once" * (not event.values[0].endswith(EACH))
                yield name, micro_batch or 0, partial(write, name, event)
            elif unit in self.cut.contents:
                yield unit.name, micro_batch or 0, partial(self.compute, unit)

    def file(self, name: str, program: ModuleOp) -> str:
        return self.files.setdefault(write_paddle(program), f"programs/{self.number}-{name}.json")

    def tensor(self, value: SSAValue) -> Meta:
        found = self.emitter.fact(value).tensor
        if found is None:
            assert isinstance(value.owner, Operation)
            refuse(value.owner, ShapeError(f"its result, of type {value.type}, cannot pass from one job to another"))
        return found

    def read(self, value: SSAValue, name: str, tensor: Meta | None = None) -> Symbol:
        tensor = tensor or self.tensor(value)
        return pd.data(name=name, shape=tensor.shape, dtype=tensor.dtype, persistable=True)

    def compute(self, unit: Unit) -> Task:
        emitter, cut, contents = self.emitter, self.cut, self.cut.contents[unit]
        with emitter.builder:
            if unit.name.endswith("-join"):
                reads = self.join(contents.ops)
            else:
                reads = self.take(unit.stage, list(contents.reads))
            if unit in cut.begins:
                self.start(list(contents.gives))
            emitter.emit_ops(op for op in contents.ops if not is_accumulation(op))
            for op in contents.sums:
                self.add_to_sum(op)
            for value in contents.gives:
                self.tensor(value)
                pd.write_back(emitter.values[value], name=cut.names[value])
        sums = [cut.names[op.results[0]] for op in contents.sums]
        writes = [cut.names[value] for value in contents.gives]
        return Task(self.file(unit.name, emitter.finish()), reads + sums, writes + sums)

    def take(self, stage: int, values: Sequence[SSAValue]) -> list[str]:
        """Gives the names of those that are not state."""
        names: list[str] = []
        for value in values:
            if self.cut.holds_state(value, stage):
                self.emitter.emit_ops([_owner(value)])
            else:
                names.append(self.cut.names[value])
                self.emitter.values[value] = self.read(value, names[-1]).value
        return names

    def start(self, values: Sequence[SSAValue]) -> None:
        """Inputs, state that other stages read, and each sum's first value, in which a dynamic size broadcasts."""
        for value in values:
            op = _owner(value)
            if is_accumulation(op):
                tensor = self.tensor(value)
                first = identity_of(op["kind"], tensor.dtype)
                shape = list(map(abs, tensor.shape))
                self.emitter.values[value] = pd.full(shape=shape, value=first, dtype=tensor.dtype).value
            else:
                self.emitter.emit_ops([op])

    def add_to_sum(self, op: DefinedOp) -> None:
        name, term = self.cut.names[op.results[0]], Symbol(self.emitter.values[op["x"]])
        kind = op["kind"]
        if term.dtype.kind == "b":
            kind = "any" if kind in ("any", "sum", "max") else "all"
        total = getattr(pd, _COMBINE[kind])(self.read(op.results[0], name), term)
        pd.write_back(as_dtype(total, term.dtype), name=name)

    def join(self, ops: Sequence[Operation]) -> list[str]:
        parts: dict[str, Symbol] = {}
        for op in filter(is_accumulation, ops):
            assert isinstance(op, DefinedOp)
            name = self.cut.names[op["x"]]
            names = [f"{name}{index}" if name.endswith(EACH) else name for index in range(op["over"].size)]
            parts |= {name: self.read(op["x"], name) for name in dict.fromkeys(names) if name not in parts}
            self.emitter.values[op.results[0]] = pd.concat([parts[name] for name in names], axis=op["dim"]).value
        return list(parts)

    def send(self, name: str, message: Message) -> Task:
        if not self.emitter.exporter.on_gpu:
            return Task(reads=message.values, send_to=message.target)
        with self.emitter.builder:
            for key in message.values:
                x = self.read(self.cut.values[key], key)
                if 0 not in x.shape:
                    x = pd.as_real(x) if x.dtype.kind == "c" else as_dtype(x, _SENT_AS.get(x.dtype.name, x.dtype))
                    pd.send_v2(x, **self.transfer_options(x.shape, message.target))
        return Task(self.file(name, self.emitter.finish()), reads=message.values)

    def receive(self, name: str, message: Message) -> Task:
        if not self.emitter.exporter.on_gpu:
            return Task(writes=message.values, receive_from=message.source)
        with self.emitter.builder:
            for key in message.values:
                pd.write_back(self.received(self.tensor(self.cut.values[key]), message.source), name=key)
        return Task(self.file(name, self.emitter.finish()), writes=message.values)

    def received(self, tensor: Meta, source: int) -> Symbol:
        shape, dtype = tensor.shape, _SENT_AS.get(tensor.dtype.name, tensor.dtype.name)
        if 0 in shape:
            return pd.full(shape=list(map(abs, shape)), value=0, dtype=tensor.dtype)
        if tensor.dtype.kind == "c":
            shape, dtype = (*shape, 2), f"float{tensor.dtype.itemsize * 4}"
        x = pd.recv_v2(out_shape=shape, dtype=dtype, **self.transfer_options(shape, source))
        return pd.as_complex(x) if tensor.dtype.kind == "c" else as_dtype(x, tensor.dtype)

    def transfer_options(self, shape: Sequence[int], peer: int) -> dict[str, int | bool]:
        ring_id = self.emitter.ring(self.stages)
        return {"ring_id": ring_id, "peer": peer, "use_calc_stream": True, "dynamic_shape": min(shape, default=0) < 0}


def _owner(value: SSAValue) -> DefinedOp:
    assert isinstance(value.owner, DefinedOp)
    return value.owner
