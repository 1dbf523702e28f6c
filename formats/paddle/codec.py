"""Types and attributes as Paddle's JSON spells them."""

import json
import math
from functools import lru_cache
from typing import Any

from xdsl.dialects import builtin
from xdsl.ir import Attribute

from ...dialects.define import kinds
from ...dialects.define.kinds import Kind, ListKind, python_value
from ...dialects.errors import ShapeError
from ...dialects.ir.opaque import OpaqueAttr, OpaqueType
from ...dialects.types import ABSENT, Meta, meta, meta_of_type
from ..limits import MAX_DIMENSIONS, MAX_NESTING

Json = dict[str, Any]

VERSION = 4
DIALECTS = {"0": "builtin", "1": "pd_op", "2": "cf", "3": "custom_op", "4": "dist_op"}
ELEMENTS = {
    "bool": "bool",
    "i8": "int8",
    "i16": "int16",
    "i32": "int32",
    "i64": "int64",
    "ui8": "uint8",
    "f16": "float16",
    "bf16": "bfloat16",
    "f32": "float32",
    "f64": "float64",
    "c64": "complex64",
    "c128": "complex128",
}
_DTYPES = {f"0.t_{tag}": name for tag, name in ELEMENTS.items()}
_TAGS = {name: tag for tag, name in _DTYPES.items()}
_PLACES = ("undefined", "cpu", "gpu", "gpu_pinned", "xpu")
DISTRIBUTED = "4.t_dist_dtensor"
NULL: Json = {"#": "NULL"}


@lru_cache(maxsize=4096)
def full_name(tag: str) -> str:
    number, _, name = tag.partition(".")
    return f"{DIALECTS[number]}.{name}" if number in DIALECTS else tag


@lru_cache(maxsize=4096)
def op_tag(name: str) -> str:
    dialect, _, rest = name.partition(".")
    return next((f"{number}.{rest}" for number, known in DIALECTS.items() if known == dialect), name)


compact = json.JSONEncoder(separators=(",", ":"), ensure_ascii=False).encode


def read_type(type: Json) -> Attribute:
    type = type["D"][0] if type["#"] == DISTRIBUTED else type
    if type["#"] == "0.t_dtensor" and (dtype := _DTYPES.get(type["D"][0]["#"])):
        if len(shape := type["D"][1]) > MAX_DIMENSIONS or not all(isinstance(size, int) for size in shape):
            raise ShapeError(f"{shape!r:.80} is not a shape of at most {MAX_DIMENSIONS} whole numbers")
        # Paddle multiplies unknown sizes as -1, so any negative size is unknown.
        return meta([max(size, -1) for size in shape], dtype).type
    return ABSENT if type["#"] == "NULL" else OpaqueType(compact(type))


@lru_cache(maxsize=4096)
def tensor_type(tensor: Meta) -> Json:
    if tensor.dtype.name not in _TAGS:
        raise ShapeError(f"Paddle's files have no dtype {tensor.dtype.name}")
    return {"#": "0.t_dtensor", "D": [{"#": _TAGS[tensor.dtype.name]}, tensor.shape, "NCHW", [], 0]}


def write_type(type: Attribute) -> Json:
    if (tensor := meta_of_type(type)) is not None:
        return tensor_type(tensor)
    if isinstance(type, OpaqueType):
        return json.loads(type.data)
    if type != ABSENT:
        raise ShapeError(f"Paddle has no type {type}")
    return NULL


def read_value(attribute: Json) -> Any:
    tag = attribute["#"]
    if "VD" in attribute:
        return float(attribute["VD"])
    data = attribute["D"]
    if tag == "0.a_array":
        return [read_value(item) for item in data]
    if tag == "1.a_place":
        kind, index, device = data
        return f"{kind}:{index}:{device}" if kind >= len(_PLACES) else _PLACES[kind] + f":{index}" * (kind > 1)
    return data[1] if tag == "1.a_scalar" else data


def write_value(kind: Kind, value: Any) -> Json:
    if isinstance(kind, ListKind):
        items = [write_value(kind.item, item) for item in value] if kind.tag == "0.a_array" else value
        return {"#": kind.tag, "D": items}
    if isinstance(value, float) and not math.isfinite(value):
        # Paddle writes "NaN", but reads only "NAN".
        return {"#": kind.tag, "VD": "NAN" if math.isnan(value) else "INF" if value > 0 else "-INF"}
    if kind is kinds.PLACE:
        name, index, device = [*str(value).split(":", 2), "", ""][:3]
        code = _PLACES.index(name) if name in _PLACES else int(name) if name.isdigit() else 0
        value = [code, int(index) if index.isdigit() else 0, device]
    return {"#": kind.tag, "D": value or "Undefined(ALL_DTYPE)" if kind is kinds.DTYPE else value}


_PLAIN = {kind.tag: kind for kind in (kinds.BOOL, kinds.INT32, kinds.INT64, kinds.FLOAT32, kinds.FLOAT64, kinds.TEXT)}


def read_extra(attribute: Json, depth: int = 0) -> Attribute:
    """An attribute that no op definition mentions."""
    if kind := _PLAIN.get(attribute["#"]):
        return kind.encode(kind.coerce(read_value(attribute)))
    if attribute["#"] == "0.a_array":
        if depth >= MAX_NESTING:
            raise ShapeError(f"an attribute's lists are nested more than {MAX_NESTING} deep")
        return builtin.ArrayAttr([read_extra(item, depth + 1) for item in attribute["D"]])
    return OpaqueAttr(compact(attribute))


def write_extra(attribute: Any) -> Json | None:
    """None for an attribute that Paddle cannot hold."""
    if isinstance(attribute, OpaqueAttr):
        return json.loads(attribute.data)
    if isinstance(attribute, builtin.ArrayAttr):
        items = [write_extra(item) for item in attribute.data]
        return None if None in items else {"#": "0.a_array", "D": items}
    value = python_value(attribute)
    if isinstance(attribute, builtin.StringAttr | builtin.BytesAttr):
        return write_value(kinds.TEXT, value)
    if isinstance(attribute, builtin.IntegerAttr):
        return write_value(
            kinds.BOOL if isinstance(value, bool) else _PLAIN.get(f"0.a_{attribute.type}", kinds.INT64), value
        )
    if isinstance(attribute, builtin.FloatAttr):
        return write_value(_PLAIN.get(f"0.a_{attribute.type}", kinds.FLOAT64), value)
    return None
