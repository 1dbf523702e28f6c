"""A candidate as the text of a plan, with globs and comments."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from xdsl.dialects import func
from xdsl.ir import SSAValue

from ..dialects.dist.placement import Placement
from ..dialects.interface import interface
from ..dialects.types import meta_of
from ..spmd.annotation.activations import activations_of
from .fixed import Fixed
from .globs import Globs
from .ranking.candidate import Axis, Candidate
from .ranking.estimator import Estimator
from .ranking.stages import layout_of
from .structure.blocks import Block
from .structure.dimensions import Dimensions, final_sum
from .structure.model import Model

_WIDTH = 110
_FIXED = "fixed"
_PURPOSE = {
    Axis.STAGES: "pipeline stages",
    Axis.DATA: "data parallel",
    Axis.EXPERTS: "expert parallel",
    Axis.CONTEXT: "context parallel",
    Axis.TENSOR: "tensor parallel",
}
_ZERO = {1: "the optimizer's state", 2: "the optimizer's state and the gradients", 3: "all state and the gradients"}

_Dims = tuple[tuple[str, ...], ...]


class _Line(NamedTuple):
    key: str
    value: Any
    comment: str = ""


def _key(name: str) -> str:
    return name if re.fullmatch(r"[A-Za-z0-9_-]+", name) else _inline(name)


def _inline(value: Any) -> str:
    if isinstance(value, Mapping):
        return "{ " + ", ".join(f"{_key(k)} = {_inline(v)}" for k, v in value.items()) + " }" if value else "{}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_inline, value)) + "]"
    if isinstance(value, float):
        return repr(value)
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")


def _wrapped(value: Any) -> str:
    """A long list fills several lines. A list of lists or tables has one on each."""
    if len(_inline(value)) < _WIDTH - 20 or not isinstance(value, list | tuple):
        return _inline(value)
    rows = [""]
    for item in value:
        text = f" {_inline(item)},"
        if rows[-1] and (len(rows[-1] + text) > _WIDTH or not isinstance(item, str | int)):
            rows.append("")
        rows[-1] += text
    return "[\n" + "".join(f" {row}\n" for row in rows) + "]"


def _section(name: str, lines: Sequence[_Line], comment: str = "") -> str:
    """A comment stands once, on the first of the lines that share it."""
    rows = [f"[{name}]" + f"  # {comment}" * bool(comment)]
    for before, (key, value, remark) in pairwise([_Line("", None), *lines]):
        spelled = _inline(key) if name in ("shard", "activations", "submesh") else _key(key)
        rows.append(f"{spelled} = {_wrapped(value)}" + f"  # {remark}" * (remark not in ("", before.comment)))
    return "\n".join(rows) + "\n"


def _entries(dims: _Dims) -> list[Any]:
    return [list(axes) if len(axes) > 1 else next(iter(axes), "_") for axes in dims]


def _fixed_lines(placements: Mapping[str, Placement]) -> list[_Line]:
    return [_Line(glob, _entries(placement.dims), _FIXED) for glob, placement in placements.items()]


class Writer:
    """`original` is the function that the plan is for, and `model` what the fixed passes make of it."""

    def __init__(
        self,
        original: func.FuncOp,
        model: Model,
        dimensions: Dimensions,
        blocks: Sequence[Block],
        estimator: Estimator,
        fixed: Fixed,
    ) -> None:
        self._model = model
        self._dimensions = dimensions
        self._blocks = blocks
        self._estimator = estimator
        self._fixed = fixed
        named = interface(original)
        self._variables = named.inputs | named.state
        self._variable_globs = Globs([*self._variables, *named.fetches])
        self._activations = activations_of(original)
        self._activation_globs = Globs(self._activations)
        self._weight_globs = Globs(weight.name for weight in model.weights if weight.name in self._variables)

    def text(self, candidate: Candidate) -> str:
        plan = self._fixed.plan
        passes = list(self._passes(candidate))
        long = [line for line in passes if len(_inline(line.value)) > _WIDTH - 50]
        sections = {
            "mesh": self._mesh(candidate),
            "shard": _fixed_lines(plan.shard) + self._shard(candidate),
            "activations": _fixed_lines(plan.activations) or self._sequence_parallel(candidate),
            "submesh": [_Line(glob, dict(sub_mesh), _FIXED) for glob, sub_mesh in plan.submesh.items()],
            "pipeline": list(self._pipeline(candidate)),
            "passes": [line for line in passes if line not in long],
        }
        parts = [_section(name, lines) for name, lines in sections.items() if lines]
        for name, options, comment in long:
            parts.append(_section(f"passes.{_key(name)}", [_Line(*item) for item in options.items()], comment))
        return "\n".join(parts)

    def _mesh(self, candidate: Candidate) -> list[_Line]:
        fixed = dict(zip(*self._fixed.plan.mesh))
        lines = [_Line(name, size) for name, size in fixed.items() if name not in candidate.names.values()]
        needed = {Axis.STAGES: candidate.schedule is not None, Axis.DATA: candidate.zero or candidate.mesh.size == 1}
        for name, size in zip(*candidate.mesh):
            axis = Axis(name)
            if size > 1 or needed.get(axis) or candidate.names[axis] in fixed:
                lines.append(_Line(candidate.names[axis], size, _PURPOSE[axis] * (size > 1)))
        return lines

    def _axes(self, candidate: Candidate, *axes: Axis) -> tuple[str, ...]:
        return tuple(candidate.names[axis] for axis in axes if candidate.split.ways(axis) > 1)

    def _of_activation(self, candidate: Candidate, value: SSAValue, *on_sequence: Axis) -> _Dims:
        dimensions, sharding = self._dimensions, candidate.split.sharding
        on_batch = [Axis.DATA] + [Axis.EXPERTS] * (sharding.samples % sharding.experts == 0)
        classes = list(dimensions.of(value))
        dims: list[tuple[str, ...]] = [()] * len(classes)
        for wanted, axes in (dimensions.batch, on_batch), ([dimensions.sequence], on_sequence):
            for dim in [dim for dim, found in enumerate(classes) if found in wanted][:1]:
                dims[dim] = self._axes(candidate, *axes)
        return tuple(dims)

    def _shard(self, candidate: Candidate) -> list[_Line]:
        dimensions, sharding = self._dimensions, candidate.split.sharding
        inputs = self._model.variables.inputs
        placed = {name: self._of_activation(candidate, each.value, Axis.CONTEXT) for name, each in inputs.items()}
        by_axis = {Axis.EXPERTS: dimensions.experts, Axis.TENSOR: dimensions.tensor_over(sharding.tensor)}
        for axis, classes in by_axis.items():
            for weight, dim in (pair for found in classes for pair in found.matrices):
                if axis is Axis.TENSOR or dim == 0:  # a router is small, and needs all its experts
                    dims = list(placed.get(weight.name) or [()] * meta_of(weight.value).ndim)
                    dims[dim] = self._axes(candidate, axis)
                    placed[weight.name] = tuple(dims)

        taken = self._fixed.placements(self._variables)
        groups = defaultdict[tuple[_Dims, str], list[str]](list)
        for name, dims in placed.items():
            if any(dims) and name in self._variables and name not in taken:
                groups[dims, "each rank's part of the inputs" if name in inputs else self._how(candidate, dims)].append(
                    name
                )
        cover = self._variable_globs.cover
        return [_Line(glob, _entries(dims), how) for (dims, how), names in groups.items() for glob in cover(names)]

    def _how(self, candidate: Candidate, dims: _Dims) -> str:
        if dims[0] == (candidate.names[Axis.EXPERTS],):
            return "by experts"
        dim = next(dim for dim, axes in enumerate(dims) if axes)
        return f"by {('rows', 'columns')[dim]}" if len(dims) == 2 else f"along dimension {dim}"

    def _sequence_parallel(self, candidate: Candidate) -> list[_Line]:
        """Each sum over the tensor axis is scattered along the sequence."""
        dimensions, sharding = self._dimensions, candidate.split.sharding
        groups = defaultdict[_Dims, list[str]](list)
        for found in dimensions.tensor_over(sharding.tensor) if sharding.splits_sequence else ():
            for weight, _ in found.matrices:
                named = self._activations.get(weight.name, ())
                if len(named) != 1 or len(weight.outputs) != 1:
                    continue
                (value,) = weight.outputs
                is_sum = final_sum(value) in found.sent and found not in dimensions.of(value)
                if is_sum and dimensions.sequence in dimensions.of(value) and named[0].type == value.type:
                    groups[self._of_activation(candidate, value, Axis.CONTEXT, Axis.TENSOR)].append(weight.name)
        cover = self._activation_globs.cover
        return [_Line(glob, _entries(dims), "sequence parallel") for dims, own in groups.items() for glob in cover(own)]

    def _pipeline(self, candidate: Candidate) -> Iterator[_Line]:
        if candidate.schedule is None:
            return
        fixed = self._fixed.plan.pipeline
        yield _Line("axis", candidate.names[Axis.STAGES])
        if batch_dims := self._batch_dims() | dict(fixed.get("batch_dims", {})):
            yield _Line("batch_dims", batch_dims)
        if "stages" in fixed:
            yield _Line("stages", fixed["stages"], _FIXED)
        elif candidate.split.stages > 1:
            cuts = self._estimator.cuts(layout_of(candidate.split.stages, candidate.schedule))
            chunks = (self._blocks[start:end] for start, end in pairwise(cuts))
            names = (
                [w.name for block in chunk for w in block.weights if w.name in self._variables] for chunk in chunks
            )
            yield _Line("stages", list(map(self._weight_globs.cover, names)))

    def _batch_dims(self) -> dict[str, Any]:
        """Where they are not the default."""
        found: dict[str, Any] = {}
        for name, variable in self._model.variables.inputs.items():
            classes = self._dimensions.of(variable.value)
            dim = next((dim for dim, each in enumerate(classes) if each in self._dimensions.batch), "_")
            if dim != (0 if classes and variable.meta.shape[0] != 1 else "_"):
                found[name] = dim
        return found

    def _passes(self, candidate: Candidate) -> Iterator[_Line]:
        fixed = self._fixed
        for name, options in fixed.plan.passes.items():
            if name == fixed.scheduler:
                options = {**options, "num_micro_batches": candidate.split.micro_batches}
            yield _Line(name, options, _FIXED)
        yield from (line for line in self._chosen_passes(candidate) if not fixed.has_pass(line.key))

    def _chosen_passes(self, candidate: Candidate) -> Iterator[_Line]:
        split, _, zero, schedule, recompute, names = candidate
        sharding = split.sharding
        if schedule and not self._fixed.scheduler:
            options = {"num_micro_batches": split.micro_batches} | {"vpp_degree": schedule.chunks}
            if schedule.chunks == 1:
                del options["vpp_degree"]
            yield _Line(f"pipeline_scheduler_{schedule.name}", options, f"micro-batches of {sharding.samples}")
        if zero:
            yield _Line("auto_parallel_sharding", {"stage": zero, "axis": names[Axis.DATA]}, f"ZeRO: {_ZERO[zero]}")
        if recompute.options is not None:
            yield _Line("auto_parallel_recompute", recompute.options, f"recompute {recompute.description}")
        if not self._model.trains:
            return
        if split.stages > 1 and any(w.gradient_bytes and len(w.outputs) > 1 for w in self._model.weights):
            yield _Line("auto_parallel_sync_shared_params", {}, "each stage has its own copy of a tied weight")
        if split.data * sharding.experts * sharding.context > 1:
            options = {"use_sharding": True} if zero > 1 else {}
            yield _Line("auto_parallel_data_parallel_optimization", options, "gradients travel in buckets")
        if sharding.tensor > 1 and not sharding.splits_sequence:
            yield _Line("allreduce_matmul_grad_overlapping", {}, "all-reduces run beside the weights' gradients")
