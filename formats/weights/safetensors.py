"""`.safetensors`, read by the package of that name."""

from functools import partial
from pathlib import Path

import numpy as np

from ...dialects.errors import PirkitError
from ...dialects.types import to_dtype
from .stored import Region, StoredTensor, Whole

_DTYPES = {"BOOL": "bool", "U8": "uint8", "I8": "int8", "U16": "uint16", "I16": "int16", "I32": "int32", "I64": "int64"}
_DTYPES |= {"U32": "uint32", "U64": "uint64", "F16": "float16", "F32": "float32", "F64": "float64", "C64": "complex64"}


def _read(path: Path, label: str, name: str, region: Region) -> np.ndarray:
    import ml_dtypes  # noqa: F401  (the library asks NumPy for "bfloat16")
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "numpy") as stored:
            return stored.get_slice(name)[region] if region else stored.get_tensor(name)
    except (SafetensorError, OSError, AttributeError, TypeError, ValueError) as error:
        raise PirkitError(f"{label}: {str(error):.300}") from None


def open_safetensors(path: Path, file: str) -> dict[str, Whole]:
    """`file` is its name in messages."""
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "numpy") as stored:
            slices = {name: stored.get_slice(name) for name in stored.offset_keys()}
            declared = {name: (tuple(part.get_shape()), part.get_dtype()) for name, part in slices.items()}
    except (SafetensorError, OSError, ValueError) as error:
        raise PirkitError(f"{file}: this .safetensors file is cut short or damaged: {str(error):.300}") from None
    tensors: dict[str, Whole] = {}
    for name, (shape, code) in declared.items():
        label = f"{file}: cannot read parameter {name!r} of dtype {code}"
        if code != "BF16" and code not in _DTYPES:
            raise PirkitError(label)
        dtype = to_dtype("bfloat16") if code == "BF16" else np.dtype(_DTYPES[code])
        tensors[name] = StoredTensor(shape, dtype, partial(_read, path.absolute(), label, name))
    return tensors
