"""Cut an inlined pipeline into units, and find the values that pass between them. This serves all ranks."""

from collections import defaultdict
from dataclasses import dataclass, field

from xdsl.ir import Block, Operation, SSAValue

from ....analysis.dataflow import outer_reads
from ....dialects.define.definition import dist, pd
from ....dialects.dist.jobs import holders
from ....dialects.dist.pipeline import is_accumulation
from ....dialects.interface import is_state
from ....dialects.ir.operation import DefinedOp, is_op
from ..rank.inlined import InlinedPipeline, Run, Unit
from .description import EACH
from .order import Event, Message, expect_no_deadlock, in_order


@dataclass
class Contents:
    """A unit's ops, and what they take from other units and give to them."""

    ops: list[Operation] = field(default_factory=list)
    sums: list[DefinedOp] = field(default_factory=list)
    """The accumulations to which it adds."""
    reads: dict[SSAValue, None] = field(default_factory=dict)
    gives: dict[SSAValue, None] = field(default_factory=dict)


class Cut:
    """Besides its jobs, a stage has a unit that takes the inputs and starts the sums, and one that ends the step.

    A job whose results are joined over the micro-batches is followed by a unit that joins them.
    """

    def __init__(self, block: Block, pipeline: InlinedPipeline) -> None:
        self.pipeline, stages = pipeline, range(len(pipeline.runs))
        self.begins = [Unit(f"stage{stage}-begin", stage) for stage in stages]
        self.ends = [Unit(f"stage{stage}-end", stage) for stage in stages]
        self.runs: list[list[Run]] = [
            [(self.begins[stage], None), *pipeline.runs[stage], (self.ends[stage], None)] for stage in stages
        ]
        self.contents = defaultdict[Unit, Contents](Contents)
        self.names: dict[SSAValue, str] = {}
        self._makers: dict[SSAValue, Unit] = {}
        self._sent = defaultdict[tuple[Unit, int], dict[SSAValue, None]](dict)
        self._sources = defaultdict[Unit, dict[tuple[Unit, bool], None]](dict)
        """The units from which each reads, and whether it reads what they make for the same micro-batch."""

        ops = list(block.ops)[:-1]
        for op in filter(pipeline.holds, ops):
            self._place(op)
        self._place_results([op for op in ops if is_op(op, pd.fetch, pd.write_back)])
        for unit, contents in list(self.contents.items()):
            self._connect(unit, contents)
        self.values = {name: value for value, name in self.names.items()}
        self.events = self._events()

    def holders_of(self, op: Operation) -> tuple[int, ...]:
        return holders(op) or tuple(range(len(self.runs)))

    def holds_state(self, value: SSAValue, stage: int) -> bool:
        return isinstance(value.owner, Operation) and is_state(value.owner) and stage in self.holders_of(value.owner)

    def _place(self, op: Operation) -> None:
        unit = self.pipeline.unit_of(op)
        if not is_accumulation(op):
            self.contents[unit].ops.append(op)
        elif isinstance(op, DefinedOp) and op.DEFINITION is dist.all_reduce:
            self.contents[unit].sums.append(op)
            self.contents[self.begins[unit.stage]].gives[op.results[0]] = None
            self._name(op.results[0], is_each=False)
        else:
            unit = self._joiner(unit)
            self.contents[unit].ops.append(op)
        self._makers.update(dict.fromkeys(op.results, unit))

    def _joiner(self, job: Unit) -> Unit:
        joiner, runs = Unit(f"{job.name}-join", job.stage), self.runs[job.stage]
        if (joiner, None) not in runs:
            last = max(index for index, (unit, _) in enumerate(runs) if unit == job)
            runs.insert(last + 1, (joiner, None))
        return joiner

    def _place_results(self, ops: list[Operation]) -> None:
        """State is stored by the unit that updates it, and so in place, unless a later one reads its old value."""
        order = {unit: index for own in self.runs for index, (unit, _) in enumerate(own)}
        last_read = defaultdict[tuple[int, str], int](int)
        readers = [(unit, op) for unit, contents in self.contents.items() for op in (*contents.ops, *contents.sums)]
        for unit, op in [*readers, *((end, op) for op in ops for end in self.ends)]:
            for value in outer_reads(op):
                if isinstance(value.owner, DefinedOp) and is_state(value.owner):
                    key = unit.stage, value.owner["name"]
                    last_read[key] = max(last_read[key], order[unit])
        for op in ops:
            assert isinstance(op, DefinedOp)
            maker = self._makers.get(op.operands[0])
            for stage in self.holders_of(op):
                is_own = maker is not None and maker.stage == stage and not maker.is_per_micro_batch
                unit = self.ends[stage]
                if maker and is_own and op.DEFINITION is pd.write_back and last_read[stage, op["name"]] <= order[maker]:
                    unit = maker
                self.contents[unit].ops.append(op)

    def _connect(self, unit: Unit, contents: Contents) -> None:
        for op in (*contents.ops, *contents.sums):
            for value in outer_reads(op):
                if self._makers.get(value) != unit and value not in contents.reads:
                    self._read(unit, value)

    def _read(self, unit: Unit, value: SSAValue) -> None:
        self.contents[unit].reads[value] = None
        if self.holds_state(value, unit.stage):
            return
        maker = self._makers.get(value)
        if maker is None:
            assert isinstance(value.owner, Operation)
            having = self.holders_of(value.owner)
            maker = self.begins[unit.stage if unit.stage in having else having[0]]
        is_sum = is_accumulation(value.owner) and maker.is_per_micro_batch
        self._name(value, is_each=maker.is_per_micro_batch and not is_sum)
        if not is_sum:
            self.contents[maker].gives[value] = None
        if maker.stage != unit.stage:
            self._sent[maker, unit.stage][value] = None
        self._sources[unit][maker, self.names[value].endswith(EACH) and unit.is_per_micro_batch] = None

    def _name(self, value: SSAValue, is_each: bool) -> None:
        self.names.setdefault(value, f"@value/{len(self.names)}{EACH * is_each}")

    def _events(self) -> list[list[Event]]:
        runs = [run for own in self.runs for run in own]
        last_runs = {run[0]: run for run in runs}
        needs = {
            (unit, index): [(maker, index) if is_same else last_runs[maker] for maker, is_same in self._sources[unit]]
            for unit, index in runs
        }
        messages: list[Message] = []
        for (maker, target), values in self._sent.items():
            names = [self.names[value] for value in values]
            if each := tuple(name for name in names if name.endswith(EACH)):
                messages += [Message(run, target, each) for run in self.runs[maker.stage] if run[0] == maker]
            if once := tuple(name for name in names if not name.endswith(EACH)):
                messages.append(Message(last_runs[maker], target, once))
        events = in_order(self.runs, needs, messages)
        expect_no_deadlock(events)
        return events
