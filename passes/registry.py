"""Passes by name. A name may be spelled with `_` or `-`."""

import importlib
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from xdsl.passes import ModulePass
from xdsl.transforms import get_all_passes
from xdsl.utils.arg_spec import parse_pipeline
from xdsl.utils.exceptions import ArgSpecParseError

from ..dialects.errors import PirkitError, suggest
from .options import canonical, configured

_P = TypeVar("_P", bound=type[ModulePass])

BUILT_IN = {
    "allreduce-matmul-grad-overlapping": "communication.overlap:AllreduceMatmulGradOverlappingPass",
    "auto-parallel-c-embedding-pass": "communication.vocabulary:AutoParallelCEmbeddingPass",
    "auto-parallel-data-parallel-optimization": "communication.buckets:DataParallelOptimizationPass",
    "auto-parallel-fused-linear-promotion": "communication.promotion:FusedLinearPromotionPass",
    "auto-parallel-grad-clip": "communication.clipping:ClipGradByGlobalNormPass",
    "auto-parallel-sequence-parallel-optimization": "communication.sequence_parallel:SequenceParallelOptimizationPass",
    "auto-parallel-supplement-explicit-dependencies": "communication.dependencies:AutoParalSupplementDepPass",
    "fuse-all-reduce": "communication.buckets:FuseAllReducePass",
    "replace-with-parallel-cross-entropy": "communication.vocabulary:AutoParallelReplaceWithParallelCrossEntropyPass",
    "auto-parallel-gradient-merge-pass": "training.gradient_merge:GradientMergePass",
    "auto-parallel-sync-shared-params": "pipeline.shared:AutoParallelSyncSharedParamsPass",
    "auto-parallel-sharding": "training.zero:ShardingPass",
    "pipeline-scheduler-1F1B": "pipeline.schedules:Pipeline1F1BPass",
    "pipeline-scheduler-Eager1F1B": "pipeline.schedules:PipelineEager1F1BPass",
    "pipeline-scheduler-FThenB": "pipeline.schedules:PipelineFThenBPass",
    "pipeline-scheduler-VPP": "pipeline.schedules:PipelineVirtualPipelinePass",
    "pipeline-scheduler-ZBH1": "pipeline.schedules:PipelineZeroBubblePipelinePass",
    "pipeline-scheduler-ZBVPP": "pipeline.schedules:PipelineZeroBubbleVirtualPipelinePass",
    "auto-parallel-amp": "precision.amp:AMPPass",
    "auto-parallel-fp16": "precision.amp:FP16Pass",
    "auto-parallel-master-grad-pass": "precision.master_grad:MasterGradPass",
    "auto-parallel-quantization": "precision.quantization:QuantizationPass",
    "auto-parallel-recompute": "training.recompute:RecomputePass",
    "auto-parallel-recompute-pir": "training.recompute:AutoParallelRecomputePIRPass",
    "regather-activations": "training.regather:RegatherActivationsPass",
    "build-cinn": "fusion.clusters:BuildCINNPass",
    "fuse": "fusion.everything:FusePass",
    "fuse-adamw": "fusion.optimizer:FuseAdamWPass",
    "fuse-bn-act": "fusion.batch_norm:FuseBatchNormActPass",
    "fuse-bn-add-act": "fusion.batch_norm:FuseBatchNormAddActPass",
    "fuse-dot-product-attention": "fusion.dot_product:FuseDotProductAttentionPass",
    "fuse-elewise-add-act": "fusion.elementwise:FuseElementwiseAddActPass",
    "fuse-optimizer": "fusion.optimizer:FuseOptimizerPass",
    "fuse-relu-depthwise-conv": "fusion.convolution:FuseReluDepthwiseConvPass",
    "fuse-resunit": "fusion.convolution:FuseResUnitPass",
    "fuse-rms-norm": "fusion.rms_norm:FuseRmsNormPass",
    "fuse-rotary-embedding": "fusion.rotary:FuseRotaryEmbeddingPass",
    "fuse-swiglu": "fusion.swiglu:FuseSwigluPass",
    "fused-attention": "fusion.attention:FusedAttentionPass",
    "fused-feedforward": "fusion.feedforward:FusedFeedforwardPass",
    "unfuse": "fusion.everything:UnfusePass",
    "fuse-gemm-epilogue": "fusion.gemm_epilogue:FuseGemmEpiloguePass",
    "constant-folding-pass": "inference.constants:ConstantFoldingPass",
    "shape-optimization-pass": "inference.constants:ShapeOptimizationPass",
    "inference": "inference.everything:InferencePass",
    "conv2d-bn-fuse-pass": "inference.folds:Conv2dBnFusePass",
    "matmul-scale-fuse-pass": "inference.folds:MatmulScaleFusePass",
    "shorten-cpu-biases": "inference.fusions:ShortenCpuBiasesPass",
    "silu-fuse-pass": "inference.fusions:SiluFusePass",
    "matmul-add-act-fuse-pass": "inference.fusions:MatmulAddActFusePass",
    "conv2d-add-act-fuse-pass": "inference.fusions:Conv2dAddActFusePass",
    "conv2d-add-fuse-pass": "inference.fusions:Conv2dAddFusePass",
    "add-norm-fuse-pass": "inference.fusions:AddNormFusePass",
    "embedding-eltwise-layernorm-fuse-pass": "inference.fusions:EmbeddingEltwiseLayernormFusePass",
    "multihead-matmul-fuse-pass": "inference.fusions:MultiheadMatmulFusePass",
    "identity-op-clean-pass": "inference.idle:IdentityOpCleanPass",
    "remove-redundant-transpose-pass": "inference.idle:RemoveRedundantTransposePass",
    "matmul-transpose-fuse-pass": "inference.idle:MatmulTransposeFusePass",
    "merge-conv2d-branches": "inference.branches:MergeConv2dBranchesPass",
    "add-geo-optimizer-pass": "ps.serving:AddGeoOptimizerPass",
    "add-listen-and-serv-pass": "ps.serving:AddListenAndServPass",
    "add-lr-decay-table-pass": "ps.decay:AddLrDecayTablePass",
    "add-optimizer-pass": "ps.serving:AddOptimizerPass",
    "add-rpc-global-flags-pass": "ps.serving:AddRpcGlobalFlagsPass",
    "append-send-ops-pass": "ps.sending:AppendSendOpsPass",
    "build-pserver-startup-program-pass": "ps.startup:BuildPserverStartupProgramPass",
    "delete-extra-optimizer-pass": "ps.startup:DeleteExtraOptimizerPass",
    "delete-optimizer-pass": "ps.updates:DeleteOptimizesPass",
    "delete-unused-in-startup-pass": "ps.startup:DeleteUnusedInStartupPass",
    "distributed-ops-pass": "ps.lookups:DistributedOpsPass",
    "fake-init-ops-pass": "ps.startup:FakeInitOpsPass",
    "ps-gpu-pass": "ps.updates:PsGpuPass",
    "ps-transpile-pass": "ps.sending:PsTranspilePass",
    "set-heter-pipeline-opt-pass": "ps.splitting:SetHeterPipelineOptPass",
    "split-fl-ops-pass": "ps.splitting:SplitFlOpsPass",
    "split-heter-worker-ops-pass": "ps.splitting:SplitHeterWorkerOpsPass",
    "split-trainer-ops-pass": "ps.splitting:SplitTrainerOpsPass",
    "spmd-propagate": "spmd.propagate:SpmdPropagatePass",
    "spmd-lower": "spmd.lower:SpmdLowerPass",
}
"""Each is imported when it is first asked for."""
_FROM_XDSL = ("canonicalize", "cse", "dce")
_registered: dict[str, type[ModulePass]] = {}


def pass_names() -> list[str]:
    return sorted({*BUILT_IN, *_FROM_XDSL, *_registered})


def find_pass(name: str) -> type[ModulePass] | None:
    key = canonical(name)
    if key in _registered:
        return _registered[key]
    if key in BUILT_IN:
        module, _, cls = BUILT_IN[key].partition(":")
        return getattr(importlib.import_module(f"{__package__}.{module}"), cls)
    factory = get_all_passes().get(key)
    return factory and factory()


def register_pass(name: str) -> Callable[[_P], _P]:
    """A class decorator that makes any `ModulePass` known by name."""

    def register(cls: _P) -> _P:
        key = canonical(name)
        if key in BUILT_IN or key in _FROM_XDSL or _registered.setdefault(key, cls) is not cls:
            raise PirkitError(f"there is already a pass named {name}")
        cls.name = name
        return cls

    return register


def new_pass(name: str, pass_attrs: Mapping[str, Any] = {}) -> ModulePass:
    """A pass by name, with its options."""
    cls = find_pass(name)
    if cls is None:
        spelled = (known.replace("-", "_") if "_" in name else known for known in pass_names())
        raise PirkitError(f"there is no pass {name!r}{suggest(name, spelled) or '; --list-passes shows them'}")
    return configured(cls, name, pass_attrs)


def parse_passes(pipeline: str) -> list[ModulePass]:
    """From xDSL's pipeline syntax: `a,b{option=1 other=2,3}`."""
    try:
        specs = list(parse_pipeline(pipeline.strip().replace(", ", ",")))
    except ArgSpecParseError as error:
        raise PirkitError(f"cannot read the pipeline: {str(error).strip()}") from None
    return [new_pass(spec.name, spec.parameters) for spec in specs]
