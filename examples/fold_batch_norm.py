"""Fold a batch norm into the convolution before it. Give this file to `pirkit-opt --load`."""

from pirkit.drr import ANY, attribute, pattern, tensor


@pattern
def fold_batch_norm(src, dst, x=tensor("n i _ _"), w=tensor("c i _ _", weight=True), epsilon=attribute(1e-5)):
    mean, gamma, beta = (src.tensor(name, "c", weight=True) for name in ("mean", "gamma", "beta"))
    variance = src.tensor("variance", "c", weight=True, positive=True)
    window = {"strides": attribute(), "paddings": attribute()}
    conv = src.conv2d(x, w, **window)
    out = src.batch_norm(conv, mean, variance, gamma, beta, is_test=True, use_global_stats=ANY, epsilon=epsilon)[0]

    factor = gamma * dst.rsqrt(variance + epsilon)
    folded = dst.conv2d(x, w * dst.reshape(factor, shape=[-1, 1, 1, 1]), **window)
    return {out: folded + dst.reshape(beta - mean * factor, shape=[-1, 1, 1])}
