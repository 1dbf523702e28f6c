"""Element-wise ops."""

import numpy as np
from support import floats

from samples import between, bools, ints, sample

X, Y = 2 * floats(5, 3), floats(5, 3, seed=1)
STEPS = np.arange(-8, 7, dtype="float32").reshape(5, 3) / 2
"""Zero, halves and whole numbers: where functions have their kinks."""
POSITIVE, UNIT, WHOLE = between(0.1, 4, 5, 3), between(-0.95, 0.95, 5, 3), ints(5, 3, below=19) - 9

SAMPLES = {
    name: [sample(x)]
    for names, x in {
        "square exp expm1 sin cos tanh erf atan sinh cosh asinh conj assign sigmoid silu swish logsigmoid": X,
        "softsign tanh_shrink": X,
        "abs sign floor ceil trunc relu relu6": STEPS,
        "hardswish": 2 * X,
        "sqrt rsqrt reciprocal log log2 log10 log1p": POSITIVE,
        "tan asin acos atanh erfinv": UNIT,
        "acosh": POSITIVE + 1,
        "lgamma digamma": np.concatenate([POSITIVE * 5, STEPS[:2] + 0.2]),
        "logical_not": bools(5, 3),
        "bitwise_not": WHOLE,
    }.items()
    for name in names.split()
}
SAMPLES |= {
    "round": [sample(STEPS), sample(X, decimals=1)],
    "gelu": [sample(X), sample(X, approximate=True)],
    "hardsigmoid": [sample(X, slope=0.3, offset=0.4)],
    "leaky_relu": [sample(STEPS, negative_slope=0.1)],
    "elu": [sample(STEPS, alpha=0.7)],
    "celu": [sample(STEPS, alpha=0.7)],
    "selu": [sample(STEPS)],
    "mish": [sample(X, **{"lambda": 2.0})],
    "hardtanh": [sample(STEPS, t_min=-1, t_max=2)],
    "hardshrink": [sample(STEPS, threshold=1)],
    "softshrink": [sample(STEPS, threshold=1)],
    "thresholded_relu": [sample(STEPS, threshold=1, value=-2)],
    "stanh": [sample(X)],
    "softplus": [sample(X, beta=2, threshold=3)],
    "logit": [sample(between(0, 1, 5, 3), eps=0.2)],
    "pow": [sample(POSITIVE, y=2.5)],
    "clip": [sample(X, min=-1, max=0.5)],
    "scale": [sample(X, scale=3), sample(X, scale=3, bias=1, bias_after_scale=False)],
    "cast": [sample(X, dtype="float64"), sample(X, dtype="int32")],
    "fill": [sample(X, value=3)],
    "fill_grad": [sample(X, value=3)],
    "where": [sample(bools(5, 3), X, Y)],
    "add_n": [sample([X, Y, POSITIVE])],
    "swiglu": [sample(X, Y), sample(floats(5, 3, 4))],
    "label_smooth": [sample(POSITIVE, epsilon=0.2), sample(POSITIVE, between(0, 1, 1, 3), epsilon=0.2)],
}

_PAIRS = [sample(floats(2, 5, 1), floats(5, 3, seed=1))]
_TIES = sample(STEPS, np.abs(STEPS) - 1)
SAMPLES |= dict.fromkeys(["add", "subtract", "multiply", "divide"], _PAIRS)
SAMPLES |= dict.fromkeys(["maximum", "minimum", "fmax", "fmin", "heaviside"], [sample(STEPS, Y[:1]), _TIES])
SAMPLES |= dict.fromkeys(["equal", "not_equal", "less_than", "less_equal", "greater_than", "greater_equal"], [_TIES])
SAMPLES |= dict.fromkeys(["logical_and", "logical_or", "logical_xor"], [sample(bools(5, 3), bools(3))])
SAMPLES |= dict.fromkeys(["bitwise_and", "bitwise_or", "bitwise_xor"], [sample(WHOLE, ints(3, below=9))])
SAMPLES |= dict.fromkeys(
    ["remainder", "floor_divide", "trunc_divide"], [sample(X, Y), sample(WHOLE, np.array([2, -3, 4]))]
)
SAMPLES["elementwise_pow"] = [sample(POSITIVE, Y[0]), sample(WHOLE, np.array([0, 2, 3]))]
