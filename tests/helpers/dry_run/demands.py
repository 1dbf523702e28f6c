"""What Paddle's GPU kernels insist on beyond their InferMeta, from Paddle's source. It shares nothing with pirkit's."""

import re

HALF, WHOLE = ["float16", "bfloat16"], ["float32", "float64"]
FLOATS, NO_BFLOAT = HALF + WHOLE, ["float16", *WHOLE]

GPU_ONLY = {
    "c_softmax_with_cross_entropy": FLOATS,
    "c_softmax_with_multi_label_cross_entropy": FLOATS,
    "fc": NO_BFLOAT,
    "flash_attn": HALF,
    "fused_attention": NO_BFLOAT,
    "fused_batch_norm_act": NO_BFLOAT,
    "fused_bias_act": [*HALF, "float32"],
    "fused_bias_dropout_residual_layer_norm": NO_BFLOAT,
    "fused_bias_residual_layernorm": [*HALF, "float32"],
    "fused_bn_add_activation": ["float16"],
    "fused_conv2d_add_act": NO_BFLOAT,
    "fused_dot_product_attention": HALF,
    "fused_dropout_add": FLOATS,
    "fused_elemwise_add_activation": NO_BFLOAT,
    "fused_embedding_eltwise_layernorm": ["float16", "float32"],
    "fused_feedforward": NO_BFLOAT,
    "fused_gemm_epilogue": FLOATS,
    "fused_rms_norm_quant": [*HALF, "float32"],
    "fused_rotary_position_embedding": FLOATS,
    "fused_scale_bias_add_relu": ["float16"],
    "fused_scale_bias_relu_conv_bn": ["float16"],
    "multihead_matmul": ["float16", "float32"],
    "rms_norm": FLOATS,
    "skip_layernorm": ["float16", "float32"],
}
"""Kernels that the CPU lacks, or has in other dtypes. A grad kernel has its forward kernel's."""
COLLECTIVES = ["all_gather", "all_reduce", "all_to_all", "broadcast", "reduce_scatter"]
TRANSFERS = ["recv_v2", "send_v2"]
NCCL = [*FLOATS, "int8", "int32", "int64"]

_ATTENTION = "qkv_out transpose_out_2 qk_out qktv_out softmax_out attn_dropout_out fmha_out out_linear_out"
_NORM = "out mean_out variance_out saved_mean saved_variance reserve_space"
NEVER_NULL = {
    "flash_attn": "softmax_lse seed_offset",
    "fused_attention": f"{_ATTENTION} attn_dropout_mask_out dropout_mask_out",
    "fused_attention_grad": "x_grad qktv_out_grad transpose_out_2_grad qk_out_grad softmax_out_grad fmha_out_grad "
    "out_linear_out_grad",
    "fused_batch_norm_act": _NORM,
    "fused_bn_add_activation": _NORM,
    "fused_dot_product_attention": "softmax_out rng_state",
    "fused_dot_product_attention_grad": "q_grad k_grad v_grad",
    "fused_feedforward": "dropout1_mask dropout2_mask linear1_out dropout1_out dropout2_out",
    "fused_feedforward_grad": "dropout1_mask dropout2_mask x_grad linear1_weight_grad linear2_weight_grad",
    "fused_scale_bias_relu_conv_bn": "out_running_mean out_running_var saved_mean saved_var eq_scale eq_bias",
}
"""Operands and results that the kernel reaches for without looking."""
_STAYS_FLOAT32 = re.compile(
    r"ln.*|bn_.*|input_running.*|mean|variance|saved_.*|inv_?var|norm_(weight|bias)|softmax_lse|reserve_space|.*mask_out|.*\d_mask"
)
_ONE_DTYPE = {"matmul", "bmm", "conv2d", "depthwise_conv2d", "relu", "gelu", *GPU_ONLY}


def kernel_name(op):
    return op.name().removeprefix("pd_op.").rstrip("_")


def dtype_name(value):
    return value.dtype.name.lower()


def every_op(block):
    return [found for op in block.ops for found in (op, *(x for inner in op.blocks() for x in every_op(inner)))]


def _present(names, values):
    return {name: value for name, value in zip(names, values) if value.initialized()}


def _of_dtypes(name, operands):
    family = name.removesuffix("_grad")
    tensors = {key: dtype_name(x) for key, x in operands.items() if x.is_dense_tensor_type()}
    floats = {key: dtype for key, dtype in tensors.items() if dtype in FLOATS}
    statistics = {
        key
        for key in floats
        if _STAYS_FLOAT32.fullmatch(key)
        or (key in ("scale", "bias") and name.startswith(("fused_batch_norm", "fused_bn")))
    }
    if family == "fused_dot_product_attention":
        statistics.add("softmax_out")
    main = {dtype for key, dtype in floats.items() if key not in statistics}
    if family in _ONE_DTYPE and len(main) > 1:
        yield f"its operands are of several dtypes: {floats}"
    if family in GPU_ONLY and not main <= set(GPU_ONLY[family]):
        yield f"no kernel for {main}"
    for key in statistics & floats.keys() if family in GPU_ONLY else ():
        if re.fullmatch(r"(ln.*_)?(scale|bias)(_2)?|bn_.*", key) and floats[key] in HALF:
            yield f"{key} must be float32"


def _of_op(op, name):
    attributes = op.attrs()
    operands = _present(op.get_input_names(), op.operands_source())
    results = _present(op.get_output_names(), op.results())
    yield from _of_dtypes(name, operands)
    yield from (f"{key} is null" for key in NEVER_NULL.get(name, "").split() if key not in operands | results)
    if name in ("flash_attn", "fused_dot_product_attention") and operands["q"].shape[3] % 8:
        yield "the head size is no multiple of 8"
    if name == "flash_attn" and "attn_mask" in operands and (operands["attn_mask"].ndim < 4 or attributes["causal"]):
        yield "a mask needs four dimensions, and no causal"
    if name in ("fused_attention", "fused_feedforward") and not attributes["pre_layer_norm"]:
        yield from ["a norm at the end needs the residual"] * (not attributes["add_residual"])
    if name == "fused_gemm_epilogue" and attributes["activation"] == "relu" and "reserve_space" in results:
        yield "relu's reserve_space is a mask of bits"
    if attributes.get("activation_grad") == "relu_grad":
        yield "relu_grad reads a mask of bits"
    if name == "merged_momentum":
        yield "the executor does not run it in place"


def unmet(program):
    """A line for each demand that the program does not meet."""
    on_host = set()
    for op in every_op(program.global_block()):
        name, sources = kernel_name(op), [x for x in op.operands_source() if x.initialized()]
        is_from_host = bool(sources) and all(x.id in on_host for x in sources)
        if name in COLLECTIVES + TRANSFERS:
            yield from [f"{name}: its operand is on the host"] * is_from_host
            yield from [f"{name}: ring 0 is the group of all ranks"] * (op.attrs()["ring_id"] == 0)
            continue
        place = str(op.attrs().get("place", ""))
        if (
            name in ("shape", "shape64")
            or "cpu" in place
            or (is_from_host and name != "full_with_tensor" and not place)
        ):
            on_host.update(x.id for x in op.results())
        if op.name().startswith("pd_op.") and name.removesuffix("_grad") in {*_ONE_DTYPE, "merged_momentum"}:
            yield from (f"{name}: {fault}" for fault in _of_op(op, name))
