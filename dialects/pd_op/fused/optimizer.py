"""One update for many parameters."""

from collections.abc import Iterable, Sequence
from typing import Any

from ...define.definition import composite, pd
from ...define.kinds import Double, DType, Fed, Float, Floats, Longs, Mask, Tensor, Texts
from ...define.targets import ALL_FLOATS, NO_BFLOAT16, SINGLE_AND_DOUBLE, runs_on
from ...errors import require
from ..optim.optimizers import overwriting


def _rows(first: Sequence[Tensor], *others: Sequence[Any] | None) -> Iterable[tuple[Any, ...]]:
    """The operands of each parameter's update. A list that is absent, or has one item, serves them all."""
    require(first and all(not other or len(other) in (1, len(first)) for other in others), "the lists differ in length")
    return zip(first, *(list(other or [None]) * (len(first) // len(other or [None])) for other in others))


def _columns(updates: Iterable[Sequence[Tensor]]) -> tuple[Any, ...]:
    return tuple(list(column) for column in zip(*updates))


@composite(
    fused=True, **overwriting("params[] moments1[] moments2[] moments2_max[] beta1_pows[] beta2_pows[] master_params[]")
)
def fused_adam(
    params: list[Float],
    grads: list[Float],
    learning_rate: Float,
    moments1: list[Float],
    moments2: list[Float],
    moments2_max: list[Float] | None,
    beta1_pows: list[Float],
    beta2_pows: list[Float],
    master_params: list[Float] | None = None,
    skip_update: Mask | None = None,
    *,
    beta1: Double = 0.9,
    beta2: Double = 0.999,
    epsilon: Double = 1e-8,
    chunk_size: int = 32768,
    weight_decay: float = 0.0,
    use_adamw: bool = False,
    multi_precision: bool = False,
    use_global_beta_pow: bool = False,
    amsgrad: bool = False,
) -> tuple[Any, ...]:
    options = {"beta1": beta1, "beta2": beta2, "epsilon": epsilon, "coeff": weight_decay, "with_decay": use_adamw}
    options |= {"multi_precision": multi_precision, "use_global_beta_pow": use_global_beta_pow, "amsgrad": amsgrad}
    rows = _rows(
        params, grads, [learning_rate], moments1, moments2, moments2_max, beta1_pows, beta2_pows, master_params
    )
    return _columns(pd.adamw(*row, skip_update, **options) for row in rows)


@composite(
    fused=True, **overwriting("param[] moment1[] moment2[] moment2_max[] beta1_pow[] beta2_pow[] master_param[]")
)
def merged_adam(
    param: list[Float],
    grad: list[Float],
    learning_rate: list[Float],
    moment1: list[Float],
    moment2: list[Float],
    moment2_max: list[Float] | None,
    beta1_pow: list[Float],
    beta2_pow: list[Float],
    master_param: list[Float] | None = None,
    *,
    beta1: Fed[Double] = 0.9,
    beta2: Fed[Double] = 0.999,
    epsilon: Fed[Double] = 1e-8,
    multi_precision: bool = False,
    use_global_beta_pow: bool = False,
    amsgrad: bool = False,
) -> tuple[Any, ...]:
    options = {"multi_precision": multi_precision, "use_global_beta_pow": use_global_beta_pow, "amsgrad": amsgrad}
    rows = _rows(param, grad, learning_rate, moment1, moment2, moment2_max, beta1_pow, beta2_pow, master_param)
    return _columns(pd.adam(*row, beta1=beta1, beta2=beta2, epsilon=epsilon, **options) for row in rows)


@composite(fused=True, **overwriting("param[] velocity[] master_param[]"))
def merged_momentum(
    param: list[Float],
    grad: list[Float],
    velocity: list[Float],
    learning_rate: list[Float],
    master_param: list[Float] | None = None,
    *,
    mu: float,
    use_nesterov: bool = False,
    regularization_method: Texts = (),
    regularization_coeff: Floats = (),
    multi_precision: bool = False,
    rescale_grad: float = 1.0,
) -> tuple[Any, ...]:
    options = {"mu": mu, "use_nesterov": use_nesterov, "multi_precision": multi_precision, "rescale_grad": rescale_grad}
    rows = _rows(param, grad, velocity, learning_rate, master_param, regularization_method, regularization_coeff)
    return _columns(
        pd.momentum(*tensors, regularization_method=method or "", regularization_coeff=coeff or 0.0, **options)
        for *tensors, method, coeff in rows
    )


@composite(fused=True, results="output[] fused_output")
def coalesce_tensor(
    input: list[Tensor],
    *,
    dtype: DType,
    copy_data: bool = False,
    set_constant: bool = False,
    persist_output: bool = False,
    constant: float = 0.0,
    use_align: bool = True,
    align_size: int = -1,
    size_of_dtype: int = -1,
    concated_shapes: Longs = (),
    concated_ranks: Longs = (),
) -> tuple[list[Tensor], Tensor]:
    """The tensors, and one flat copy of them all."""
    require(copy_data and not use_align and not set_constant, "only a copy without padding is supported")
    return input, pd.concat([pd.flatten(x, start_axis=0, stop_axis=-1) for x in input])


runs_on(
    fused_adam,
    cpu=SINGLE_AND_DOUBLE,
    gpu=ALL_FLOATS,
    wide="learning_rate moments1 moments2 moments2_max beta1_pows beta2_pows master_params",
)
runs_on(
    merged_adam,
    cpu=SINGLE_AND_DOUBLE,
    gpu=ALL_FLOATS,
    wide="learning_rate moment1 moment2 moment2_max beta1_pow beta2_pow master_param",
).condition(lambda param, learning_rate: require(len(learning_rate) == len(param), "the kernel takes a rate for each"))
runs_on(merged_momentum, cpu=SINGLE_AND_DOUBLE, gpu=NO_BFLOAT16, wide="learning_rate velocity master_param").condition(
    lambda: require(False, "Paddle's executor does not update its operands in place, which the kernel insists on")
)
runs_on(coalesce_tensor, cpu=f"{SINGLE_AND_DOUBLE} int32", gpu=f"{NO_BFLOAT16} int32")
