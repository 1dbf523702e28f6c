"""A pipelined program: jobs on stages, and a schedule.

The function's block holds only inputs, state, results, jobs, and collectives over the axis `micro`, which add up or
join a job's results over the micro-batches. A value that another stage reads is sent there; no op says so.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from xdsl import irdl
from xdsl.dialects.builtin import IntegerAttr, StringAttr
from xdsl.ir import Attribute, Operation, Region
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.traits import MemoryWriteEffect
from xdsl.utils.exceptions import VerifyException

from ..ir.xdsl_internals import FastOperation, create_op
from ..define.kinds import INT64, TEXT, python_value
from ..errors import ShapeError
from ..ir.control_flow import yielded
from ..ir.dataflow import outer_reads
from ..ir.syntax import parse_dictionary, parse_results, show_dictionary, show_results

PIPELINE = "pipeline"
"""On a function: the plan's settings."""
SCHEDULE = "schedule"
"""On a function: the actions of each stage."""
MICRO_BATCHES = "micro_batches"
STAGES = "stages"
"""On a state or a fetch: the stages that hold it."""
SCHEDULED = "FBW"
"""Forward, backward, and the weights' part of backward. P prepares each micro-batch in turn, and O runs once."""


@irdl.irdl_op_definition
class JobOp(FastOperation):
    """`dist.job F(stage = 0, chunk = 0) { ... }`"""

    name = "dist.job"
    outputs = irdl.var_result_def()
    body = irdl.region_def("single_block")
    kind_name = irdl.prop_def(StringAttr, prop_name="kind")
    stage_number = irdl.prop_def(IntegerAttr, prop_name="stage")
    chunk_number = irdl.prop_def(IntegerAttr, prop_name="chunk")
    traits = irdl.traits_def(MemoryWriteEffect())

    @classmethod
    def of(cls, kind: str, stage: int, chunk: int, body: Region, result_types: Sequence[Attribute]) -> Self:
        job = create_op(cls, (), result_types, {})
        job.properties = {"kind": TEXT.encode(kind), "stage": INT64.encode(stage), "chunk": INT64.encode(chunk)}
        job.add_region(body)
        return job

    @property
    def kind(self) -> str:
        return python_value(self.properties["kind"])

    @property
    def stage(self) -> int:
        return self.stage_number.value.data

    @property
    def chunk(self) -> int:
        return self.chunk_number.value.data

    def verify_(self) -> None:
        if self.kind not in (*SCHEDULED, "P", "O"):
            raise VerifyException(f"there is no kind of job {self.kind!r}")
        if [value.type for value in yielded(self.body)] != list(self.result_types):
            raise VerifyException("its results are not of the types that it yields")

    def print(self, printer: Printer) -> None:
        printer.print_string(f" {self.kind}(stage = {self.stage}, chunk = {self.chunk}) ")
        printer.print_region(self.body)
        printer.print_string(show_dictionary(self.attributes) + show_results(self.results))

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        kind = parser.parse_identifier()
        numbers: list[int] = []
        for opening, name in zip("(,", ("stage", "chunk")):
            parser.parse_characters(opening)
            parser.parse_keyword(name)
            parser.parse_punctuation("=")
            numbers.append(parser.parse_integer(allow_boolean=False, allow_negative=False))
        parser.parse_punctuation(")")
        stage, chunk = numbers
        body = parser.parse_region()
        attributes = parse_dictionary(parser)
        job = cls.of(kind, stage, chunk, body, parse_results(parser))
        job.attributes.update(attributes)
        return job


class Action(NamedTuple):
    """One run of a job, written `F3`, or `F3.1` for the stage's second chunk."""

    kind: str
    micro_batch: int
    chunk: int = 0

    @staticmethod
    def parse(text: str) -> "Action":
        found = re.fullmatch(rf"([{SCHEDULED}])(\d{{1,9}})(?:\.(\d{{1,9}}))?", text)
        if found is None:
            raise ShapeError(f"{text!r} is not an action such as F0 or B2.1")
        return Action(found[1], int(found[2]), int(found[3] or 0))

    def __str__(self) -> str:
        chunk = f".{self.chunk}" if self.chunk else ""
        return f"{self.kind}{self.micro_batch}{chunk}"


Key = tuple[int, str, int]
"""A scheduled job: its stage, kind and chunk."""


@dataclass(frozen=True)
class Schedule:
    """What each stage does, in order."""

    stages: Sequence[Sequence[Action]]

    @staticmethod
    def parse(lines: Iterable[str]) -> "Schedule":
        return Schedule([list(map(Action.parse, line.split())) for line in lines])

    def lines(self) -> list[str]:
        return [" ".join(map(str, actions)) for actions in self.stages]

    def __str__(self) -> str:
        return "\n".join(f"stage {stage}: {line}" for stage, line in enumerate(self.lines()))

    def timeline(
        self, needs: Mapping[Key, Iterable[Key]], costs: Mapping[Any, float]
    ) -> list[list[tuple[Action, float]]]:
        """When each action ends, with free transfers. A deadlock is a ShapeError that says where each stage waits.

        `costs` are by a job's key, or else by its kind.
        """
        ends: dict[tuple[Key, int], float] = {}
        done: list[list[tuple[Action, float]]] = [[] for _ in self.stages]
        is_moving = True
        while is_moving:
            is_moving = False
            for stage, (actions, own) in enumerate(zip(self.stages, done)):
                while len(own) < len(actions):
                    action = actions[len(own)]
                    key = (stage, action.kind, action.chunk)
                    ready = [ends.get((other, action.micro_batch)) for other in needs[key]]
                    if None in ready:
                        break
                    stage_free = own[-1][1] if own else 0
                    start = max([stage_free, *filter(None, ready)])
                    end = start + costs[key if key in costs else action.kind]
                    ends[key, action.micro_batch] = end
                    own.append((action, end))
                    is_moving = True
        stuck = [
            f"stage {stage} waits at {actions[len(own)]}"
            for stage, (actions, own) in enumerate(zip(self.stages, done))
            if len(own) < len(actions)
        ]
        if stuck:
            raise ShapeError(f"the schedule deadlocks: {', '.join(stuck)}")
        return done


def is_pipelined(function: Operation) -> bool:
    return SCHEDULE in function.attributes


def settings_of(function: Operation) -> dict[str, Any]:
    """The plan's `[pipeline]` section, as annotation left it on the function."""
    return _plain(function.attributes[PIPELINE]) if PIPELINE in function.attributes else {}


def _plain(attribute: Any) -> Any:
    value = python_value(attribute)
    return {key: _plain(item) for key, item in value.items()} if isinstance(value, Mapping) else value


def holders(op: Operation) -> tuple[int, ...] | None:
    """The stages that hold the tensor of an input, a state or a result; None means all."""
    return python_value(op.attributes[STAGES]) if STAGES in op.attributes else None
