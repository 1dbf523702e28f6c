"""`job.json`: which programs each rank runs and in which order, its process groups, and the files of the weights."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ....dialects.define.targets import TARGETS
from ....dialects.dist.placement import MICRO, Mesh, Placement
from ....dialects.errors import PirkitError, ShapeError
from ....dialects.types import meta
from ...files import decode, read_bytes
from ...locating import JOB_FILE, JOB_SOURCE
from ..rank.emitter import POSITION, SEED, Ring

VERSION = 1
FORMAT = "pirkit-paddle-job"
_SIDES = ("inputs", "state", "fetches")
EACH = "#"
"""Ends the name of a value that each micro-batch has. With a number after it, the name is of that micro-batch's."""


@dataclass(frozen=True)
class Task:
    """A Paddle program to run. On CPU, where Paddle has no op for it, it may be a transfer to or from a stage.

    `reads` and `writes` name the values in Paddle's scope that pass between the tasks of one step.
    """

    program: str = ""
    reads: Sequence[str] = ()
    writes: Sequence[str] = ()
    send_to: int | None = None
    receive_from: int | None = None


class Turn(NamedTuple):
    """One run of a task. `reads` and `writes` give, for each name in the scope, the name under which it is kept."""

    task: Task
    micro_batch: int
    reads: dict[str, str]
    writes: dict[str, str]
    spent: list[str]
    """The kept values that nothing reads after it."""


@dataclass(frozen=True)
class Role:
    """What some ranks do. Each of `steps` is the name of a task, and its micro-batch."""

    rings: Sequence[Ring]
    tasks: dict[str, Task]
    steps: Sequence[tuple[str, int]]

    def turns(self) -> list[Turn]:
        turns: list[Turn] = []
        for name, index in self.steps:
            task = self.tasks[name]
            reads, writes = ({key: _kept_as(key, index) for key in side} for side in (task.reads, task.writes))
            turns.append(Turn(task, index, reads, writes, []))
        readers = Counter(kept for turn in turns for kept in turn.reads.values())
        for turn in turns:
            readers.subtract(turn.reads.values())
            touched = dict.fromkeys([*turn.reads.values(), *turn.writes.values()])
            turn.spent.extend(kept for kept in touched if not readers[kept])
        return turns


def _kept_as(name: str, micro_batch: int) -> str:
    return f"{name}{micro_batch}" if name.endswith(EACH) else name


@dataclass(frozen=True)
class WeightFiles:
    """State that the same axes split. Each file has the shards of the ranks at one position along those axes."""

    names: Sequence[str]
    axes: Sequence[str]
    files: Sequence[str]


@dataclass(frozen=True)
class JobTensor:
    """A whole input, state or fetch: the axes that split each dimension, and the stages that hold it, if not all."""

    shape: Sequence[int]
    dtype: str
    split: Sequence[Sequence[str]]
    partial: dict[str, str]
    stages: Sequence[int] | None


@dataclass
class PaddleJob:
    target: str
    mesh: Mesh
    pipeline_axis: str | None
    roles: list[Role] = field(default_factory=list)
    role_of_rank: list[int] = field(default_factory=list)
    weights: list[WeightFiles] = field(default_factory=list)
    inputs: dict[str, JobTensor] = field(default_factory=dict)
    state: dict[str, JobTensor] = field(default_factory=dict)
    fetches: dict[str, JobTensor] = field(default_factory=dict)
    source_sha256: str = ""

    def role(self, rank: int) -> Role:
        return self.roles[self.role_of_rank[rank]]

    def files(self) -> Iterator[str]:
        programs = (task.program for role in self.roles for task in role.tasks.values() if task.program)
        weights = (file for group in self.weights for file in group.files)
        return iter(dict.fromkeys([JOB_SOURCE, *programs, *weights]))

    def as_json(self) -> bytes:
        roles = [
            {
                "rings": role.rings,
                "tasks": {name: _given_fields(task) for name, task in role.tasks.items()},
                "steps": role.steps,
            }
            for role in self.roles
        ]
        document = {
            "format": FORMAT,
            "version": VERSION,
            "target": self.target,
            "world_size": self.mesh.size,
            "mesh": dict(zip(self.mesh.names, self.mesh.sizes)),
            "pipeline_axis": self.pipeline_axis,
            "source_sha256": self.source_sha256,
            "role_of_rank": self.role_of_rank,
            "weights": self.weights,
            "roles": roles,
        }
        document |= {side: getattr(self, side) for side in _SIDES}
        return json.dumps(document, ensure_ascii=False, default=vars).encode()


def scalars_for(job: PaddleJob, rank: int, turn: Turn, seed: int) -> dict[str, np.ndarray]:
    """What a shared program may read from the scope, besides state and the values of earlier tasks."""
    positions = job.mesh.coordinates(rank) | {MICRO: turn.micro_batch}
    numbers = {POSITION + axis: position for axis, position in positions.items()} | {SEED: seed}
    return {name: np.array(number, np.int64) for name, number in numbers.items()}


def _given_fields(task: Task) -> dict[str, Any]:
    return {key: value for key, value in vars(task).items() if value or value == 0}


def read_job(folder: Path) -> PaddleJob:
    path = folder / JOB_FILE
    try:
        document = json.loads(read_bytes(path))
        if document["format"] != FORMAT:
            raise ValueError(f"its format is {document['format']!r}")
        if document["version"] > VERSION:
            raise PirkitError(f"{path}: it has version {document['version']}, and this pirkit reads up to {VERSION}")
        job = _job_of(document)
        _check(job)
    except (ShapeError, ValueError, KeyError, TypeError, IndexError, AttributeError, RecursionError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise PirkitError(f"{path}: this is not a job as pirkit-opt --emit paddle writes it: {cause}") from None
    return job


def _job_of(document: Any) -> PaddleJob:
    roles = [
        Role(
            [Ring(ring["ring_id"], tuple(ring["axes"]), tuple(ring["pair"])) for ring in role["rings"]],
            {name: Task(**task) for name, task in role["tasks"].items()},
            [(name, int(index)) for name, index in role["steps"]],
        )
        for role in document["roles"]
    ]
    mesh, weights = Mesh.of(document["mesh"]), [WeightFiles(**group) for group in document["weights"]]
    sides = ({name: JobTensor(**tensor) for name, tensor in document[side].items()} for side in _SIDES)
    target, axis = document["target"], document["pipeline_axis"]
    job = PaddleJob(target, mesh, axis, roles, document["role_of_rank"], weights)
    job.inputs, job.state, job.fetches = sides
    job.source_sha256 = document["source_sha256"]
    return job


def _check(job: PaddleJob) -> None:
    if job.target not in TARGETS:
        raise ValueError(f"there is no target {job.target!r}")
    if len(job.role_of_rank) != job.mesh.size:
        raise ValueError(f"it does not list the {job.mesh.size} ranks of its mesh")
    if any(len(group.files) != job.mesh.ways(group.axes) for group in job.weights):
        raise ValueError("it does not list a file for each shard of the weights")
    for tensor in [job.state[name] for group in job.weights for name in group.names]:
        Placement(tuple(map(tuple, tensor.split))).check(job.mesh, meta(tensor.shape, tensor.dtype).ndim)
    for role in map(job.roles.__getitem__, set(job.role_of_rank)):
        for ring in role.rings:
            ring.ranks(job.mesh, 0)
        for name, _ in role.steps:
            if name not in role.tasks:
                raise KeyError(name)
    if outside := next((name for name in job.files() if Path(name).is_absolute() or ".." in Path(name).parts), None):
        raise ValueError(f"{outside} lies outside its folder")


def expect_files(folder: Path, job: PaddleJob) -> None:
    """Those of all ranks, so that every rank stops for the same reason."""
    missing = [name for name in job.files() if not (folder / name).is_file()]
    if missing:
        others = f", as are {len(missing) - 1} more" * (len(missing) > 1)
        raise PirkitError(f"{folder / missing[0]}: this file of the job is missing{others}")
    source = folder / JOB_SOURCE
    if digest_of(decode(read_bytes(source), str(source))) != job.source_sha256:
        raise PirkitError(
            f"{source}: it has changed since the job's programs were written from it; write the job again"
        )


def digest_of(source: str) -> str:
    return hashlib.sha256(source.encode()).hexdigest()
