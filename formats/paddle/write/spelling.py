"""The JSON text of the parts of an op. Layers repeat, so each distinct part is spelled once."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from xdsl.dialects.builtin import IntegerAttr, StringAttr
from xdsl.ir import Attribute, SSAValue

from ....dialects.define import kinds
from ....dialects.define.call import Call
from ....dialects.define.definition import AT_RUN_TIME, pd
from ....dialects.define.kinds import IntKind, Kind, ListKind, fits_float32
from ....dialects.errors import ShapeError
from ....dialects.ir.operation import DefinedOp
from ....dialects.types import Meta, is_absent, meta, meta_of_type
from ..codec import NULL, compact, op_tag, tensor_type, write_extra, write_type, write_value

Flags = tuple[tuple[str, tuple[bool, ...]], ...]
"""Attributes with an entry for each result."""
_SHAPE = ListKind(kinds.INT64, "1.a_intarray")
_remembered = lru_cache(maxsize=1 << 14)


def entry_text(name: str, kind: Kind, value: Any) -> str:
    return _entry_text(name, kind, value, repr(value))


@_remembered
def _entry_text(name: str, kind: Kind, value: Any, shown: str) -> str:
    """`shown` keeps -0.0 apart from 0.0."""
    return compact({"AT": write_value(kind, value), "N": name})


def extra_text(name: str, attribute: Attribute) -> str | None:
    """None for an attribute that Paddle cannot hold."""
    # Other attributes may hold floats, and -0.0 equals 0.0.
    is_exact = type(attribute) in (StringAttr, IntegerAttr)
    return (_remembered_extra_text if is_exact else _extra_text)(name, attribute)


def _extra_text(name: str, attribute: Attribute) -> str | None:
    extra = write_extra(attribute)
    return None if extra is None else compact({"AT": extra, "N": name})


_remembered_extra_text = _remembered(_extra_text)


@_remembered
def _tensor_text(tensor: Meta) -> str:
    return compact(tensor_type(tensor))


def type_text(entry: SSAValue | list[SSAValue]) -> str:
    if isinstance(entry, list):
        members = ",".join(map(type_text, entry))
        return compact(NULL) if all(map(is_absent, entry)) else f'{{"#":"0.t_vec","D":[{members}]}}'
    tensor = meta_of_type(entry.type)
    return _tensor_text(tensor) if tensor else compact(write_type(entry.type))


@_remembered
def _flags_text(flags: Flags, results: int) -> str:
    found = dict(flags)
    if results and len(found.get("stop_gradient", ())) != results:
        found["stop_gradient"] = (False,) * results
    return ",".join(entry_text(key, kinds.BOOLS, value) for key, value in found.items() if len(value) == results)


@_remembered
def _tag_text(name: str) -> str:
    return compact(op_tag(name))


def op_text(
    name: str,
    operands: Sequence[int],
    results: Sequence[int],
    types: Sequence[str],
    attributes: Sequence[str],
    flags: Flags,
    regions: Sequence[str],
) -> str:
    reads = ",".join([f'{{"%":{id}}}' for id in operands])
    makes = ",".join([f'{{"%":{id},"TT":{type}}}' for id, type in zip(results, types)])
    tag, more = _tag_text(name), f',"regions":[{",".join(regions)}]' if regions else ""
    notes = _flags_text(flags, len(types))
    return f'{{"#":{tag},"A":[{",".join(attributes)}],"I":[{reads}],"O":[{makes}],"OA":[{notes}]{more}}}'


def parameter_text(op: DefinedOp, id: int) -> str:
    given = {"is_distributed": False, "is_parameter": True, "need_clip": True, "trainable": False, **op.call.attributes}
    fields = [*(int(given[key]) for key in ("is_distributed", "is_parameter", "need_clip")), op["name"]]
    result = {"%": id, "TT": write_type(op.results[0].type)}
    flags = [1, int("stop_gradient" in op.attributes), int(given["trainable"])]
    return compact({"#": "p", "A": fields, "DA": [], "O": result, "OA": flags, "QA": []})


class Constant(NamedTuple):
    """The op that supplies an attribute which Paddle takes as an operand."""

    name: str
    type: str
    attributes: Sequence[str]


def _constant(kind: Kind, value: Any) -> Constant:
    if isinstance(kind, ListKind):
        name, shape, dtype = "pd_op.full_int_array", (len(value),), "int64"
        attributes = [entry_text("value", kinds.LONGS, value)]
    else:
        name, shape = "pd_op.full", (1,)
        is_single = fits_float32(value) and kind is not kinds.STRICT_FLOAT64
        dtype = f"int{kind.bits}" if isinstance(kind, IntKind) else "float32" if is_single else "float64"
        attributes = [entry_text("shape", _SHAPE, shape), entry_text("value", kinds.FLOAT64, float(value))]
    attributes += [entry_text("dtype", kinds.DTYPE, dtype), entry_text("place", kinds.PLACE, "cpu")]
    return Constant(name, _tensor_text(meta(shape, dtype)), attributes)


class Spelling(NamedTuple):
    attributes: Sequence[str]
    fed: Sequence[Constant | str]
    """The operands that stand for attributes: a constant, or the name of one that is computed at run time."""


@_remembered
def spelling_of(call: Call) -> Spelling:
    op, attributes, fed = call.op, list[str](), list[Constant | str]()
    if not op.name.startswith("pd_op."):
        raise ShapeError("Paddle has no such op")
    for spec in op.attributes:
        value = call.attributes[spec.name]
        if spec.own:
            # Random keys only name a stream, and the rest of an input's attributes are written as flags or weights.
            if value != spec.default and not spec.is_random_key and op is not pd.data:
                raise ShapeError(f"Paddle's op has no attribute {spec.name}")
        elif spec.fed:
            fed.append(spec.name if value is AT_RUN_TIME else _constant(spec.kind, value))
        elif spec.kind is kinds.SCALAR and (fits_float32(value) or call.metas[0].dtype == "float32"):
            attributes.append(entry_text(spec.name, kinds.FLOAT32, kinds.to_float32(value)))
        else:
            attributes.append(entry_text(spec.name, spec.kind, value))
    return Spelling(attributes, fed)
