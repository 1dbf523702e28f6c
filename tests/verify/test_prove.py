"""`prove` refutes the rewrites that are right on ordinary data alone, and lets the right ones pass."""

import pytest
from pirkit.drr import ANY, attribute, pattern, tensor
from pirkit.runtime import Disproved, prove
from pirkit.verify.patterns.proof import DiffersOnIntegers

ROWS, POSITIVE = tensor("... n"), tensor("... n", positive=True)


def one_dtype(dst, mask, like):
    return dst.cast(mask, dtype=dst.compute(lambda like: like.dtype, like))


WRONG = {
    "relu6 is relu": lambda s, d, x=ROWS: {s.relu6(x): d.relu(x)},
    "a wide clip does nothing": lambda s, d, x=ROWS: {s.clip(x, min=-1e6, max=1e6): x},
    "a clip ends a little later": lambda s, d, x=ROWS: {s.clip(x, min=0, max=70): d.clip(x, min=0, max=71)},
    "softmax needs no shift": lambda s, d, x=ROWS: {s.softmax(x): d.exp(x) / d.sum(d.exp(x), axis=[-1], keepdim=True)},
    "softplus by its formula": lambda s, d, x=ROWS: {s.softplus(x): d.log1p(d.exp(x))},
    "log of softmax": lambda s, d, x=ROWS: {s.log_softmax(x): d.log(d.softmax(x))},
    "abs through a square": lambda s, d, x=ROWS: {s.abs(x): d.sqrt(x * x)},
    ">= is >": lambda s, d, x=ROWS, y=ROWS: {s.greater_equal(x, y): d.greater_than(x, y)},
    "a threshold is inclusive": lambda s, d, x=ROWS: {
        s.thresholded_relu(x, threshold=0.3): d.where(d.greater_equal(x, x * 0 + 0.3), x, d.full_like(x, value=0))
    },
    "log1p by its formula": lambda s, d, x=POSITIVE: {s.log1p(x): d.log(x + 1)},
    "expm1 by its formula": lambda s, d, x=ROWS: {s.expm1(x): d.exp(x) - 1},
    "another epsilon": lambda s, d, x=tensor("b n"): {s.layer_norm(x)[0]: d.layer_norm(x, epsilon=1e-6)[0]},
    "an epsilon is dropped": lambda s, d, x=POSITIVE: {s.rsqrt(x + 1e-12): d.rsqrt(x)},
    "x / x is 1": lambda s, d, x=ROWS: {x / x: d.full_like(x, value=1)},
    "x - x is 0": lambda s, d, x=ROWS: {x - x: d.full_like(x, value=0)},
    "x * 0 is 0": lambda s, d, x=ROWS: {x * 0.0: d.full_like(x, value=0)},
    "sign by division": lambda s, d, x=ROWS: {s.sign(x): x / d.abs(x)},
    "exp undoes log": lambda s, d, x=ROWS: {s.exp(s.log(x)): x},
    "round is floor of a half more": lambda s, d, x=ROWS: {s.round(x): d.floor(x + 0.5)},
    "a product selects": lambda s, d, x=ROWS, y=ROWS: {
        s.where(s.greater_than(x, y), x, y): one_dtype(d, d.greater_than(x, y), x) * (x - y) + y
    },
    "any slope is the default": lambda s, d, x=ROWS: {s.leaky_relu(x, negative_slope=ANY): d.maximum(x, x * 0.02)},
    "every slope is below 1": lambda s, d, x=ROWS, k=attribute(0.1): {
        s.leaky_relu(x, negative_slope=k): d.maximum(x, x * k)
    },
    "any axis is the last": lambda s, d, x=ROWS: {s.exp(s.log_softmax(x, axis=ANY)): d.softmax(x)},
    "any gelu is exact": lambda s, d, x=ROWS: {s.gelu(s.assign(x), approximate=ANY): d.gelu(x)},
    "any cast can be undone": lambda s, d, x=ROWS: {s.cast(s.cast(x, dtype=ANY), dtype="float32"): x},
    "any transposes cancel": lambda s, d, x=tensor("n n n"): {s.transpose(s.transpose(x, perm=ANY), perm=ANY): x},
    "any dropout is idle in a test": lambda s, d, x=ROWS: {s.dropout(x, p=ANY, is_test=True, mode=ANY)[0]: x},
    "any bias comes after": lambda s, d, x=ROWS: {s.scale(x, scale=2, bias=1, bias_after_scale=ANY): x + x + 1},
    "a size is never dynamic": lambda s, d, x=tensor("b n"): {s.mean(x, axis=[1]): d.sum(x, axis=[1]) / s.size("n")},
    "nothing broadcasts": lambda s, d, x=tensor(), y=tensor(): {s.sum(x + y): d.sum(x) + d.sum(y)},
    "a list is a pair": lambda s, d, xs=tensor("n", many=True): {s.add_n(xs): d.compute(lambda xs: xs[0] + xs[-1], xs)},
}
RIGHT = {
    "swiglu": lambda s, d, x=ROWS, y=ROWS: {s.silu(x) * y: d.swiglu(x, y)},
    "scales merge": lambda s, d, x=ROWS: {x * 2.0 * 3.0: x * 6.0},
    "relu as a maximum": lambda s, d, x=ROWS: {s.maximum(x, s.constant(0.0)): d.relu(x)},
    "sigmoid by tanh": lambda s, d, x=ROWS: {s.sigmoid(x): d.tanh(x * 0.5) * 0.5 + 0.5},
    "log1p is more exact": lambda s, d, x=POSITIVE: {s.log(x + 1.0): d.log1p(x)},
    "log_softmax is more exact": lambda s, d, x=ROWS: {s.log(s.softmax(x)): d.log_softmax(x)},
    "a square": lambda s, d, x=ROWS: {x**2: x * x},
    "a scale moves": lambda s, d, x=tensor("m k"), w=tensor("k n"): {(x @ w) * 0.3: x @ (w * 0.3)},
    "linear": lambda s, d, x=tensor("m k"), w=tensor("k n"), b=tensor("n"): {
        x @ w + b: d.fused_gemm_epilogue(x, w, b)[0]
    },
    "any gelu stays": lambda s, d, x=ROWS, a=attribute(): {
        s.gelu(s.assign(x), approximate=a): d.gelu(x, approximate=a)
    },
}
SEEDS = [0, *(pytest.param(seed, marks=pytest.mark.sweep) for seed in range(1, 10))]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("name", WRONG)
def test_a_classic_mistake_is_refuted(name, seed):
    with pytest.raises(Disproved, match=r"changes out\d"):
        prove(pattern(WRONG[name]), seed=seed)


@pytest.mark.filterwarnings("ignore::pirkit.verify.patterns.proof.DiffersOnIntegers")
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("name", RIGHT)
def test_a_right_pattern_holds(name, seed):
    assert prove(pattern(RIGHT[name]), seed=seed).instances == 20


def test_a_pattern_for_floats_that_also_fires_on_integers_gets_a_warning():
    with pytest.warns(DiffersOnIntegers, match="dtype = int32"):
        prove(pattern(RIGHT["sigmoid by tanh"]))
    with pytest.raises(Disproved):
        prove(pattern(RIGHT["sigmoid by tanh"]), dtype="int32")


def test_a_counterexample_is_small_and_names_its_edge_case():
    with pytest.raises(Disproved) as caught:
        prove(pattern(WRONG["x / x is 1"]))
    assert str(caught.value).splitlines()[-4:] == [
        "x = [0.0]",
        "out0 before: [nan]",
        "out0 after:  [1.0]",
        'If that is meant, say so in the pattern: src.differs_on("zero", "why").',
    ]


def test_only_the_declared_edge_case_is_excused():
    def cancelled(case):
        @pattern
        def subject(src, dst, x=ROWS):
            src.differs_on(case, "a test")
            return {x - x: dst.full_like(x, value=0)}

        return subject

    assert prove(cancelled("infinite")).instances == 20
    with pytest.raises(Disproved, match="on infinite values"):
        prove(cancelled("zero"))
