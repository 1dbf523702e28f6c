"""The programs that are written for Paddle, on NumPy. Rings act as Paddle's do, and a send waits to be received."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from ...analysis.liveness import Lifetimes
from ...dialects.define.context import KernelContext
from ...dialects.define.definition import pd
from ...dialects.define.targets import CPU
from ...dialects.dist.ops import combine
from ...dialects.errors import PirkitError
from ...dialects.ir.operation import DefinedOp
from ...dialects.ir.places import describe
from ...dialects.ir.program import main_function
from ...dialects.pd_op.collectives import REDUCE_TYPES, RING_OPS
from ...formats.paddle.job.description import PaddleJob, Turn, scalars_for
from ..interpreter import Interpreter, Step
from ..rank import RankResult, Tensors
from .ranks import Ranks, Shards
from .sim import Deadlock


class _Meeting(NamedTuple):
    """A rank waits for the others of `ranks`, which must come with the same `key`."""

    ranks: tuple[int, ...]
    key: Any
    where: str
    op: DefinedOp | None
    """None for a transfer, which goes from the first rank to the second."""
    handed: Any


class WrittenRanks(Ranks):
    def __init__(self, job: PaddleJob, programs: Mapping[str, ModuleOp]) -> None:
        self.job = job
        self.blocks = {file: main_function(program).body.block for file, program in programs.items()}
        self.lifetimes = {file: Lifetimes(block) for file, block in self.blocks.items()}
        self.state: list[Tensors] = [{} for _ in range(job.mesh.size)]
        if job.target == CPU and any(len(role.rings) > 1 for role in job.roles):
            raise PirkitError("a rank has several rings, but Paddle's CPU build runs all collectives on its first")

    def load(self, state: Sequence[Shards]) -> None:
        for own, shards in zip(self.state, state):
            own.update((name, np.asarray(shard)) for name, shard in shards.items())

    def read(self, names: Sequence[str]) -> list[Tensors]:
        return [{name: own[name] for name in names if name in own} for own in self.state]

    def close(self) -> None:
        self.state = []

    def run(self, inputs: Sequence[Tensors], seed: int, steps: range) -> list[RankResult]:
        results = [RankResult() for _ in inputs]
        for step in steps:
            running = [self._step(rank, own, seed + step) for rank, own in enumerate(inputs)]
            for result, fetched in zip(results, _take_turns(running)):
                result.fetches.append(fetched)
        return results

    def _step(self, rank: int, inputs: Tensors, seed: int) -> Step:
        kept: Tensors = {}
        fetched: Tensors = {}
        for turn in self.job.role(rank).turns():
            given = {name: kept[key] for name, key in turn.reads.items()}
            if turn.task.program:
                interpreter = yield from self._run_program(rank, turn, inputs | given, seed)
                fetched |= interpreter.fetched
                written = interpreter.written
            else:
                written = yield from self._transfer(rank, turn, given)
            kept |= {key: written[name] for name, key in turn.writes.items()}
            passed = turn.writes.keys() | turn.reads.keys()  # a branch may write back what it only reads
            self.state[rank] |= {name: x for name, x in written.items() if name not in passed}
            for key in turn.spent:
                del kept[key]
        return fetched

    def _run_program(self, rank: int, turn: Turn, given: Tensors, seed: int) -> Step:
        rings = {ring.ring_id: ring.ranks(self.job.mesh, rank) for ring in self.job.role(rank).rings}

        def communicate(op: DefinedOp, operands: Sequence[np.ndarray]) -> Step:
            ring_id = op["ring_id"]
            if ring_id not in rings:
                raise PirkitError(f"{describe(op)}: rank {rank} has no ring {ring_id}")
            if op.DEFINITION is pd.send_v2:
                yield _Meeting((rank, rings[ring_id][op["peer"]]), ring_id, describe(op), None, operands[0])
                return []
            if op.DEFINITION is pd.recv_v2:
                return [(yield _Meeting((rings[ring_id][op["peer"]], rank), ring_id, describe(op), None, None))]
            return [(yield _Meeting(rings[ring_id], (op.name, op.call.attributes), describe(op), op, operands[0]))]

        file, tensors = turn.task.program, given | scalars_for(self.job, rank, turn, seed)
        # As in Paddle, each rank has a generator of its own.
        interpreter = Interpreter(self.lifetimes[file], KernelContext({}, (rank, seed)), tensors, self.state[rank])
        interpreter.served = dict.fromkeys(RING_OPS, communicate)
        yield from interpreter.run(self.blocks[file])
        return interpreter

    def _transfer(self, rank: int, turn: Turn, given: Tensors) -> Step:
        mesh, task = self.job.mesh, turn.task
        stages = mesh.group(rank, mesh.along([self.job.pipeline_axis or ""]))
        if task.send_to is not None:
            yield _Meeting((rank, stages[task.send_to]), list(given), f"a send to stage {task.send_to}", None, given)
            return {}
        source = task.receive_from or 0
        return (yield _Meeting((stages[source], rank), list(turn.writes), f"a receive from stage {source}", None, None))


def _take_turns(ranks: Sequence[Step]) -> list[Any]:
    """Run each rank until it waits, and go on with those that have met. Gives what each returns."""
    ready: list[tuple[int, Any]] = [(rank, None) for rank in range(len(ranks))]
    waiting: dict[int, _Meeting] = {}
    ended: dict[int, Any] = {}
    while ready:
        rank, reply = ready.pop()
        try:
            meeting = waiting[rank] = ranks[rank].send(reply)
        except StopIteration as end:
            ended[rank] = end.value
            continue
        if all(member in waiting and waiting[member][:2] == meeting[:2] for member in meeting.ranks):
            handed = [waiting.pop(member).handed for member in meeting.ranks]
            ready += zip(meeting.ranks, _collective(meeting.op, handed) if meeting.op else [None, handed[0]])
    if waiting:
        raise Deadlock({rank: meeting.where for rank, meeting in waiting.items()}, len(ranks))
    return [ended[rank] for rank in range(len(ranks))]


def _collective(op: DefinedOp, shards: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Each member's result."""
    count = len(shards)
    if len({(x.shape, x.dtype) for x in shards}) > 1 or not shards[0].size:
        raise PirkitError(f"{describe(op)}: Paddle needs the same shape from each rank, and not an empty one")
    if op.DEFINITION is pd.all_reduce:
        return [combine(shards, list(REDUCE_TYPES)[op["reduce_type"]])] * count
    if op.DEFINITION is pd.broadcast:
        return [shards[op["root"]]] * count
    if op.DEFINITION is pd.all_gather:
        return [np.concatenate([np.atleast_1d(x) for x in shards])] * count
    received = zip(*(np.split(x, count) for x in shards))
    return [
        combine(parts, "sum") if op.DEFINITION is pd.reduce_scatter else np.concatenate(parts) for parts in received
    ]
