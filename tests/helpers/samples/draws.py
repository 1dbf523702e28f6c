"""Random ops, whose numbers must not depend on the split."""

from support import floats

from samples import between, sample

X, Q = floats(5, 3), floats(3, 5, 4, 2)

SAMPLES = {
    "uniform": [sample(shape=[5, 3], key=1)],
    "gaussian": [sample(shape=[5, 3], key=1)],
    "bernoulli": [sample(between(0, 1, 5, 3), key=1)],
    "poisson": [sample(between(0, 9, 5, 3), key=1)],
    "dropout": [sample(X, key=1), sample(X, p=0.3, is_test=True)],
    "fused_dropout_add": [sample(X, -X, key=1), sample(X, -X, is_test=True, mode="downscale_in_infer")],
    "flash_attn": [sample(Q, -Q, 2 * Q, dropout=0.4, key=1)],
}
