"""All the fusions at once, and the way back."""

from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.dialects import func

from ...dialects.ir.expansion import expand_all
from ..base import Pass, PassType, Phase, Report
from .attention import FusedAttentionBesideFlashPass
from .batch_norm import FuseBatchNormActPass, FuseBatchNormAddActPass
from .convolution import FuseReluDepthwiseConvPass, FuseResUnitPass
from .dot_product import FuseDotProductAttentionPass
from .elementwise import FuseElementwiseAddActPass
from .feedforward import FusedFeedforwardPass
from .gemm_epilogue import FuseGemmEpiloguePass
from .optimizer import FuseAdamWPass, FuseOptimizerPass
from .rms_norm import FuseRmsNormPass
from .rotary import FuseRotaryEmbeddingPass
from .swiglu import FuseSwigluPass

FUSIONS = (
    FuseRmsNormPass(),
    FuseRotaryEmbeddingPass(),
    FuseSwigluPass(),
    FuseResUnitPass(),
    FuseReluDepthwiseConvPass(),
    FuseBatchNormAddActPass(),
    FuseBatchNormActPass(),
    FusedAttentionBesideFlashPass(),
    FusedFeedforwardPass(),
    FuseDotProductAttentionPass(flash=True),
    FuseGemmEpiloguePass(),
    FuseElementwiseAddActPass(),
    FuseAdamWPass(),
    FuseOptimizerPass(),
)
"""Larger patterns come before those that would take a part of them."""


@dataclass(frozen=True)
class FusePass(Pass):
    """Run every fusion but build-cinn."""

    name = "fuse"
    type = PassType.FUSION_OPT

    flash: bool = True
    """Prefer `flash_attn` to `fused_dot_product_attention`, which needs cuDNN's frontend."""

    def _fusions(self) -> list[Pass]:
        attention = FuseDotProductAttentionPass(flash=self.flash)
        return [attention if fusion.name == attention.name else fusion for fusion in FUSIONS]

    def parts(self) -> Sequence[Pass]:
        return [part for fusion in self._fusions() for part in fusion.parts()]

    def run(self, function: func.FuncOp, report: Report) -> None:
        for fusion in self._fusions():
            fusion.run_as_part(function, report)


@dataclass(frozen=True)
class UnfusePass(Pass):
    """Expand fused ops and inline groups, so that Paddle's CPU build runs the program."""

    name = "unfuse"
    phase, priority = Phase.STAGE, 100

    def run(self, function: func.FuncOp, report: Report) -> None:
        for name, times in expand_all(function.body.block).items():
            report.count(name, times)
