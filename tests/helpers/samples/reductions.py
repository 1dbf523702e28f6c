"""Reductions, scans and orderings."""

import math

import numpy as np
from support import floats

from samples import bools, ints, sample

X = floats(5, 3, 4)
TIES = ints(5, 3, 4, below=4).astype("float32") - 1

SAMPLES = {
    **dict.fromkeys(["sum", "mean"], [sample(X, axis=[0, -1]), sample(X, axis=[1], keepdim=True), sample(X)]),
    **dict.fromkeys(["max", "min"], [sample(X, axis=[0, -1]), sample(X, axis=[1], keepdim=True)]),
    **dict.fromkeys(["amax", "amin"], [sample(TIES, axis=[0, -1]), sample(TIES, axis=[1], keepdim=True), sample(X)]),
    **dict.fromkeys(["all", "any"], [sample(bools(5, 3, 2), axis=[1]), sample(TIES, axis=[0], keepdim=True)]),
    "prod": [sample(X, axis=[0, 2]), sample(X, axis=[1], keepdim=True), sample(X[0], reduce_all=True)],
    "mean_all": [sample(X)],
    "squared_l2_norm": [sample(X)],
    "frobenius_norm": [sample(X, axis=[1, 2]), sample(X, axis=[0, 1], keep_dim=True)],
    "logsumexp": [sample(X * 30, axis=[0, -1]), sample(X, axis=[1], keepdim=True), sample(X, reduce_all=True)],
    "p_norm": [
        sample(X, porder=2, axis=0),
        sample(X, porder=3, axis=1, keepdim=True, asvector=True),
        sample(X, porder=1, axis=-1, keepdim=True),
        sample(TIES, porder=0, axis=1),
        sample(X, porder=math.inf, axis=0),
        sample(X, porder=-math.inf, axis=1),
    ],
    **dict.fromkeys(["softmax", "log_softmax"], [sample(X, axis=0), sample(X)]),
    **dict.fromkeys(
        ["argmax", "argmin"],
        [sample(TIES, axis=0), sample(X, axis=-2, keepdims=True, dtype="int32"), sample(TIES, flatten=True)],
    ),
    "cumsum": [sample(X, axis=1, exclusive=True, reverse=True), sample(X, axis=0, flatten=True)],
    **dict.fromkeys(["cummax", "cummin"], [sample(TIES, axis=0), sample(X, dtype="int32")]),
    "argsort": [sample(X, axis=1), sample(TIES, axis=0, descending=True, stable=True)],
    "topk": [sample(X, k=2, axis=1), sample(X, k=3, axis=0, largest=False)],
    "nonzero": [sample(TIES)],
    "unique": [
        sample(TIES, return_index=True, return_inverse=True, return_counts=True, is_sorted=True),
        sample(ints(7, 2, below=2), return_inverse=True, return_counts=True, axis=[0], dtype="int32", is_sorted=True),
        sample(np.array([3, 1, 3, 2]), return_inverse=True),
    ],
}
