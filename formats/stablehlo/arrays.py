"""An array that NumPy code takes for its own, while JAX records what is done to it."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

MOST_KNOWN = 256
"""Up to this many elements, what depends on constants alone is computed at once. Sizes and axes are such values."""
_VIEWS = {"reshape", "ravel", "swapaxes", "moveaxis", "transpose", "squeeze", "expand_dims", "diagonal", "einsum"}
_METHODS = """all any argmax argmin argsort clip conj cumprod cumsum diagonal max mean min prod ravel repeat round
squeeze std sum swapaxes take trace var"""
_SCATTERS = {"add": "add", "multiply": "multiply", "maximum": "max", "minimum": "min"}

Check = tuple[Any, str]
"""Whether the operands are bad, and what to say then."""


class Undecided(BaseException):
    """A kernel branches on a value that is known only at run time, and its path has no answer left."""


class Path:
    """One way through a kernel: what its branches on data are told, and the checks that it leaves for run time."""

    def __init__(self, answers: Sequence[bool]) -> None:
        self._answers = iter(answers)
        self.checks: list[Check] = []

    def answer(self, condition: Any) -> bool:
        answer = next(self._answers, None)
        if answer is None:
            raise Undecided(condition)
        return answer


current_path: ContextVar[Path] = ContextVar("current_path")


class Untraceable(Exception):
    """The computation has no form in StableHLO. The message says why."""


def is_known(tree: Any) -> bool:
    return not any(isinstance(x, jax.Array) for x in jax.tree.leaves(tree))


def plain(tree: Any) -> Any:
    """The NumPy arrays or tracers within."""
    return jax.tree.map(lambda x: x.value if isinstance(x, Staged) else x, tree)


def staged(tree: Any) -> Any:
    return jax.tree.map(lambda x: Staged(x) if isinstance(x, jax.Array | np.ndarray | np.generic) else x, tree)


def computed(in_numpy: Callable[..., Any], in_jax: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """By NumPy if the operands are known and the results small: a large constant would be spelled out in the module."""
    args, options = plain((args, options))
    if is_known((args, options)):
        results = in_numpy(*args, **options)
        if all(np.size(x) <= MOST_KNOWN for x in jax.tree.leaves(results)):
            return staged(results)
    return staged(in_jax(*args, **options))


def _in_jax(function: Any) -> Callable[..., Any]:
    """JAX's linear algebra is left out: it calls into LAPACK, which other compilers of StableHLO lack."""
    library = {"numpy": jnp, "numpy.fft": jnp.fft}.get(getattr(function, "__module__", "numpy"))

    def call(*args: Any, **options: Any) -> Any:
        if not hasattr(library, function.__name__):
            raise Untraceable(f"its kernel calls NumPy's {function.__name__}, which has no form in StableHLO")
        options.pop("kind", None)  # JAX's sorts are all stable
        if function is np.ravel_multi_index:
            options["mode"] = "clip"
        return getattr(library, function.__name__)(*args, **options)

    return call


def _promoted(ufunc: np.ufunc, inputs: Any) -> list[Any]:
    """Operands in the dtypes that NumPy would compute in. JAX has other rules."""
    kinds = [x.promotes_as if isinstance(x, Staged) else _kind_of(x) for x in inputs]
    if all(isinstance(kind, type) for kind in kinds):
        kinds = list(map(np.dtype, kinds))
    dtypes = ufunc.resolve_dtypes((*kinds, *[None] * ufunc.nout))
    return [(np if is_known(x) else jnp).asarray(x, dtype) for x, dtype in zip(plain(list(inputs)), dtypes)]


def _kind_of(x: Any) -> Any:
    return type(x) if type(x) in (int, float, complex) else np.asarray(x).dtype


def _is_mask(key: Any) -> bool:
    return isinstance(key, jax.Array) and key.dtype == bool


def _check_bounds(shape: Sequence[int], key: Any) -> None:
    """NumPy refuses an index that is out of range. XLA would move it into range, or skip it."""
    parts = [part for part in (key if isinstance(key, tuple) else (key,)) if part is not None]
    widths = [part.ndim if getattr(part, "dtype", None) == np.dtype(bool) else int(part is not ...) for part in parts]
    axis = 0
    for part, width in zip(parts, widths):
        if isinstance(part, jax.Array) and not _is_mask(part):
            is_outside = ((part < -shape[axis]) | (part >= shape[axis])).any()
            current_path.get().checks.append((is_outside, f"an index is outside a dimension of size {shape[axis]}"))
        axis += len(shape) - sum(widths) if part is ... else width


class _Selection:
    """`x[mask]`, whose size depends on data. It serves only to name an element in an error."""

    flat = ("",)

    def __array__(self, *_: Any, **__: Any) -> Any:
        raise Untraceable("it selects elements by a mask, so a size depends on data")

    def __getattr__(self, name: str) -> Any:
        return self.__array__()

    __len__ = __array__


class Staged(np.lib.mixins.NDArrayOperatorsMixin):
    """It holds a tracer, or a NumPy array if it is known. Writing to it, or to a view of it, replaces that.

    A `number` is what `item()` gives: like Python's numbers, it takes the dtype of the array that it meets.
    """

    __slots__ = ("_base", "_look", "_seen", "_value", "is_number")  # to set `real` or `shape` must fail, not do nothing

    def __init__(self, value: Any, is_number: bool = False) -> None:
        self._value, self.is_number = value, is_number
        self._base: Staged | None = None
        self._look: Callable[[Any], Any] = lambda whole: whole
        self._seen: Any = None

    @property
    def value(self) -> Any:
        if self._base is not None and self._base.value is not self._seen:
            self._seen = self._base.value
            self._value = self._look(self._seen)
        return self._value

    def _view(self, look: Callable[[Any], Any]) -> "Staged":
        view = Staged(look(self.value))
        view._base, view._look, view._seen = self, look, self.value
        return view

    def update(self, key: Any, values: Any, how: str = "set") -> None:
        """`how` is a method of JAX's `at[key]`."""
        whole, key, values = jnp.asarray(self.value), *plain((key, values))
        values = jnp.asarray(values).astype(self.dtype)
        while values.shape[:1] == (1,):  # NumPy takes more leading ones than the target has dimensions
            values = values[0]
        if _is_mask(key) and how == "set" and not values.ndim:
            new = jnp.where(key.reshape(key.shape + (1,) * (self.ndim - key.ndim)), values, whole)
        else:
            _check_bounds(self.shape, key)
            new = getattr(whole.at[key], how)(values)
        if self._base is None:
            self._value = new
            return
        base = self._base
        places = self._look(jnp.arange(base.size).reshape(base.shape))
        base.update(..., jnp.ravel(base.value).at[places].set(new).reshape(base.shape))

    __setitem__ = update

    def __getitem__(self, key: Any) -> Any:
        key = plain(key)
        parts = key if isinstance(key, tuple) else (key,)
        if any(map(_is_mask, parts)):
            return _Selection()
        if any(isinstance(part, jax.Array | np.ndarray | list) for part in parts):
            _check_bounds(self.shape, key)
            return computed(lambda x, key: x[key], lambda x, key: jnp.asarray(x)[key], self, key)
        return self._view(lambda x: x[key])

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, out: Any = None, **options: Any) -> Any:
        if method == "at":
            target, key, values = inputs
            return Staged.update(target, key, values, _SCATTERS[ufunc.__name__])
        if method != "__call__":
            return computed(getattr(ufunc, method), _folding(ufunc, method), *inputs, **options)
        is_square = ufunc is np.power and type(inputs[1]) in (int, float) and inputs[1] in (2, 3)
        if is_square and self.dtype.kind == "f":  # a product, where XLA would take a logarithm
            return Staged(self.value ** int(inputs[1]))
        if "dtype" in options:
            dtype = options.pop("dtype")
            inputs = tuple(x.astype(dtype) for x in inputs)
        result = computed(ufunc, _in_jax(ufunc), *_promoted(ufunc, inputs), **options)
        if out is not None and not self.is_number:
            Staged.update(out[0], ..., result)
            return out[0]
        if ufunc.nout == 1:
            result.is_number = all(getattr(x, "is_number", isinstance(x, int | float)) for x in inputs)
        return result

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        if function is np.put_along_axis:
            x, indices, values, axis = args
            key = list[Any](np.indices(x.shape, sparse=True))
            key[axis] = indices
            return x.update(tuple(key), values)
        arrays = [x for x in jax.tree.leaves(args) if isinstance(x, Staged | np.ndarray)]
        if function.__name__ in _VIEWS and args[0] is self and len(arrays) == 1:
            return self._view(lambda x: (function if is_known(x) else _in_jax(function))(x, *args[1:], **options))
        return computed(function, _in_jax(function), *args, **options)

    def __getattr__(self, name: str) -> Any:
        if name in ("shape", "dtype", "ndim", "size"):
            return getattr(self.value, name)
        if name == "flags":
            return SimpleNamespace(writeable=True)
        if name == "T":
            return self.transpose()
        if name in ("real", "imag"):
            return Staged(getattr(self.value, name))
        if name in _METHODS.split():
            return lambda *args, **options: getattr(np, name)(self, *args, **options)
        raise AttributeError(f"a traced array has no {name}")

    @property
    def promotes_as(self) -> Any:
        return {"f": float, "i": int, "u": int}.get(self.dtype.kind, self.dtype) if self.is_number else self.dtype

    def reshape(self, *shape: Any) -> "Staged":
        return self._view(lambda x: x.reshape(*shape))

    def transpose(self, *axes: Any) -> "Staged":
        return self._view(lambda x: x.transpose(*axes))

    def astype(self, dtype: Any, copy: bool = True) -> "Staged":
        return Staged(self.value.astype(dtype))

    def copy(self) -> "Staged":
        return Staged(self.value.copy() if is_known(self.value) else self.value)

    def item(self) -> Any:
        if is_known(self.value):
            return self.value.item()
        kind = {"b": np.bool_, "i": np.int64, "u": np.int64, "c": np.complex128}.get(self.dtype.kind, np.float64)
        return Staged(self.value.reshape(()).astype(kind), is_number=True)

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        if not is_known(self.value):
            raise Untraceable("its kernel needs the values of a tensor, and they depend on data")
        return np.array(self.value, dtype)

    def tolist(self) -> Any:
        return self.__array__().tolist()

    def __index__(self) -> int:
        return self.__array__().__index__()

    def __int__(self) -> int:
        return int(self.__array__().item())

    def __float__(self) -> float:
        return float(self.__array__().item())

    def __bool__(self) -> bool:
        return (
            bool(self.value) if is_known(self.value) else current_path.get().answer(self.value.reshape(()).astype(bool))
        )

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Any:
        return (self[index] for index in range(len(self)))

    def __format__(self, spec: str) -> str:
        """An error's text is written while tracing, when the value is not known."""
        return format(self.value, spec) if is_known(self.value) else ""


def _folding(ufunc: np.ufunc, method: str) -> Callable[..., Any]:
    """`reduce` or `accumulate`."""

    def fold(x: Any, axis: int = 0, **options: Any) -> Any:
        if method == "accumulate":
            return jax.lax.associative_scan(_in_jax(ufunc), jnp.asarray(x), axis=axis)
        return getattr(getattr(jnp, ufunc.__name__), method)(x, axis, **options)

    return fold
