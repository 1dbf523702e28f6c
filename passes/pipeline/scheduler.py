"""What every pipeline pass does: micro-batch the program, cut it into jobs, and attach the schedule.

A pass has two parts. Before sharding propagation, `prepare` splits the batch over the extra mesh axis `micro`, so
lowering gives the program of one micro-batch, with a collective over `micro` wherever results are accumulated. After
lowering, `run` cuts that program into the jobs of each stage. Only the order of those jobs differs between passes.
"""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

from xdsl.dialects import func
from xdsl.dialects.builtin import ArrayAttr, DictionaryAttr, ModuleOp

from ...analysis.cost.timeline import balanced_durations, play
from ...dialects.define.definition import dist
from ...dialects.define.kinds import INT64, TEXT
from ...dialects.dist.attributes import MeshAttr
from ...dialects.dist.jobs import MICRO_BATCHES, PIPELINE, SCHEDULE, Action, Schedule, is_pipelined, settings_of
from ...dialects.dist.pipeline import Pipeline, is_accumulation
from ...dialects.dist.placement import MICRO, Mesh
from ...dialects.dist.program import MESH, is_local, mesh_of
from ...dialects.errors import PirkitError, PirkitWarning, ShapeError, suggest
from ...dialects.ir.places import place
from ...dialects.ir.program import functions, ops_of_kind
from ...dialects.types import finfo, is_half, meta_of
from ...formats.limits import MAX_MICRO_BATCHES
from ...formats.programs import AnyProgram
from ...spmd.lowering.program import lower
from ...spmd.propagation.solver import propagate
from ..base import Form, Pass, PassType, Phase, Report
from ..manager import PassManager
from ..registry import new_pass
from .cutting import cut
from .job_plan import JobPlan
from .micro_batches import split_batch


@dataclass(frozen=True)
class PipelinePass(Pass):
    """A new schedule is a subclass with a `name` and `actions`."""

    phase = Phase.JOBS
    priority = 10
    type = PassType.PARALLEL_OPT
    cuts_jobs = True
    lays_chunks_in_v: ClassVar[bool] = False
    """Whether every second round of chunks runs from the last stage back to the first."""

    num_micro_batches: int = 4
    pp_degree: int | None = None
    """The number of stages, if the mesh has no axis for them."""
    local_statistics: bool = False
    """Accept that batch norm and the like see one micro-batch, which changes results."""
    pp_stage: int = field(default=0, kw_only=True)
    """The stage whose jobs the context's `plan` lists. The program has those of every stage."""

    def actions(self, stage: int, stages: int) -> Iterable[Action]:
        raise NotImplementedError

    def each(self, kind: str) -> list[Action]:
        return [Action(kind, index) for index in range(self.num_micro_batches)]

    def fewest_micro_batches(self, stages: int) -> int:
        return 1

    @property
    def chunks(self) -> int:
        """How many separate parts of the model each stage holds."""
        return 1

    @property
    def splits_backward(self) -> bool:
        """Whether the weights' gradients are W jobs of their own."""
        return False

    def schedule(self, stages: int) -> Schedule:
        return Schedule([list(self.actions(stage, stages)) for stage in range(stages)])

    def parts(self) -> Sequence[Pass]:
        return [_MicroBatches(self), self]

    def published(self, module: ModuleOp) -> Mapping[str, Any]:
        for function in functions(module):
            if is_pipelined(function):
                return {"plan": JobPlan.of(Pipeline.of(function), self.pp_stage)}
        return {}

    def prepare(self, function: func.FuncOp) -> None:
        """Give the mesh its axis of stages, record the pipeline's settings, and split the batch."""
        axis = settings_of(function).get("axis", "pp")
        mesh = self._mesh_with_stages(mesh_of(function), axis)
        self._check_options(mesh, axis)
        given = function.attributes.get(PIPELINE)
        settings = dict(given.data) if isinstance(given, DictionaryAttr) else {}
        settings["axis"] = TEXT.encode(axis)
        settings["chunks"] = INT64.encode(self.chunks)
        if self.lays_chunks_in_v:
            settings["layout"] = TEXT.encode("v")
        function.attributes[PIPELINE] = DictionaryAttr(settings)
        function.attributes[MESH] = MeshAttr(mesh)
        split_batch(function, self.num_micro_batches, self.local_statistics)

    def _mesh_with_stages(self, mesh: Mesh, axis: str) -> Mesh:
        if axis in mesh.names:
            return mesh
        if self.pp_degree is None or self.pp_degree < 1:
            hint = suggest(axis, mesh.names) or "; add it to [mesh], or give pp_degree"
            raise PirkitError(f"{self.name}: the mesh {mesh} has no axis {axis!r} for the stages{hint}")
        return Mesh.of({axis: self.pp_degree, **dict(zip(mesh.names, mesh.sizes))})

    def _check_options(self, mesh: Mesh, axis: str) -> None:
        stages = mesh.ways([axis])
        if self.pp_degree not in (None, stages):
            raise PirkitError(f"{self.name}: pp_degree is {self.pp_degree}, but axis {axis!r} has size {stages}")
        if not 0 <= self.pp_stage < stages:
            raise PirkitError(f"{self.name}: pp_stage is {self.pp_stage}, but there are {stages} stages")
        if self.num_micro_batches > MAX_MICRO_BATCHES:
            raise PirkitError(
                f"{self.name}: num_micro_batches is {self.num_micro_batches:,}, but the limit is {MAX_MICRO_BATCHES:,}"
            )
        fewest = self.fewest_micro_batches(stages)
        if self.num_micro_batches < fewest:
            raise PirkitError(
                f"{self.name}: num_micro_batches is {self.num_micro_batches}, "
                f"but {stages} stages need at least {fewest}"
            )
        if self.chunks < 1:
            raise PirkitError(f"{self.name}: vpp_degree must be at least 1")
        if MICRO in mesh.names:
            raise PirkitError(f"{self.name}: the mesh already has an axis {MICRO!r}")

    def run(self, function: func.FuncOp, report: Report) -> None:
        if not is_local(function):  # the pass runs alone, without its first part
            self.prepare(function)
            propagate(function)
            lower(function, report.explain)
        if is_pipelined(function) or MICRO not in mesh_of(function).names:
            done = "pipelined" if is_pipelined(function) else "lowered"
            raise PirkitError(f"{place(function)}: {self.name} needs a whole program, but this one is already {done}")
        stages = mesh_of(function).ways([settings_of(function)["axis"]])
        self._warn_of_narrow_sums(function)
        kinds = cut(function, self.splits_backward, self.local_statistics)
        pipeline = self._attach_schedule(function, stages, kinds)

        ticks = play(pipeline, balanced_durations(pipeline)).length / self.chunks
        report.count("jobs", len(pipeline.jobs))
        report.notes.extend(str(pipeline.schedule).splitlines())
        report.notes.append(f"{ticks:g} ticks, where a stage's forward takes 1 and its backward 2")

    def _warn_of_narrow_sums(self, function: func.FuncOp) -> None:
        """A term of a long sum in 16 bits keeps fewer than three bits of its own."""
        sums = filter(is_accumulation, ops_of_kind(function.body.block, dist.all_reduce))
        for dtype in sorted({meta_of(op.results[0]).dtype for op in sums}, key=str):
            if is_half(dtype) and self.num_micro_batches * float(finfo(dtype).eps) > 1 / 8:
                note = f"{self.name}: {self.num_micro_batches} micro-batches are added up in {dtype.name}"
                advice = "auto_parallel_master_grad_pass adds up gradients in float32"
                warnings.warn(f"{note}, which rounds much of each away; {advice}", PirkitWarning, stacklevel=2)

    def _attach_schedule(self, function: func.FuncOp, stages: int, kinds: str) -> Pipeline:
        """With only the kinds of job that the program has: one without a backward pass has F alone."""
        complete = self.schedule(stages)
        schedule = Schedule([[action for action in actions if action.kind in kinds] for actions in complete.stages])
        function.attributes[MICRO_BATCHES] = INT64.encode(self.num_micro_batches)
        function.attributes[SCHEDULE] = ArrayAttr(map(TEXT.encode, schedule.lines()))
        pipeline = Pipeline.of(function)
        try:
            pipeline.check(function, mesh_of(function))
        except ShapeError as error:
            raise PirkitError(f"{self.name}: {error}\n{schedule}") from None
        return pipeline


def apply_pass(
    main_program: AnyProgram, startup_program: object, pass_name: str, pass_attr: Mapping[str, Any] = {}
) -> JobPlan:
    """Pipeline a program with a schedule such as "1F1B", and give the jobs of the stage `pp_stage`."""
    step = new_pass(f"pipeline_scheduler_{pass_name}", pass_attr)
    context = PassManager([step]).apply(main_program, startup_program)
    return replace(context.get_attr("plan"), program=context.program)


@dataclass(frozen=True)
class _MicroBatches(Pass):
    """The part of a scheduler that runs before propagation."""

    name = "pipeline-micro-batches"
    phase = Phase.SHARDING
    priority = 10
    needs = Form.WHOLE

    scheduler: PipelinePass

    def run(self, function: func.FuncOp, report: Report) -> None:
        self.scheduler.prepare(function)
        report.count("micro-batches", self.scheduler.num_micro_batches)
