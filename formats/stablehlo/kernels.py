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

from ...dialects.define.call import Call
from ...dialects.define.definition import OPS, map_tensors
from ...dialects.define.dims import flatten
from ...dialects.define.kinds import ListKind
from ...dialects.errors import PirkitError
from ...dialects.types import is_half, meta, meta_of_type
from .arrays import Staged, Untraceable, computed, decide, plain, staged
from .primitives import HELPERS, IN_16_BITS, PRIMITIVES

Check = tuple[Any, str]
"""Whether the operands are bad, and what to say then."""
_MOST_BRANCHES = 8
_tracing = threading.RLock()


def _is_ours() -> bool:
    """Another thread may run kernels on plain arrays meanwhile."""
    return decide.get(None) is not None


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
    files = {getattr(op.kernel, "__module__", None) for op in OPS.values()}
    family_prefix = OPS["pd_op.add"].kernel.__module__.partition(".pd_op.")[0]
    files |= {name for name in sys.modules if name.startswith(f"{family_prefix}.pd_op.")}
    scopes = {id(scope): scope for scope in (vars(sys.modules[name]) for name in files if name in sys.modules)}
    scopes[id(map_tensors.__globals__)] = map_tensors.__globals__
    scopes |= {id(op.kernel.__globals__): op.kernel.__globals__ for op in OPS.values() if _is_function(op.kernel)}
    with _tracing:
        replaced = [
            (scope, name, value)
            for scope in scopes.values()
            for name, value in scope.items()
            if value is np or (_is_function(value) and value in HELPERS)
        ]
        try:
            for scope, name, value in replaced:
                scope[name] = _NumPy() if value is np else _stand_in(value)
            with np.errstate(all="ignore"):
                yield
        finally:
            for scope, name, value in replaced:
                scope[name] = value


def _is_function(value: object) -> bool:
    return isinstance(value, FunctionType)


def _every_path(run: Callable[[], Any], checks: list[Check], taken: Sequence[bool] = (), reached: Any = True) -> Any:
    """The results of `run`, given its first answers. None if it then always raises."""
    answers, conditions = iter(taken), list[Any]()

    class Undecided(BaseException):
        pass

    def answer(condition: Any) -> bool:
        conditions.append(condition)
        if len(conditions) > len(taken):
            raise Undecided
        return next(answers)

    token = decide.set(answer)
    try:
        return plain(run())
    except Undecided:
        pass
    except (PirkitError, ValueError) as error:
        if not taken or not _is_from_kernel(error):
            raise
        checks.append((reached, " ".join(str(error).split())))
        return None
    finally:
        decide.reset(token)
    if len(taken) == _MOST_BRANCHES:
        raise Untraceable("its kernel loops until the data say so")
    condition = conditions[-1]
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
        if op in PRIMITIVES:
            results = PRIMITIVES[op](*call.nest(staged(list(operands))), **given)
        else:
            results = op.kernel(*call.nest(staged(list(operands))), **given)
        return list(flatten([results] if len(op.results) == 1 else results or ()))

    results = _every_path(run, checks)
    if results is None:
        raise Untraceable(f"it fails on any data: {checks[-1][1]}")
    return results


def _fed(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_fed, value))
    return Staged(value).item() if isinstance(value, jax.Array) else value


def _by_body(call: Call, operands: Sequence[Any], checks: list[Check]) -> list[Any]:
    body = call.body
    assert body is not None
    values = dict[Any, Any](zip(body.block.args, operands))
    for op in body.ops:
        dtypes = [tensor and tensor.dtype for tensor in (meta_of_type(value.type) for value in op.results)]
        values.update(zip(op.results, traced(op.call, [values[value] for value in op.operands], dtypes, checks)))
    return [values.get(value) for value in flatten(body.results)]


def _with_constants(call: Call, operands: Sequence[Any]) -> tuple[Call, list[Any], dict[str, Any]]:
    """The call for these shapes, its operands, and its attributes. Those that data supply are tracers."""
    known, fed, open_ = {}, [], {}
    supplied = call.fed(operands)
    for spec in call.op.fed:
        tensors = supplied.get(spec.name, [])
        numbers = tuple(number for x in tensors for number in (x.reshape(-1) if _is_traced(x) else x.ravel().tolist()))
        is_open = any(map(_is_traced, tensors))
        fed.append([meta(x.shape, x.dtype) for x in tensors] if is_open else [])
        if tensors:
            (open_ if is_open else known)[spec.name] = numbers if isinstance(spec.kind, ListKind) else numbers[0]
    operands = list(operands[: call.operand_count])
    metas = call.nest([meta(x.shape, x.dtype) for x in operands])
    call = Call.of(call.op, metas, {**call.attributes, **known}, fed)
    return call, operands, {**call.attributes, **open_}


def _is_traced(x: Any) -> bool:
    return isinstance(x, jax.Array)


def traced(call: Call, operands: Sequence[Any], dtypes: Sequence[Any], checks: list[Check]) -> list[Any]:
    """The flat results, in `dtypes`: NumPy arrays where they are known, or else tracers. `checks` is added to."""
    call, operands, attributes = _with_constants(call, operands)
    has_body = call.op not in PRIMITIVES and call.body is not None
    is_composite = call.op.is_fused or call.op.kernel is call.op.body_function
    found: list[Check] = []
    if has_body and is_composite:
        results = _by_body(call, operands, found)
    else:
        try:
            results = _by_kernel(call, operands, attributes, found)
        except Exception as error:  # whatever NumPy or JAX make of a tracer that they cannot take
            if not has_body or any(op.call is call for op in call.body.ops):  # pyright: ignore[reportOptionalMemberAccess]
                raise Untraceable(_reason(call, attributes, error)) from error
            results = _by_body(call, operands, found := [])
    checks += found
    return [None if x is None or dtype is None else _as_array(x).astype(dtype) for x, dtype in zip(results, dtypes)]


def _as_array(x: Any) -> Any:
    return x if _is_traced(x) else np.asarray(x)


def _reason(call: Call, attributes: Mapping[str, Any], error: Exception) -> str:
    if open_ := [name for name, value in attributes.items() if any(map(_is_traced, jax.tree.leaves(value)))]:
        return f"its {' and '.join(open_)} must be known when it is compiled, but depends on data"
    if isinstance(error, Untraceable):
        return str(error)
    if isinstance(error, jax.errors.ConcretizationTypeError | jax.errors.NonConcreteBooleanIndexError):
        return "the shape of a result depends on data"
    return f"its kernel cannot be traced ({str(error).splitlines()[0][:200]})"
