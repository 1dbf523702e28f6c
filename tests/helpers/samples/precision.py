"""Loss scaling and quantization."""

import numpy as np
from support import floats

from samples import between, sample

X, ONE, COUNT = floats(5, 3), np.float32([2]), np.int32([1])
OVERFLOWED = np.where(np.arange(15).reshape(5, 3) == 14, np.nan, X).astype("float32")
SCHEDULE = {"incr_every_n_steps": 2, "decr_every_n_nan_or_inf": 2, "incr_ratio": 2.0, "decr_ratio": 0.5}
LINEAR = [
    sample(X, ONE, ONE * 0, ONE, ONE, quant_axis=-1),
    sample(X, ONE, ONE * 0, ONE, ONE, quant_axis=-1, is_test=False),
    sample(X, between(1, 2, 3), np.zeros(3, "float32"), ONE, ONE, quant_axis=1, round_type=1),
    sample(X, between(1, 2, 5), np.zeros(5, "float32"), ONE, ONE, is_test=False),
]

SAMPLES = {
    "check_finite_and_unscale": [sample([X], ONE), sample([OVERFLOWED], ONE), sample([X, floats(4)], ONE)],
    "update_loss_scaling": [
        sample([X, floats(4)], np.array([bad]), ONE, COUNT, COUNT, **SCHEDULE) for bad in (False, True)
    ],
    "quantize_linear": LINEAR,
    "dequantize_linear": LINEAR,
}
