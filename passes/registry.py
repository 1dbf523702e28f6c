"""Passes by name. A name may be spelled with `_` or `-`."""

import dataclasses
import importlib
import types
from collections.abc import Callable, Mapping, Set
from typing import Any, TypeVar, Union, get_args, get_origin, get_type_hints

from xdsl.passes import ModulePass
from xdsl.transforms import get_all_passes
from xdsl.utils.arg_spec import parse_pipeline
from xdsl.utils.exceptions import ArgSpecParseError

from ..dialects.errors import PirkitError, suggest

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
    "auto-parallel-amp": "precision.amp:AMPPass",
    "auto-parallel-fp16": "precision.amp:FP16Pass",
    "auto-parallel-master-grad-pass": "precision.master_grad:MasterGradPass",
    "auto-parallel-quantization": "precision.quantization:QuantizationPass",
    "auto-parallel-recompute": "training.recompute:RecomputePass",
    "auto-parallel-recompute-pir": "training.recompute:AutoParallelRecomputePIRPass",
    "build-cinn": "fusion.clusters:BuildCINNPass",
    "fuse": "fusion.everything:FusePass",
    "fuse-adamw": "fusion.optimizer:FuseAdamWPass",
    "fuse-bn-act": "fusion.batch_norm:FuseBatchNormActPass",
    "fuse-bn-add-act": "fusion.batch_norm:FuseBatchNormAddActPass",
    "fuse-dot-product-attention": "fusion.attention:FuseDotProductAttentionPass",
    "fuse-elewise-add-act": "fusion.elementwise:FuseElementwiseAddActPass",
    "fuse-optimizer": "fusion.optimizer:FuseOptimizerPass",
    "fuse-relu-depthwise-conv": "fusion.convolution:FuseReluDepthwiseConvPass",
    "fuse-resunit": "fusion.convolution:FuseResUnitPass",
    "fused-attention": "fusion.attention:FusedAttentionPass",
    "fused-feedforward": "fusion.feedforward:FusedFeedforwardPass",
    "unfuse": "fusion.everything:UnfusePass",
    "fuse-gemm-epilogue": "fusion.gemm_epilogue:FuseGemmEpiloguePass",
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


def canonical(name: str) -> str:
    return name.replace("_", "-")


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


def _coerced(value: Any, wanted: Any) -> Any:
    """A value as a pipeline or a plan gives it, in the type of an option. Raises ValueError if it has none."""
    origin, arguments = get_origin(wanted) or wanted, get_args(wanted)
    if origin in (Union, types.UnionType):
        if types.NoneType in arguments and value in (None, ()):
            return None
        for option in arguments:
            try:
                return _coerced(value, option)
            except ValueError:
                continue
        raise ValueError
    if origin in (tuple, list):
        items = value if isinstance(value, list | tuple) else sorted(value) if isinstance(value, Set) else [value]
        return origin(_coerced(item, arguments[0]) if arguments else item for item in items)
    if isinstance(value, tuple) and len(value) < 2:
        value = value[0] if value else wanted is bool or None
    if wanted is float and isinstance(value, int | str) and not isinstance(value, bool):
        return float(value)
    if wanted is int and isinstance(value, float | str) and float(value).is_integer():
        return int(float(value))
    if isinstance(origin, type) and (not isinstance(value, origin) or isinstance(value, bool) and origin is int):
        raise ValueError
    return value


def new_pass(name: str, pass_attrs: Mapping[str, Any] = {}) -> ModulePass:
    """A pass by name, with its options."""
    cls = find_pass(name)
    if cls is None:
        spelled = (known.replace("-", "_") if "_" in name else known for known in pass_names())
        raise PirkitError(f"there is no pass {name!r}{suggest(name, spelled) or '; --list-passes shows them'}")
    return configured(cls, name, pass_attrs)


def configured(cls: type[ModulePass], name: str, pass_attrs: Mapping[str, Any]) -> ModulePass:
    fields = {field.name: field for field in dataclasses.fields(cls) if field.init and field.name != "name"}
    hints, options = get_type_hints(cls) if fields else {}, {}
    for key, value in pass_attrs.items():
        option = key.replace("-", "_")
        if option not in fields:
            known = suggest(option, fields) or f"; it has {', '.join(fields) or 'none'}"
            raise PirkitError(f"pass {name} has no option {key!r}{known}")
        try:
            options[option] = _coerced(value, hints[option])
        except (ValueError, OverflowError):
            shown = value[0] if isinstance(value, tuple) and len(value) == 1 else value
            wanted = hints[option].__name__ if isinstance(hints[option], type) else hints[option]
            raise PirkitError(f"option {key} of pass {name} must be {wanted}, not {shown!r}") from None
    if missing := sorted(cls.required_fields() - set(options)):
        raise PirkitError(f"pass {name} needs option {missing[0]}")
    return cls(**options)


def parse_passes(pipeline: str) -> list[ModulePass]:
    """From xDSL's pipeline syntax: `a,b{option=1 other=2,3}`."""
    try:
        specs = list(parse_pipeline(pipeline.strip().replace(", ", ",")))
    except ArgSpecParseError as error:
        raise PirkitError(f"cannot read the pipeline: {str(error).strip()}") from None
    return [new_pass(spec.name, spec.parameters) for spec in specs]
