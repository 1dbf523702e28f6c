"""One rank of a job, on Paddle's executor. Paddle is imported when a rank is made."""

import contextlib
import math
import os
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import numpy as np

from ....dialects.define.targets import CPU
from ....dialects.errors import PirkitError
from ....dialects.types import is_bfloat16, to_dtype
from ....formats.paddle.job.description import PaddleJob, Turn, scalars_for
from ....formats.paddle.rank.emitter import FIRST_RING
from ...rank import RankResult, Tensors
from ..ranks import Shards
from .messages import pack, unpack
from .store import ENTER, FORGET, LEAVE

_INTERFACE = "lo0" if sys.platform == "darwin" else "lo"
ON_LOOPBACK = {"GLOO_SOCKET_IFNAME": _INTERFACE, "NCCL_SOCKET_IFNAME": _INTERFACE, "GLOG_minloglevel": "2"}
_STAGE_GROUP = FIRST_RING - 1
_WAIT_SECONDS = 900


@dataclass(frozen=True)
class Assignment:
    """All that a process needs to become a rank."""

    label: str
    """How errors name the rank and the program."""
    folder: Path
    job: PaddleJob
    rank: int
    device: int
    store: tuple[str, int]


@contextlib.contextmanager
def _blaming_paddle(label: str) -> Iterator[None]:
    try:
        yield
    except PirkitError:
        raise
    except Exception as error:  # Paddle maps its errors to most of Python's
        text = re.sub(r"\s+", " ", str(error).rpartition("Error Message Summary:")[2]).strip("- ")
        raise PirkitError(f"{label}: Paddle fails: {text[-1000:] or type(error).__name__}") from None


def _for_paddle(x: np.ndarray) -> np.ndarray:
    x = np.array(x, order="C")
    return x.view(np.uint16) if is_bfloat16(x.dtype) else x


def _from_paddle(tensor: Any) -> np.ndarray:
    x = np.array(tensor)
    return x.view(to_dtype("bfloat16")) if x.dtype == np.uint16 else x


def _nested_ops(block: Any) -> Iterator[Any]:
    for op in block.ops:
        for inner in op.blocks():
            yield from inner.ops
            yield from _nested_ops(inner)


class _Program:
    """A program has a scope of its own, since Paddle replaces the variables that a program sets.

    Tensors are lent to the scope for one run, and none is copied.
    """

    def __init__(self, paddle: Any, path: Path, place: Any) -> None:
        self.core, self.program, self.scope = paddle.base.core, paddle.static.Program(), paddle.static.Scope()
        self.core.deserialize_pir_program(str(path), self.program)
        self.executor = paddle.static.Executor(place)
        self.feeds: list[str] = []
        self.reads: list[str] = []
        self.writes: list[str] = []
        fetches: list[tuple[int, str, Any]] = []
        for op in self.program.global_block().ops:
            name = op.name()
            if name == "pd_op.data":
                (self.reads if op.result(0).persistable else self.feeds).append(op.attrs()["name"])
            elif name == "builtin.parameter":
                self.reads.append(op.attrs()["parameter_name"])
            elif name in ("builtin.set_parameter", "builtin.shadow_output"):
                self.writes.append(op.attrs().get("parameter_name") or op.attrs()["output_name"])
            elif name == "pd_op.fetch":
                fetches.append((op.attrs()["col"], op.attrs()["name"], op.operand_source(0)))
        self.fetches = {name: value for _, name, value in sorted(fetches, key=lambda fetch: fetch[0])}

    def run(self, inputs: Tensors, tensors: dict[str, Any]) -> tuple[Tensors, dict[str, Any]]:
        """Gives the fetches, and the tensors that it read or set, as they are afterwards."""
        for name in self.reads:
            self.scope.var(name).get_tensor()._share_data_nocheck_with(tensors[name])
        feed = {name: _for_paddle(inputs[name]) for name in self.feeds}
        values = self.executor.run(self.program, feed, list(self.fetches.values()), scope=self.scope)
        after: dict[str, Any] = {}
        for name in (*self.reads, *self.writes):
            lent, after[name] = self.scope.find_var(name).get_tensor(), self.core.DenseTensor()
            after[name]._share_data_nocheck_with(lent)
            lent._clear()
        return {name: _from_paddle(value) for name, value in zip(self.fetches, values)}, after

    def collectives(self, rings: dict[int, tuple[tuple[str, ...], int]]) -> list[dict[str, Any]] | None:
        """Paddle keeps no record, so this is known only if each runs once, on a tensor of static shape."""
        block, found = self.program.global_block(), list[dict[str, Any]]()
        if any(op.attrs().get("ring_id") in rings for op in _nested_ops(block)):
            return None
        for op in block.ops:
            if op.has_attr("ring_id") and op.attrs()["ring_id"] in rings:
                tensor = op.operand_source(0) if op.num_operands() else op.result(0)
                if min(tensor.shape, default=0) < 0:
                    return None
                (axes, size), kind = rings[op.attrs()["ring_id"]], op.name().partition(".")[2].removesuffix("_v2")
                count = math.prod(tensor.shape) * self.core.size_of_dtype(tensor.dtype)
                size = 2 if kind in ("send", "recv") else size
                found.append({"kind": kind, "axes": list(axes), "group_size": size, "bytes": count})
        return found


class PaddleRank:
    def __init__(self, given: Assignment) -> None:
        import paddle

        self.given, self.paddle = given, cast(Any, paddle)
        self.core, self.role = self.paddle.base.core, given.job.role(given.rank)
        self.turns = self.role.turns()
        self.state: dict[str, Any] = {}
        self.gatherings = 0
        with _blaming_paddle(given.label):
            self.paddle.enable_static()
            self.place = self._place()
            files = dict.fromkeys(task.program for task in self.role.tasks.values() if task.program)
            self.programs = {file: self._program(given.folder / file) for file in files}
            rings = self._connect()
            self.collectives = {file: program.collectives(rings) for file, program in self.programs.items()}

    def _place(self) -> Any:
        if self.given.job.target == CPU:
            return self.paddle.CPUPlace()
        count = self.core.get_cuda_device_count() if self.core.is_compiled_with_cuda() else 0
        if not count:
            advice = "write it with --target cpu to run it here"
            raise PirkitError(f"{self.given.label}: the job is for GPUs, but this Paddle sees none; {advice}")
        if count > 1 and self.given.device >= count:
            raise PirkitError(f"{self.given.label}: it needs GPU {self.given.device}, but this machine has {count}")
        device = self.given.device % count  # Slurm may show each task only its own
        self.paddle.device.set_device(f"gpu:{device}")
        self.core.CommContextManager.set_device_id(device)
        return self.paddle.CUDAPlace(device)

    def _program(self, path: Path) -> _Program:
        with _blaming_paddle(str(path)):
            return _Program(self.paddle, path, self.place)

    def _connect(self) -> dict[int, tuple[tuple[str, ...], int]]:
        """Make the process groups. Gives each ring's axes and size."""
        job, rank, manager = self.given.job, self.given.rank, self.core.CommContextManager
        self.store: Any = self.core.TCPStore(*self.given.store, False, 1, _WAIT_SECONDS)
        rings: dict[int, tuple[tuple[str, ...], int]] = {}
        for ring in self.role.rings:
            members = ring.ranks(job.mesh, rank)
            name, place = f"ring {ring.ring_id} of {members[0]}", (members.index(rank), len(members))
            self.store.set(ENTER, name)
            if job.target == CPU:
                manager.create_gloo_comm_context(self.store, str(ring.ring_id), *place)
            else:
                manager.create_nccl_comm_context(self.store, str(ring.ring_id), *place, name)
            rings[ring.ring_id] = ring.axes, len(members)
        if job.target == CPU and job.pipeline_axis is not None:
            # Paddle's CPU build sends between two ranks only outside its programs.
            members = job.mesh.group(rank, job.mesh.along([job.pipeline_axis]))
            os.environ.setdefault("PADDLE_TRAINER_ID", str(rank))
            self.store.set(ENTER, f"stages of {members[0]}")
            self.stages = self.core.ProcessGroupGloo.create(self.store, members.index(rank), len(members), _STAGE_GROUP)
        return rings

    def _tensor(self, value: np.ndarray) -> Any:
        tensor = self.core.DenseTensor()
        tensor.set(_for_paddle(value), self.place)
        return tensor

    def load(self, state: Shards) -> None:
        for name, shard in state.items():
            value = np.asarray(shard)
            with _blaming_paddle(self.given.label):
                self.state[name] = self._tensor(value)

    def read(self, names: Sequence[str]) -> Tensors:
        return {name: _from_paddle(self.state[name]) for name in names if name in self.state}

    def run(self, inputs: Tensors, seed: int, steps: range) -> RankResult:
        result = RankResult()
        with _blaming_paddle(self.given.label):
            for step in steps:
                fetched, sent = self._step(inputs, (seed * 1_000_003 + step) % (2**31 - 1) + 1)
                result.fetches.append(fetched)
                result.stats["collectives"] = sent
        held = sum(math.prod(x.shape()) * self.core.size_of_dtype(x._dtype()) for x in self.state.values())
        result.stats |= {"state_bytes": held, "peak_bytes": None}
        return result

    def _step(self, inputs: Tensors, seed: int) -> tuple[Tensors, list[dict[str, Any]] | None]:
        """Gives the fetches, and the collectives if they are known."""
        self.paddle.seed(seed)
        kept: dict[str, Any] = {}
        fetched: Tensors = {}
        sent: list[list[dict[str, Any]] | None] = []
        for turn in self.turns:
            if turn.task.program:
                fetched |= self._run_program(turn, inputs, seed, kept)
                sent.append(self.collectives[turn.task.program])
            else:
                sent.append(self._transfer(turn, kept))
            for name in turn.spent:
                del kept[name]
        return fetched, None if None in sent else [entry for entries in sent for entry in entries or ()]

    def _run_program(self, turn: Turn, inputs: Tensors, seed: int, kept: dict[str, Any]) -> Tensors:
        program = self.programs[turn.task.program]
        scalars = scalars_for(self.given.job, self.given.rank, turn, seed)
        tensors = self.state | {name: kept[key] for name, key in turn.reads.items()}
        tensors |= {name: self._tensor(value) for name, value in scalars.items() if name in program.reads}
        fetched, after = program.run(inputs, tensors)
        for name, tensor in after.items():
            if name in turn.writes:
                kept[turn.writes[name]] = tensor
            elif name not in turn.reads and name not in scalars:
                self.state[name] = tensor
        return fetched

    def _transfer(self, turn: Turn, kept: dict[str, Any]) -> list[dict[str, Any]]:
        """The length goes first, since gloo receives into a buffer that must fit."""
        task, to_tensor = turn.task, self.paddle.to_tensor
        with self.paddle.base.dygraph.guard(self.place):
            if task.send_to is not None:
                kind, values = "send", [_from_paddle(kept[key]) for key in turn.reads.values()]
                data = np.frombuffer(pack(values), np.uint8)
                for part in (np.array([data.size]), data):
                    self.stages.send(to_tensor(part), task.send_to, True).wait()
            else:
                length = to_tensor(np.zeros(1, np.int64))
                self.stages.recv(length, task.receive_from, True).wait()
                data = to_tensor(np.zeros(length.item(), np.uint8))
                self.stages.recv(data, task.receive_from, True).wait()
                kind, values = "recv", unpack(data.numpy().tobytes())
                kept.update(zip(turn.writes.values(), map(self._tensor, values)))
        axes = [self.given.job.pipeline_axis]
        return [{"kind": kind, "axes": axes, "group_size": 2, "bytes": x.nbytes} for x in values]

    def all_gather(self, value: Any) -> list[Any]:
        """Every rank's plain data, through the store. Rank 0 joins them, so that each rank makes only two calls."""
        store, count = self.store, self.given.job.mesh.size
        self.gatherings += 1
        try:
            store.set(ENTER, f"gathering {self.gatherings}")
            store.set(str(self.given.rank), pack(value))
            if self.given.rank == 0:
                store.set("all", pack([unpack(store.get(str(rank))) for rank in range(count)]))
                store.set(FORGET, f"gathering {self.gatherings - 1}")
            return unpack(store.get("all"))
        except (OSError, RuntimeError, ValueError):
            raise PirkitError(f"{self.given.label}: another rank has stopped; its output says why") from None

    def close(self) -> None:
        """A rank that leaves closes its connections, even if a peer has yet to read from them. Rank 0 leaves last."""
        self.all_gather(None)
        self.store.set(LEAVE, "")
        self.store.set(f"left {self.given.rank}", "")
        with contextlib.suppress(OSError, RuntimeError, ValueError):
            for rank in range(self.given.job.mesh.size) if self.given.rank == 0 else ():
                self.store.wait(f"left {rank}")
