"""The lowering pass."""

import warnings
from collections import Counter
from dataclasses import dataclass

from xdsl.dialects import func

from ...dialects.dist.attributes import OpPlacementAttr
from ...dialects.dist.jobs import settings_of
from ...dialects.dist.ops import COLLECTIVES
from ...dialects.dist.placement import MICRO
from ...dialects.dist.program import DIST_ATTR, mesh_of
from ...dialects.dist.submeshes import sub_mesh_of
from ...dialects.errors import PirkitWarning
from ...dialects.ir.operation import DefinedOp
from ...dialects.ir.places import describe, place
from ...dialects.ir.program import ops_in
from ...spmd.lowering.fallbacks import Fallback
from ...spmd.lowering.program import lower
from ..base import Form, Pass, PassType, Phase, Report

_MOST_WARNINGS = 5


def _idle_axes(function: func.FuncOp) -> dict[str, int]:
    """The axes of several ranks that no placement, sub-mesh or pipeline uses, with their sizes."""
    mesh = mesh_of(function)
    in_sequence = (MICRO, settings_of(function).get("axis"))
    idle = {axis: size for axis, size in zip(mesh.names, mesh.sizes) if size > 1 and axis not in in_sequence}
    for op in ops_in(function.body.block):
        if not idle:
            break
        used = list(sub_mesh_of(op).axes)
        attribute = op.attributes.get(DIST_ATTR)
        if isinstance(attribute, OpPlacementAttr):
            used += [axis for at in attribute.data.results if at for axis in at.axes]
        for axis in used:
            idle.pop(axis, None)
    return idle


@dataclass(frozen=True)
class SpmdLowerPass(Pass):
    """Emit one program for all ranks: local shapes and collectives."""

    name = "spmd-lower"
    phase = Phase.SHARDING
    priority = 60
    needs = Form.WHOLE
    type = PassType.PARALLEL_OPT

    warn_bytes: int = 1 << 20
    """Warn when an op needs a split tensor of at least this size whole. The report lists every size."""

    def run(self, function: func.FuncOp, report: Report) -> None:
        idle = _idle_axes(function)
        self._tell_of(lower(function, report.explain), report)
        for axis, size in idle.items():
            note = f"{place(function)}: the mesh axis {axis!r} splits nothing, so its {size} ranks all do the same work"
            report.notes.append(note)
            warnings.warn(note, PirkitWarning, stacklevel=2)
        report.count("functions lowered")
        for kind, count in Counter(map(type, ops_in(function.body.block))).items():
            if issubclass(kind, DefinedOp) and kind.DEFINITION in COLLECTIVES:
                report.count(kind.name, count)

    def _tell_of(self, fallbacks: list[Fallback], report: Report) -> None:
        """All go into the report, and the largest are warned of."""
        large: list[str] = []
        for fallback in sorted(fallbacks, key=lambda fallback: -fallback.bytes):
            cause = f"cannot take operand {fallback.operand} split"
            note = f"{describe(fallback.op)}: {cause}, so {fallback.bytes} bytes are gathered"
            report.notes.append(note)
            if fallback.bytes >= self.warn_bytes:
                large.append(note)
        shown = large[:_MOST_WARNINGS]
        if len(large) > len(shown):
            shown.append(f"{len(large) - len(shown)} more large gathers; --report lists them")
        for note in shown:
            warnings.warn(note, PirkitWarning, stacklevel=3)
