"""`pd_op.depend`, which recompute and FSDP rely on to keep their copies apart from the originals, and late."""

from collections.abc import Sequence

from jax import lax

from .values import Scope, Value


def after(scope: Scope, x: Value, others: Sequence[Value]) -> Value:
    awaited = [other.array for other in others if other.array is not None]
    if x.array is None or not awaited:
        return x
    return Value(x.facts, lax.optimization_barrier((x.array, awaited))[0])
