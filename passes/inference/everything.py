"""The usual deployment pipeline."""

from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.dialects import func
from xdsl.transforms.common_subexpression_elimination import cse

from ...analysis.dead_code import remove_dead_code
from ...dialects.define.targets import CPU, expect_target
from ...dialects.interface import interface
from ..base import Form, Pass, PassType, Report
from .branches import MergeConv2dBranchesPass
from .constants import ConstantFoldingPass, ShapeOptimizationPass
from .folds import Conv2dBnFusePass, MatmulScaleFusePass
from .fusions import (
    AddNormFusePass,
    Conv2dAddActFusePass,
    Conv2dAddFusePass,
    EmbeddingEltwiseLayernormFusePass,
    MatmulAddActFusePass,
    MultiheadMatmulFusePass,
    ShortenCpuBiasesPass,
    SiluFusePass,
)
from .idle import IdentityOpCleanPass, MatmulTransposeFusePass, RemoveRedundantTransposePass

SIMPLIFICATIONS = (
    ShapeOptimizationPass(),
    IdentityOpCleanPass(),
    RemoveRedundantTransposePass(),
    MatmulTransposeFusePass(),
    Conv2dBnFusePass(),
    MergeConv2dBranchesPass(),
    MatmulScaleFusePass(),
)
"""Each may open the way for another, so they repeat."""
FUSIONS = (
    SiluFusePass,
    EmbeddingEltwiseLayernormFusePass,
    MultiheadMatmulFusePass,
    Conv2dAddActFusePass,
    Conv2dAddFusePass,
    MatmulAddActFusePass,
    AddNormFusePass,
)
"""Larger patterns come before those that would take a part of them."""
_FOR_ANY_DEVICE = (SiluFusePass, MatmulAddActFusePass)
_MOST_ROUNDS = 8


@dataclass(frozen=True)
class InferencePass(Pass):
    """Prepare for deployment: simplify, fold into the weights, and fuse what the target (by default cpu) runs."""

    name = "inference"
    needs = Form.WHOLE
    type = PassType.FUSION_OPT
    priority = -10

    target: str = ""
    onednn: bool = False
    """Keep biases in the shape that oneDNN fuses into a convolution, and that is slow on a CPU without it."""
    gpu_ops: bool = False
    """Also make the fused ops that only a GPU runs, instead of leaving that to Paddle Inference when it loads."""

    def _last_steps(self) -> list[Pass]:
        target = self.target or CPU
        steps: list[Pass] = [fusion(target) for fusion in (FUSIONS if self.gpu_ops else _FOR_ANY_DEVICE)]
        if target == CPU and not self.onednn:
            steps.append(ShortenCpuBiasesPass())
        return [*steps, ConstantFoldingPass()]

    @property
    def explained_patterns(self) -> Sequence[str]:
        steps = [*SIMPLIFICATIONS, *self._last_steps()]
        return [name for step in steps for name in (step.name, *step.explained_patterns)]

    def run(self, function: func.FuncOp, report: Report) -> None:
        expect_target(self.target or CPU)
        if written := interface(function).writes:
            report.notes.append(f"the program writes {len(written)} tensors of state, and nothing folds into those")
        remove_dead_code(function.body.block)
        for _ in range(_MOST_ROUNDS):
            before = dict(report.applied)
            cse(function.body.block)
            for step in SIMPLIFICATIONS:
                step.run_as_part(function, report)
            if report.applied == before:
                break
        for step in self._last_steps():
            step.run_as_part(function, report)
