"""Ops that make, move, pick or write elements."""

import numpy as np
from support import floats

from samples import bools, ints, sample

X, Y = floats(5, 3, 4), floats(5, 3, 4, seed=1)
ROWS = np.array([3, 0, 3, 1, 4, 0, 2])
ALONG = ints(5, 6, 4, below=3)

SAMPLES = {
    "full": [sample(shape=[5, 3], value=2)],
    "full_with_tensor": [sample(floats(1), shape=[5, 3])],
    "full_like": [sample(X, value=2, dtype="int32")],
    "full_int_array": [sample(value=[3, 1, 2])],
    "assign_value": [sample(shape=[2, 2], dtype="float32", values=[1, 2, 3, 4])],
    "arange": [sample(start=1, end=12, step=2, dtype="int64")],
    "one_hot": [sample(ints(5, 3, below=4), num_classes=4)],
    "shape": [sample(X)],
    "shape64": [sample(X)],
    "reshape": [sample(floats(4, 6, 5), shape=[24, 5]), sample(floats(5, 12), shape=[0, 6, -1])],
    "flatten": [sample(floats(5, 4, 3), start_axis=1, stop_axis=2)],
    "squeeze": [sample(floats(3, 1, 2, 1)), sample(floats(3, 1, 2), axis=[1, 2])],
    "unsqueeze": [sample(floats(5, 3), axis=[2, 0])],
    "transpose": [sample(X, perm=[2, 0, 1])],
    "tile": [sample(X, repeat_times=[2, 1, 3, 1])],
    "expand": [sample(floats(5, 1), shape=[2, -1, 3])],
    "expand_as": [sample(floats(3, 1), X, target_shape=[5, 3, 4]), sample(floats(3, 1), target_shape=[5, 3, 4])],
    "concat": [sample([X, floats(5, 2, 4)], axis=1)],
    "stack": [sample([X, Y], axis=-2)],
    "split": [sample(X, sections=[2, -1], axis=0)],
    "split_with_num": [sample(X, num=2, axis=2)],
    "unbind": [sample(X, axis=1)],
    "slice": [
        sample(X, axes=[0, 2], starts=[1, -1], ends=[4, 4], infer_flags=[1, 1], decrease_axis=[2]),
        sample(X, axes=[0, 1], starts=[0, 1], ends=[5, 9], infer_flags=[1, 1]),
    ],
    "strided_slice": [
        sample(X, axes=[0, 2], starts=[1, 3], ends=[9, 0], strides=[2, -1]),
        sample(X, axes=[0, 1], starts=[-1, 0], ends=[-6, 3], strides=[-2, 1]),
        sample(floats(3, 6), axes=[1], starts=[1], ends=[9], strides=[2]),
    ],
    "triu": [sample(X, diagonal=1)],
    "tril": [sample(X, diagonal=-1)],
    "pad": [sample(X, paddings=[0, 0, 1, 2, 0, 0], pad_value=1.5)],
    "roll": [sample(X, shifts=[1, -2], axis=[0, -1]), sample(X, shifts=[7])],
    "embedding": [sample(ints(3, 2, below=5), floats(5, 4), padding_idx=1)],
    "c_embedding": [sample(floats(5, 4), ints(3, 2, below=9), start_index=2)],
    "gather": [sample(X, ROWS), sample(X, ints(7, 1, below=3), axis=1), sample(X, np.array(2), axis=2)],
    "index_select": [sample(X, ints(7, below=3), axis=-2)],
    "gather_nd": [sample(X, ints(7, 6, 2, below=3)), sample(X, ints(7, 1, below=5))],
    "take_along_axis": [sample(X, ALONG, axis=1), sample(X, ALONG[:2], axis=1)],
    "put_along_axis": [
        *(
            sample(X, ALONG, floats(5, 6, 4), axis=1, reduce=reduce, include_self=include_self)
            for reduce in ("add", "mul", "mean", "amax")
            for include_self in (True, False)
        ),
        sample(X, ALONG, floats(5, 6, 4), axis=1, reduce="amin"),
        sample(X, ALONG[:2], floats(2, 6, 4), axis=1),
    ],
    "scatter": [sample(X, ROWS[:4] + [0, 0, -1, 0], Y[:4]), sample(X, ROWS[:3], Y[:3], overwrite=False)],
    "scatter_nd_add": [sample(X, ints(7, 6, 2, below=3), floats(7, 6, 4))],
    "index_put": [
        sample(X, [ROWS, ints(7, below=3)], floats(7, 4), accumulate=True),
        sample(X, [np.array([3, 1])], floats(1, 4)),
        sample(X, [bools(5)], floats(4)),
    ],
}

_LOCAL = """all_reduce all_gather reduce_scatter all_to_all broadcast permute slice to_partial axis_index span
expect_equal_sizes"""
EXEMPT = {
    **dict.fromkeys(["data", "parameter", "fetch", "write_back"], "a port, which holds whatever piece it is given"),
    **dict.fromkeys(["dist.shard_tensor", "dist.reshard"], "an annotation, which lowering removes"),
    "dist.transfer": "made by lowering between sub-meshes, so never split again",
    **{f"dist.{name}": "made by lowering, so never split again" for name in _LOCAL.split()},
}
