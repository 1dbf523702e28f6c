"""The arrays in a pickle, as `paddle.save` writes it.

Nothing that the file names is called, not even NumPy: stand-ins record the arguments, and we build the arrays.
"""

import io
import pickle
import pickletools
from typing import Any

import numpy as np

from ...dialects.errors import PirkitError
from .stored import Contents, Key, Tensors

_MOST_OPCODES = 5_000_000
_DEEPEST_TUPLE = 32
_DEEPEST_KEY = 16
_NAMES, _SLICES = "StructuredToParameterName@@", "UnpackBigParamInfor@@"


class _Recorded:
    arguments: tuple[Any, ...] = ()
    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _DType(_Recorded):
    pass


class _Array(_Recorded):
    pass


class _Record:
    """One of the dataclasses in the metadata of a distributed checkpoint."""

    state: Any = None

    def __setstate__(self, state: Any) -> None:
        self.state = state


def _latin1(text: str, encoding: str) -> bytes:
    return text.encode("latin1")


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.startswith("paddle.distributed.") and name in ("Metadata", "LocalTensorMetadata", "LocalTensorIndex"):
            return type(name, (_Record,), {})
        # Lambdas, because a pickle can set the attributes of what it is given.
        found = {
            ("collections", "OrderedDict"): lambda *items: dict(*items),
            ("_codecs", "encode"): lambda *arguments: _latin1(*arguments),
            ("builtins", "bytes"): lambda: b"",
            ("builtins", "tuple"): lambda items: tuple(items[:2]),
            ("builtins", "eval"): lambda name, scope: scope[name],  # how Paddle spells a static tensor's array
            ("numpy", "ndarray"): lambda: None,
            ("numpy", "dtype"): lambda *arguments: _DType(*arguments),
            ("numpy._core.multiarray", "scalar"): lambda dtype, data: _Array(data, dtype, (), "C"),
            ("numpy._core.multiarray", "_reconstruct"): lambda *_: _Array(),
            ("numpy._core.numeric", "_frombuffer"): lambda *arguments: _Array(*arguments),
        }.get((module.replace("numpy.core", "numpy._core").replace("__builtin__", "builtins"), name))
        if found is None:
            raise pickle.UnpicklingError(f"it asks for {module:.80}.{name:.80}, and only arrays are loaded")
        return found


def _check_sizes(data: bytes) -> None:
    """The unpickler allocates what a length or an index asks for, and recurses into tuples without a limit."""
    nesting = 0
    for count, (opcode, argument, _) in enumerate(pickletools.genops(data)):
        if count > _MOST_OPCODES or (opcode.name.endswith("PUT") and (argument or 0) > count):
            raise ValueError("it holds too many objects")
        if opcode.name.startswith("TUPLE"):
            nesting += 1
        elif opcode.name in ("SETITEM", "SETITEMS", "REDUCE", "BUILD"):
            nesting = 0
        if nesting > _DEEPEST_TUPLE and opcode.name == "TUPLE1":
            raise ValueError("its tuples are nested too deeply")


def _array(value: Any) -> np.ndarray | None:
    if not isinstance(value, _Array):
        return None
    if value.arguments:
        data, recorded, shape, order = value.arguments[:4]
    else:
        shape, recorded, is_fortran, data = value.state[-4:]
        order = "F" if is_fortran else "C"
    dtype = np.dtype(recorded.arguments[0][:8]).newbyteorder(recorded.state[1])
    if dtype.kind not in "biufc":
        return None
    flat = np.frombuffer(data.encode("latin1") if isinstance(data, str) else data, dtype)
    return flat.reshape(shape, order=order).astype(dtype.newbyteorder("="), copy=False)


def unpickle(data: bytes) -> Any:
    """A damaged pickle can raise anything."""
    _check_sizes(data)
    return _Unpickler(io.BytesIO(data), encoding="latin1").load()


class _Collector:
    """Walks nested dicts and lists, and parts the tensors from the rest."""

    def __init__(self) -> None:
        self.contents = Contents()
        self.visits = 0

    def collect(self, value: Any, key: Key) -> Any:
        """Gives what is left of the value without its tensors, or None."""
        self.visits += 1
        if self.visits > _MOST_OPCODES or len(key) > _DEEPEST_KEY:
            raise ValueError("it holds too many objects, or nests them too deeply")
        if isinstance(value, tuple) and len(value) == 2 and isinstance(value[0], str) and isinstance(value[1], _Array):
            self.contents.paddle_names[key], value = value  # a Paddle tensor: its name and its array
        if isinstance(value, _Array):
            array = _array(value)
            if array is None:
                return "(an array that holds no numbers)"
            if key[-2:-1] == ("LR_Scheduler",):
                return array.tolist()
            self.contents.tensors[key] = array
            return None
        if isinstance(value, dict):
            return self.collect_dict(value, key)
        if isinstance(value, list | tuple):
            rest = [self.collect(item, (*key, str(index))) for index, item in enumerate(value)]
            return rest if any(item is not None for item in rest) else None
        return value if isinstance(value, str | int | float | None) else f"({type(value).__name__})"

    def collect_dict(self, entries: dict[Any, Any], key: Key) -> dict[str, Any] | None:
        tensors = self.contents.tensors
        own = {str(name): value for name, value in entries.items() if name not in (_NAMES, _SLICES)}
        rest = {name: self.collect(value, (*key, name)) for name, value in own.items()}
        # Older protocols cannot hold 4 GiB, so Paddle cuts such a tensor into slices.
        for name, cut in dict(entries.get(_SLICES, {})).items():
            slices = [tensors.pop((*key, part)) for part in cut["slices"]]
            tensors[*key, str(name)] = np.concatenate(slices).reshape(cut["OriginShape"])
        for name, paddle_name in dict(entries.get(_NAMES, {})).items():
            if (*key, name) in tensors and isinstance(paddle_name, str):
                self.contents.paddle_names[*key, name] = paddle_name
        return {name: value for name, value in rest.items() if value is not None} or None


def open_pickle(data: bytes, file: str) -> Contents:
    collector = _Collector()
    try:
        loaded = unpickle(data)
        notes = collector.collect(dict(enumerate(loaded)) if isinstance(loaded, list | tuple) else dict(loaded), ())
    except Exception as error:  # a damaged pickle can raise anything
        raise PirkitError(f"{file}: this is not a whole .pdparams file of plain arrays: {str(error):.300}") from None
    collector.contents.notes = notes or {}
    return collector.contents


def read_pdparams(data: bytes, file: str) -> Tensors:
    """A flat state dict, by the names in the file and by Paddle's own."""
    contents = open_pickle(data, file)
    arrays = {key: np.asarray(tensor) for key, tensor in contents.tensors.items()}
    renamed = {name: arrays[key] for key, name in contents.paddle_names.items() if key in arrays}
    return {".".join(key): array for key, array in arrays.items()} | renamed
