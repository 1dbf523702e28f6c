"""`pd_op.depend`, which recompute and FSDP rely on to keep their copies apart from the originals, and late."""

from collections.abc import Iterable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from .values import Value


def arrays_of(values: Iterable[Value]) -> list[Any]:
    """Those that can be waited for."""
    return [value.array for value in values if value.array is not None and value.array.size]


def after(x: Value, others: Sequence[Value]) -> Value:
    awaited = arrays_of(others)
    return x if x.array is None or not awaited else Value(x.facts, waiting_for(x.array, awaited))


def waiting_for(x: Any, awaited: Sequence[Any]) -> Any:
    """XLA's CPU backend drops a barrier and then merges the copies, so `x` also reads one element of each.

    The test always holds. Only the code generator sees that, when the order of the ops is settled.
    """
    x, awaited = lax.optimization_barrier((x, list(awaited)))
    for other in awaited:
        element = lax.slice(other, [0] * other.ndim, [1] * other.ndim).reshape(())
        x = jnp.where(((element != 0).astype(np.int32) | 2) != 0, x, jnp.zeros((), x.dtype))
    return x
