"""Training-mode batch norm fused with what surrounds it. Paddle's forms of these ops take channels last."""

from typing import Any

from ...define.definition import composite, pd
from ...define.kinds import Float, Ints, Long, Own, Tensor
from ...define.targets import NO_BFLOAT16, runs_on
from ...errors import require
from ..common.bodies import as_dtype, narrow, widen
from ..nn.normalization import per_channel

Layout = Own[str]
_RESULTS = "out mean_out variance_out saved_mean saved_variance reserve_space"
_RUNNING = {"overwrites": {"mean_out": "mean", "variance_out": "variance"}, "in_place": True}


def _relu(x: Tensor, act_type: str) -> Tensor:
    require(act_type == "relu", f"there is no act_type {act_type!r}")
    return pd.relu(x)


def _norm_gradient(
    x: Tensor, scale: Tensor, bias: Tensor, mean: Tensor, inverse: Tensor, incoming: Tensor, data_format: str
) -> Any:
    return pd.batch_norm_grad(x, scale, bias, None, None, mean, inverse, None, incoming, data_format=data_format)


@composite(fused=True, results=_RESULTS, **_RUNNING)
def fused_batch_norm_act(
    x: Float,
    scale: Float,
    bias: Float,
    mean: Float,
    variance: Float,
    *,
    momentum: float = 0.9,
    epsilon: float = 1e-5,
    act_type: str = "relu",
    data_format: Layout = "NHWC",
) -> tuple[Tensor, ...]:
    out, *rest = pd.batch_norm(
        x, mean, variance, scale, bias, momentum=momentum, epsilon=epsilon, data_format=data_format
    )
    return _relu(out, act_type), *rest


@fused_batch_norm_act.grad("x scale bias")
def _(
    x: Float,
    scale: Float,
    bias: Float,
    out: Float,
    saved_mean: Float,
    saved_variance: Float,
    reserve_space: Tensor | None,
    out_grad: Float,
    *,
    momentum: float = 0.9,
    epsilon: float = 1e-5,
    act_type: str = "relu",
    data_format: Layout = "NHWC",
) -> tuple[Tensor, ...]:
    return _norm_gradient(x, scale, bias, saved_mean, saved_variance, pd.relu_grad(out, out_grad), data_format)


@composite(fused=True, results=_RESULTS, **_RUNNING)
def fused_bn_add_activation(
    x: Float,
    z: Float,
    scale: Float,
    bias: Float,
    mean: Float,
    variance: Float,
    *,
    momentum: float = 0.9,
    epsilon: float = 1e-5,
    act_type: str = "relu",
    data_format: Layout = "NHWC",
) -> tuple[Tensor, ...]:
    out, *rest = pd.batch_norm(
        x, mean, variance, scale, bias, momentum=momentum, epsilon=epsilon, data_format=data_format
    )
    return _relu(pd.add_n([out, z]), act_type), *rest


@fused_bn_add_activation.grad("x z scale bias")
def _(
    x: Float,
    scale: Float,
    bias: Float,
    out: Float,
    saved_mean: Float,
    saved_variance: Float,
    reserve_space: Tensor | None,
    out_grad: Float,
    *,
    momentum: float = 0.9,
    epsilon: float = 1e-5,
    act_type: str = "relu",
    data_format: Layout = "NHWC",
) -> tuple[Tensor, ...]:
    incoming = pd.relu_grad(out, out_grad)
    x_grad, *rest = _norm_gradient(x, scale, bias, saved_mean, saved_variance, incoming, data_format)
    return x_grad, incoming, *rest


def _affine(x: Tensor, scale: Tensor, bias: Tensor, data_format: str) -> Tensor:
    require(scale is not None and bias is not None, "a scale and a bias are missing")
    return narrow(widen(x) * per_channel(scale, x, data_format) + per_channel(bias, x, data_format), x)


@composite(fused=True, results="out out_running_mean out_running_var saved_mean saved_var eq_scale eq_bias")
def fused_scale_bias_relu_conv_bn(
    x: Float,
    w: Float,
    scale: Float | None,
    bias: Float | None,
    bn_scale: Float,
    bn_bias: Float,
    input_running_mean: Float,
    input_running_var: Float,
    *,
    paddings: Ints = (0, 0),
    dilations: Ints = (1, 1),
    strides: Ints = (1, 1),
    padding_algorithm: str = "EXPLICIT",
    groups: int = 1,
    data_format: str = "NHWC",
    momentum: float = 0.9,
    epsilon: float = 1e-5,
    fuse_prologue: bool = False,
    exhaustive_search: bool = False,
    accumulation_count: Long = 0,
) -> tuple[Tensor, ...]:
    """`out` is the raw convolution; its batch norm is `out * eq_scale + eq_bias`, left to the next op."""
    x = pd.relu(_affine(x, scale, bias, data_format)) if fuse_prologue else x
    window = {"paddings": paddings, "dilations": dilations, "strides": strides, "padding_algorithm": padding_algorithm}
    out = pd.conv2d(x, w, **window, groups=groups, data_format=data_format)
    _, mean, variance, centre, inverse, _ = pd.batch_norm(
        out, input_running_mean, input_running_var, momentum=momentum, epsilon=epsilon, data_format=data_format
    )
    eq_scale = inverse * widen(bn_scale)
    return out, mean, variance, centre, inverse, eq_scale, widen(bn_bias) - centre * eq_scale


@composite(fused=True)
def fused_scale_bias_add_relu(
    x1: Float,
    scale1: Float,
    bias1: Float,
    x2: Float,
    scale2: Float | None = None,
    bias2: Float | None = None,
    *,
    fuse_dual: bool = False,
    exhaustive_search: bool = False,
    data_format: Layout = "NHWC",
) -> Tensor:
    shortcut = _affine(x2, scale2, bias2, data_format) if fuse_dual else x2
    return pd.relu(pd.add_n([_affine(x1, scale1, bias1, data_format), shortcut]))


@composite(
    fused=True,
    results="grad_weight grad_bn1_input grad_bn1_gamma grad_bn1_beta grad_bn2_input grad_bn2_gamma grad_bn2_beta",
)
def fused_dconv_drelu_dbn(
    grad_output: Float,
    weight: Float,
    grad_output_add: Float | None,
    residual_input: Float | None,
    bn1_eqscale: Float | None,
    bn1_eqbias: Float | None,
    conv_input: Float | None,
    bn1_mean: Float,
    bn1_inv_std: Float,
    bn1_gamma: Float,
    bn1_beta: Float,
    bn1_input: Float,
    bn2_mean: Float | None = None,
    bn2_inv_std: Float | None = None,
    bn2_gamma: Float | None = None,
    bn2_beta: Float | None = None,
    bn2_input: Float | None = None,
    *,
    paddings: Ints = (0, 0),
    dilations: Ints = (1, 1),
    strides: Ints = (1, 1),
    padding_algorithm: str = "EXPLICIT",
    groups: int = 1,
    data_format: str = "NHWC",
    fuse_shortcut: bool = False,
    fuse_dual: bool = False,
    fuse_add: bool = False,
    exhaustive_search: bool = False,
) -> tuple[Tensor, ...]:
    """Back through a convolution, and the relu and batch norms before it. A shortcut's gradient is `grad_bn2_input`."""
    active = (
        conv_input if fuse_shortcut or fuse_dual else pd.relu(_affine(bn1_input, bn1_eqscale, bn1_eqbias, data_format))
    )
    window = {"paddings": paddings, "dilations": dilations, "strides": strides, "padding_algorithm": padding_algorithm}
    incoming, grad_weight = pd.conv2d_grad(
        active, weight, grad_output, **window, groups=groups, data_format=data_format
    )
    incoming = pd.relu_grad(active, pd.add_n([incoming, grad_output_add]) if fuse_add else incoming)
    first = _norm_gradient(bn1_input, bn1_gamma, bn1_beta, bn1_mean, bn1_inv_std, incoming, data_format)
    if fuse_dual:
        return (
            grad_weight,
            *first,
            *_norm_gradient(bn2_input, bn2_gamma, bn2_beta, bn2_mean, bn2_inv_std, incoming, data_format),
        )
    return grad_weight, *first, incoming if fuse_shortcut else None, None, None


def _require_image(x: Tensor) -> None:
    require(x.ndim == 4 and x.shape[3] % 4 == 0, "cuDNN takes four dimensions, and channels that 4 divides")


for _op, _dtypes in ((fused_batch_norm_act, NO_BFLOAT16), (fused_bn_add_activation, "float16")):
    _STATISTICS = "scale bias mean variance saved_mean saved_variance"
    _kernel = runs_on(_op, gpu=_dtypes, wide=_STATISTICS, private="reserve_space")
    _kernel.condition(_require_image)
    _kernel.needs(lambda: _RESULTS)
    _grad_kernel = _kernel.of_grad()
    _grad_kernel.needs(lambda: "x_grad z_grad scale_grad bias_grad")
    _grad_kernel.reads(lambda reserve_space: None)


def _require_channels_last(*, data_format: str) -> None:
    require(data_format == "NHWC", "the kernel takes channels last")


_IN_CUDNN: dict[str, Any] = {"gpu": "float16", "cudnn_frontend": True}
_CONVOLUTION = runs_on(
    fused_scale_bias_relu_conv_bn,
    **_IN_CUDNN,
    wide="bn_scale bn_bias input_running_mean input_running_var",
    narrow="eq_scale eq_bias",
)
_CONVOLUTION.condition(_require_channels_last)
_CONVOLUTION.needs(lambda: " ".join(spec.name for spec in fused_scale_bias_relu_conv_bn.results))
_SHORTCUT = runs_on(fused_scale_bias_add_relu, **_IN_CUDNN)


def _respell_narrowed(names: str) -> Any:
    """These kernels take the norm before them, as a scale and a bias, in 16 bits."""

    def respell(given: Any, op: Any) -> Any:
        values = dict(vars(given))
        dtype = values[op.operands[0].name].dtype
        return op(**values | {name: values[name] and as_dtype(values[name], dtype) for name in names.split()})

    return respell


_CONVOLUTION.respell(_respell_narrowed("scale bias"))
_SHORTCUT.respell(_respell_narrowed("scale1 bias1 scale2 bias2"))
