"""Run an op's NumPy kernel on tracers, as it is written.

A kernel that branches on data is traced down each path. Paths that end give a `where`, and one that raises becomes a
check that the step makes when it runs.
"""

import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from types import FunctionType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ...dialects import pd_op
from ...dialects.define import definition
from ...dialects.define.bodies import Body
from ...dialects.define.call import Call
from ...dialects.define.definition import OPS
from ...dialects.define.dims import flatten
from ...dialects.define.kinds import ListKind
from ...dialects.errors import PirkitError
from ...dialects.types import Meta, is_half, meta, meta_of_type
from .arrays import Check, Path, Staged, Undecided, Untraceable, computed, current_path, is_known, plain, staged
from .primitives import HELPERS, IN_16_BITS, PRIMITIVES

_MOST_BRANCHES = 8
_tracing = threading.RLock()


def _is_ours() -> bool:
    """Another thread may run kernels on plain arrays meanwhile."""
    return current_path.get(None) is not None


def _converted(x: Any, dtype: Any = None, **options: Any) -> Any:
    if not any(isinstance(leaf, Staged) for leaf in jax.tree.leaves(x)):
        return np.array(x, dtype)
    return computed(np.asarray, jnp.asarray, x, dtype)


def _created(name: str, *args: Any, **options: Any) -> Any:
    return computed(getattr(np, name), getattr(jnp, name), *args, **options)


class _NumPy:
    """NumPy, but for the functions that do not ask their arguments who should run them."""

    def __getattr__(self, name: str) -> Any:
        if name in ("array", "asarray", "ascontiguousarray") and _is_ours():
            return _converted
        if name in ("zeros", "ones", "empty", "full", "eye") and _is_ours():
            return partial(_created, name)
        if name in ("all", "any") and _is_ours():  # they do not look into a list
            return lambda x, *args, **options: getattr(np, name)(_converted(x), *args, **options)
        return getattr(np, name)


def _stand_in(helper: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args: staged(HELPERS[helper](*plain(args))) if _is_ours() else helper(*args)


@contextmanager
def tracing_kernels() -> Iterator[None]:
    """The files that define ops see `_NumPy` as `np`, and the lowerings of `HELPERS`."""
    kernels = [op.kernel for op in OPS.values() if isinstance(op.kernel, FunctionType)]  # this imports every family
    families = [vars(module) for name, module in list(sys.modules.items()) if name.startswith(pd_op.__name__)]
    scopes = {id(scope): scope for scope in [*families, vars(definition), *(kernel.__globals__ for kernel in kernels)]}
    with _tracing:
        replaced = [
            (scope, name, value)
            for scope in scopes.values()
            for name, value in scope.items()
            if value is np or (isinstance(value, FunctionType) and value in HELPERS)
        ]
        try:
            for scope, name, value in replaced:
                scope[name] = _NumPy() if value is np else _stand_in(value)
            with np.errstate(all="ignore"):
                yield
        finally:
            for scope, name, value in replaced:
                scope[name] = value


def _every_path(run: Callable[[], Any], checks: list[Check], taken: Sequence[bool] = (), reached: Any = True) -> Any:
    """The results of `run`, given its first answers. None if it then always raises."""
    path = Path(taken)
    token = current_path.set(path)
    try:
        results = plain(run())
        checks += [(reached & is_bad, text) for is_bad, text in path.checks]
        return results
    except Undecided as branch:
        (condition,) = branch.args
    except (PirkitError, ValueError) as error:
        if not taken or not _is_from_kernel(error):
            raise
        checks.append((reached, " ".join(str(error).split())))
        return None
    finally:
        current_path.reset(token)
    if len(taken) == _MOST_BRANCHES:
        raise Untraceable("its kernel loops until the data say so")
    yes = _every_path(run, checks, [*taken, True], reached & condition)
    no = _every_path(run, checks, [*taken, False], reached & ~condition)
    if yes is None or no is None:
        return no if yes is None else yes
    return jax.tree.map(partial(_either, condition), yes, no)


def _either(condition: Any, yes: Any, no: Any) -> Any:
    if np.shape(yes) != np.shape(no):
        raise Untraceable("the shape of its result depends on data")
    return yes if yes is no else jnp.where(condition, yes, no)


def _is_from_kernel(error: BaseException) -> bool:
    """Whether a kernel raised it on purpose, and not JAX or NumPy under it."""
    trace = error.__traceback__
    while trace is not None and trace.tb_next is not None:
        trace = trace.tb_next
    return trace is not None and trace.tb_frame.f_globals.get("__name__", "").split(".")[0] not in ("jax", "numpy")


def _by_kernel(call: Call, operands: Sequence[Any], attributes: Mapping[str, Any], checks: list[Check]) -> list[Any]:
    op = call.op
    if not op.exact and op not in IN_16_BITS:  # as in `Op.run`
        operands = [x.astype(np.float32) if is_half(x.dtype) else x for x in operands]

    def run() -> list[Any]:
        given = {name: _fed(value) for name, value in attributes.items()}
        results = PRIMITIVES.get(op, op.kernel)(*call.nest(staged(list(operands))), **given)
        return list(flatten([results] if len(op.results) == 1 else results or ()))

    results = _every_path(run, checks)
    if results is None:
        raise Untraceable(f"it fails on any data: {checks[-1][1]}")
    return results


def _fed(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_fed, value))
    return Staged(value).item() if isinstance(value, jax.Array) else value


def _by_body(body: Body, operands: Sequence[Any], checks: list[Check]) -> list[Any]:
    values = dict[Any, Any](zip(body.block.args, operands))
    for op in body.ops:
        dtypes = [tensor and tensor.dtype for tensor in (meta_of_type(value.type) for value in op.results)]
        values.update(zip(op.results, traced(op.call, [values[value] for value in op.operands], dtypes, checks)))
    return [values.get(value) for value in flatten(body.results)]


def _with_constants(call: Call, operands: Sequence[Any]) -> tuple[Call, list[Any], dict[str, Any]]:
    """The call for these shapes, its operands, and its attributes. Those that data supply are tracers."""
    known, open_, still_fed = dict[str, Any](), dict[str, Any](), {spec.name: list[Meta]() for spec in call.op.fed}
    for name, tensors in call.fed(operands).items():
        numbers = tuple(number for x in tensors for number in (x.ravel().tolist() if is_known(x) else x.ravel()))
        value = numbers if isinstance(call.op.attribute[name].kind, ListKind) else numbers[0]
        if is_known(value):
            known[name] = value
        else:
            open_[name] = value
            still_fed[name] = [meta(x.shape, x.dtype) for x in tensors]
    operands = list(operands[: call.operand_count])
    metas = call.nest([meta(x.shape, x.dtype) for x in operands])
    call = Call.of(call.op, metas, {**call.attributes, **known}, list(still_fed.values()))
    return call, operands, {**call.attributes, **open_}


def traced(call: Call, operands: Sequence[Any], dtypes: Sequence[Any], checks: list[Check]) -> list[Any]:
    """The flat results, in `dtypes`: NumPy arrays where they are known, or else tracers. `checks` is added to."""
    call, operands, attributes = _with_constants(call, operands)
    body = None if call.op in PRIMITIVES else call.body
    if body is not None and (call.op.is_fused or call.op.kernel is call.op.body_function):
        results = _by_body(body, operands, checks)
    else:
        earlier = len(checks)
        try:
            results = _by_kernel(call, operands, attributes, checks)
        except Exception as error:  # whatever NumPy or JAX make of a tracer that they cannot take
            if body is None or any(op.DEFINITION is call.op for op in body.ops):
                raise Untraceable(_reason(attributes, error)) from error
            del checks[earlier:]
            results = _by_body(body, operands, checks)
    return [None if x is None or dtype is None else _as_array(x).astype(dtype) for x, dtype in zip(results, dtypes)]


def _as_array(x: Any) -> Any:
    return np.asarray(x) if is_known(x) else x


def _reason(attributes: Mapping[str, Any], error: Exception) -> str:
    open_ = [name for name, value in attributes.items() if not is_known(value)]
    if open_:
        return f"its {' and '.join(open_)} must be known when it is compiled, but depends on data"
    if isinstance(error, Untraceable):
        return str(error)
    if isinstance(error, jax.errors.ConcretizationTypeError | jax.errors.NonConcreteBooleanIndexError):
        return "the shape of a result depends on data"
    return f"its kernel cannot be traced ({str(error).splitlines()[0][:200]})"
