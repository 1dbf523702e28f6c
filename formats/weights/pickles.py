"""The arrays in a pickle, as `paddle.save` writes it.

Nothing that the file names is called, not even NumPy: stand-ins record the arguments, and we build the arrays.
"""

import io
import pickle
import pickletools
from typing import Any

import numpy as np

_MOST_OPCODES = 5_000_000
_DEEPEST_TUPLE = 32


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


def _latin1(text: str, encoding: str) -> bytes:
    return text.encode("latin1")


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        # Lambdas, because a pickle can set the attributes of what it is given.
        found = {
            ("collections", "OrderedDict"): lambda *items: dict(*items),
            ("_codecs", "encode"): lambda *arguments: _latin1(*arguments),
            ("__builtin__", "bytes"): lambda: b"",
            ("numpy", "ndarray"): lambda: None,
            ("numpy", "dtype"): lambda *arguments: _DType(*arguments),
            ("numpy._core.multiarray", "scalar"): lambda dtype, data: _Array(data, dtype, (), "C"),
            ("numpy._core.multiarray", "_reconstruct"): lambda *_: _Array(),
            ("numpy._core.numeric", "_frombuffer"): lambda *arguments: _Array(*arguments),
        }.get((module.replace("numpy.core", "numpy._core"), name))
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
    if isinstance(value, tuple) and len(value) == 2:
        value = value[1]  # a Paddle tensor: its name and its array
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


def unpickle_arrays(data: bytes) -> dict[str, np.ndarray]:
    """By the names in the file, and by Paddle's own names for them. A damaged pickle can raise anything."""
    _check_sizes(data)
    loaded = dict(_Unpickler(io.BytesIO(data), encoding="latin1").load())
    arrays = {name: x for name, value in loaded.items() if isinstance(name, str) and (x := _array(value)) is not None}
    # Older protocols cannot hold 4 GiB, so Paddle cuts such a tensor into slices.
    for name, cut in dict(loaded.get("UnpackBigParamInfor@@", {})).items():
        arrays[name] = np.concatenate([arrays.pop(key) for key in cut["slices"]]).reshape(cut["OriginShape"])
    renamed = dict(loaded.get("StructuredToParameterName@@", {}))
    renamed |= {key: value[0] for key, value in loaded.items() if isinstance(value, tuple) and key in arrays}
    return arrays | {name: arrays[key] for key, name in renamed.items() if key in arrays and isinstance(name, str)}
