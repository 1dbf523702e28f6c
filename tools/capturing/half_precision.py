"""Trace 16-bit layers with Paddle's CPU build, which refuses to build an op that it has no kernel for in that dtype."""

# pyright: reportPrivateImportUsage=false

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import paddle
from paddle.jit import dy2static
from paddle.jit.dy2static.transformers import call_transformer

_HALVES = (paddle.bfloat16, paddle.float16)


def lacks_kernel(error: BaseException) -> bool:
    return isinstance(error, TypeError) and "Check data type error" in str(error)


def _tensors(nest: Any) -> list[Any]:
    return [item for item in paddle.utils.flatten(nest) if isinstance(item, paddle.pir.Value | paddle.Tensor)]


def _cast(nest: Any, source: Any, target: Any) -> Any:
    def cast(item: Any) -> Any:
        is_tensor = isinstance(item, paddle.pir.Value | paddle.Tensor)
        return paddle.cast(item, target) if is_tensor and item.dtype == source else item

    return paddle.utils.map_structure(cast, nest)


def _may_widen(function: Any) -> bool:
    """Paddle's functions, a tensor's methods, and Paddle's layers that have no state."""
    if isinstance(function, paddle.nn.Layer):
        return type(function).__module__.startswith("paddle.") and not function.state_dict()
    is_method = isinstance(getattr(function, "__self__", None), paddle.pir.Value)
    is_paddles = (getattr(function, "__module__", None) or "").startswith("paddle")
    is_in_place = getattr(function, "__name__", "").endswith("_")
    return (is_method or is_paddles) and not is_in_place and not isinstance(function, type)


def _with_retry(function: Any, converted: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **keywords: Any) -> Any:
        try:
            return converted(*args, **keywords)
        except TypeError as error:
            given = [getattr(function, "__self__", None), list(args), keywords]
            half = next((tensor.dtype for tensor in _tensors(given) if tensor.dtype in _HALVES), None)
            if half is None or not lacks_kernel(error):
                raise
        owner, wide_args, wide_keywords = _cast(given, half, paddle.float32)
        wide = getattr(owner, function.__name__) if isinstance(owner, paddle.pir.Value) else converted
        return _cast(wide(*wide_args, **wide_keywords), paddle.float32, half)

    return call


@contextmanager
def widening_refused_calls() -> Iterator[None]:
    """Such a call is traced in float32, between casts. That is how a GPU's kernel works inside."""
    convert = dy2static.Call

    def converted(function: Any) -> Any:
        return _with_retry(function, convert(function)) if _may_widen(function) else convert(function)

    # Paddle sends a call through `Call` only if it is not spelled `paddle.name`.
    with patch.object(dy2static, "Call", converted), patch.object(call_transformer, "is_paddle_api", lambda _: False):
        yield
