"""The lowering pass."""

import warnings
from dataclasses import dataclass

from xdsl.dialects import func

from ...dialects.dist.ops import COLLECTIVES
from ...dialects.errors import PirkitWarning
from ...dialects.ir.operation import DefinedOp
from ...dialects.ir.places import describe
from ...dialects.ir.program import ops_in
from ...spmd.lowering.program import lower
from ..base import Form, Pass, PassType, Phase, Report

_MOST_WARNINGS = 5


@dataclass(frozen=True)
class SpmdLowerPass(Pass):
    """Emit one program for all ranks: local shapes and collectives."""

    name = "spmd-lower"
    phase, priority, needs, type = Phase.SHARDING, 60, Form.WHOLE, PassType.PARALLEL_OPT

    warn_bytes: int = 1 << 20
    """Warn when an op needs a split tensor of at least this size whole. The report lists every size."""

    def run(self, function: func.FuncOp, report: Report) -> None:
        fallbacks = sorted(lower(function, report.explain), key=lambda fallback: -fallback.bytes)
        notes = [
            f"{describe(f.op)}: cannot take operand {f.operand} split, so {f.bytes} bytes are gathered"
            for f in fallbacks
        ]
        report.notes += notes
        large = sum(fallback.bytes >= self.warn_bytes for fallback in fallbacks)
        more = [f"{large - _MOST_WARNINGS} more large gathers; --report lists them"] * (large > _MOST_WARNINGS)
        for note in notes[: min(large, _MOST_WARNINGS)] + more:
            warnings.warn(note, PirkitWarning, stacklevel=2)
        report.count("functions lowered")
        for op in ops_in(function.body.block):
            if isinstance(op, DefinedOp) and op.DEFINITION in COLLECTIVES:
                report.count(op.name)
