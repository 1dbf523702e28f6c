"""Read the ops that pirkit defines.

Constant operands become attributes, and an in-place op becomes a new value that later readers see.
"""

import marshal
import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from xdsl.ir import Attribute, SSAValue

from ....dialects.define.call import Call
from ....dialects.define.definition import AT_RUN_TIME, OPS, Op, pd
from ....dialects.define.kinds import ListKind
from ....dialects.errors import ShapeError, Unsupported
from ....dialects.ir.builder import LAYER_PATH
from ....dialects.ir.operation import DefinedOp
from ....dialects.ir.xdsl_internals import append
from ....dialects.types import ABSENT, DYNAMIC, Meta, is_absent, meta, meta_of, meta_of_type
from ..codec import Json, read_extra, read_type, read_value
from .regions import is_partitioned, read_unknown, reshaped_like, with_unknown_sizes
from .scope import Scope, attributes_of, ids_of, overstates
from .values import Constant, Id

_CONSTANTS = {"1.full", "1.full_int_array", "1.assign_value"}
_INTO_FIRST_OPERAND = {"pd_op.full_", "pd_op.assign_value_"}
_COPIES = {"pd_op.share_data_": "pd_op.assign", "pd_op.memcpy": "pd_op.assign"}
# Paddle declares these results with another dtype or shape than its kernel gives.
_MISDECLARED = {"all", "any", "equal_all", "matrix_rank", "matrix_rank_tol", "matrix_rank_atol_rtol", "unique"}
_MISDECLARED |= {"lu_unpack", "slogdet"}
_ANY_LAYER: Json = {"#": "0.a_str", "D": ""}


def _refined(declared: Attribute, inferred: Meta | None, is_scratch: bool, is_derived: bool) -> Attribute:
    """Both know the result's shape in part. Paddle's word on saved and scratch results is not reliable.

    What it has derived from a wrong type counts for nothing.
    """
    given = meta_of_type(declared)
    if given is inferred or declared is ABSENT:
        return declared
    if not is_derived and given is not None and inferred is not None and given.admits(inferred.shape, inferred.dtype):
        return meta([b if a == DYNAMIC else a for a, b in zip(given.shape, inferred.shape)], given.dtype).type
    if not is_scratch:
        raise ShapeError(f"its result is declared {declared}, but is {inferred or 'absent'}")
    return ABSENT if inferred is None else inferred.type


def _as_declared(raw: Json) -> Json:
    """For a variable that has no value yet, Paddle saves a scalar `full` and declares the type that it will get."""
    tensor = meta_of_type(read_type(raw["O"][0]["TT"]))
    if tensor is None or not tensor.ndim or read_value(attributes_of(raw)["shape"]):
        return raw
    shape = {"N": "shape", "AT": {"#": "1.a_intarray", "D": [abs(size) for size in tensor.shape]}}
    return {**raw, "A": [shape if entry["N"] == "shape" else entry for entry in raw["A"]]}


def read_op(scope: Scope, name: str, raw: Json) -> None:
    if raw["#"] == "1.full":
        raw = _as_declared(raw)
    if raw["#"] in _CONSTANTS and (constant := _constant(scope, name, raw)):
        scope.values.current[raw["O"][0]["%"]] = constant
        return
    name, operands = _COPIES.get(name, name), ids_of(raw, "I")
    definition = OPS.get(name) or OPS.get(name.removesuffix("_"))
    if definition in (None, pd.write_back, pd.parameter) or name.startswith("dist.") or is_partitioned(raw):
        read_unknown(scope, name, raw)
        return
    assert definition is not None
    target = operands.pop(0) if name in _INTO_FIRST_OPERAND else None
    try:
        op = _build(scope, definition, raw, operands)
    except Unsupported as error:
        scope.warn(name, f"op {name} with {error.form} is kept, but cannot be run, fused or split")
        read_unknown(scope, name, raw)
        return
    append(scope.block, op)
    overwritten = {"out": target} if target else _overwritten(scope, op, operands) if name.endswith("_") else {}
    for spec, entry, id in zip(definition.results, op.nested_results(), ids_of(raw, "O")):
        scope.define(id, entry)
        if buffer := overwritten.get(spec.name):
            for member, value in zip(scope.values.members(buffer), entry if spec.is_list else [entry]):
                if not is_absent(value):
                    scope.values.overwrite(member, value)
            scope.values.alias(id, buffer)


def _overwritten(scope: Scope, op: DefinedOp, operands: Sequence[Id]) -> dict[str, Id]:
    definition = op.DEFINITION
    if callable(definition.in_place) and not op.call.is_in_place:
        return {}
    ids = dict(zip((spec.name for spec in definition.operands), operands))
    usual = {definition.results[0].name: "out_grad" if "out_grad" in ids else next(iter(ids), "")}
    return {result: ids.get(operand) for result, operand in (definition.overwrites or usual).items()}


@lru_cache(maxsize=1024)
def _rounded(number: float, dtype: str, spelling: str) -> float:
    """The spelling keeps -0.0 apart from 0.0."""
    with np.errstate(all="ignore"):
        return np.asarray(number).astype(meta((), dtype).dtype).item()


def _constant(scope: Scope, name: str, raw: Json) -> Constant | None:
    attributes = {entry["N"]: entry["AT"] for entry in raw["A"]}
    numbers = read_value(attributes["values" if name == "pd_op.assign_value" else "value"])
    if name == "pd_op.full":
        shape, dtype = read_value(attributes["shape"]), read_value(attributes["dtype"])
        if not 0 <= math.prod(shape) <= 16 or dtype == "bool" or not (dtype[0] in "fb" or abs(numbers) < 2**63):
            return None
        numbers = [_rounded(numbers, dtype, repr(numbers))] * math.prod(shape)
    block, where = scope.block, scope.location

    def build() -> SSAValue:
        op = _build(scope, OPS[name], raw, [])
        op.location = where
        block.add_op(op)
        return op.results[0]

    return Constant(numbers, build)


class _Template(NamedTuple):
    """What ops that are spelled alike have in common. Layers repeat, so each spelling is read once."""

    call: Call
    types: list[Attribute]
    result_sizes: list[int]
    extras: dict[str, Attribute]
    corrected: list[int]
    """The results whose declared type is wrong."""


def _build(scope: Scope, definition: Op, raw: Json, operands: Sequence[Id]) -> DefinedOp:
    attributes, values = attributes_of(raw), scope.values
    fed = [spec for spec in definition.fed if not spec.own and spec.name not in attributes]
    if len(operands) != len(definition.operands) + len(fed):
        raise ShapeError(f"it takes {len(definition.operands) + len(fed)} operands, not {len(operands)}")
    flat: list[SSAValue] = []
    sizes: list[int] = []
    for spec, id in zip(definition.operands, operands):
        tensors = values.tensors(id) if spec.is_list else [tensor] if (tensor := values.tensor(id)) else []
        if not tensors and not spec.optional:
            raise ShapeError(f"operand {spec.name} is absent")
        # Clipping by the global norm leaves a scalar's gradient a vector, which weight decay and the update then meet.
        if spec.name == "grad" and definition.operands[0].name == "param":
            tensors = [reshaped_like(scope, *pair) for pair in zip(tensors, flat)]
        elif definition is pd.add_n:
            widest = max(tensors, key=lambda tensor: meta_of(tensor).ndim)
            tensors = [reshaped_like(scope, tensor, widest) for tensor in tensors]
        flat += tensors
        sizes.append(len(tensors))
    fed_ids, supplied = dict(zip([spec.name for spec in fed], operands[len(definition.operands) :])), dict[str, Any]()
    for attribute in definition.fed:
        tensors = []
        if id := fed_ids.get(attribute.name):
            if (numbers := values.numbers(id)) is None:
                supplied[attribute.name], tensors = AT_RUN_TIME, values.tensors(id)
            else:
                supplied[attribute.name] = numbers if isinstance(attribute.kind, ListKind) else numbers[0]
        flat += tensors
        sizes.append(len(tensors))
    for key in definition.random_keys:
        supplied[key] = scope.keys = scope.keys + 1
    if (layer := attributes.get(LAYER_PATH)) is not None:
        attributes[LAYER_PATH] = _ANY_LAYER
    signature = (definition, tuple(sizes), tuple(map(meta_of, flat)), not scope.corrected.isdisjoint(flat))
    key = (signature, repr(supplied), marshal.dumps((attributes, [result["TT"] for result in raw["O"]]), 2))
    if (found := scope.templates.get(key)) is None:
        found = scope.templates[key] = _template(scope, *signature, attributes, supplied, raw["O"])
    op = definition.cls.from_call(found.call, flat, found.types, found.result_sizes, found.extras, scope.location)
    if layer is not None:
        op.attributes[LAYER_PATH] = read_extra(layer)
    if found.corrected:
        scope.corrected.update(op.results[index] for index in found.corrected)
    return op


def _template(
    scope: Scope,
    definition: Op,
    sizes: tuple[int, ...],
    metas: tuple[Meta, ...],
    is_derived: bool,
    attributes: dict[str, Json],
    supplied: dict[str, Any],
    results: Sequence[Json],
) -> _Template:
    known = [key for key in attributes if key in definition.attribute]
    given = {key: read_value(attributes.pop(key)) for key in known} | supplied
    if definition is pd.reshape and 0 in metas[0].shape and given["shape"] is not AT_RUN_TIME:
        # For an empty tensor, Paddle takes a 0 in the target for a size.
        target = meta_of_type(read_type(results[0]["TT"]))
        given |= {"shape": target.shape, "allow_zero": True} if target and target.is_static else {}
    call = Call.flat(definition, sizes, metas, given)
    # Where a slice's bounds come from tensors, Paddle declares the sizes that stand-ins for them give, mostly 0.
    is_derived |= definition in (pd.slice, pd.strided_slice) and call.operand_count < len(metas)
    types, result_sizes, declared = _result_types(call, results, is_derived)
    if call.relation is None and is_derived:
        types = list(map(with_unknown_sizes, types))
    if definition is pd.affine_grid and call.relation is None and metas[0].shape[1:] == (2, 3):
        # With a size from a tensor, Paddle declares the grid of a volume.
        types = [meta([metas[0].shape[0], DYNAMIC, DYNAMIC, 2], metas[0].dtype).type]
    corrected = [index for index, pair in enumerate(zip(declared, types)) if overstates(*pair)]
    return _Template(call, types, result_sizes, scope.extras(definition.name, attributes), corrected)


def _result_types(
    call: Call, results: Sequence[Json], is_derived: bool
) -> tuple[list[Attribute], list[int], list[Attribute]]:
    """The types, how many of them each result has, and the types that the file declares."""
    specs, relation = call.op.results, call.relation
    if len(results) != len(specs):
        raise ShapeError(f"it has {len(specs)} results, not {len(results)}")
    types: list[Attribute] = []
    sizes: list[int] = []
    stated: list[Attribute] = []
    for index, (spec, result) in enumerate(zip(specs, results)):
        type = result["TT"]
        declared = [read_type(item) for item in (type["D"] if type["#"] == "0.t_vec" else [type])]
        refined = declared
        if relation is not None:
            inferred = relation.result_metas[len(types) : len(types) + relation.result_sizes[index]]
            if spec.is_list and type["#"] == "NULL":
                declared = [ABSENT] * len(inferred)
            if len(declared) != len(inferred):
                raise ShapeError(f"result {spec.name} has {len(inferred)} tensors, not {len(declared)}")
            is_scratch = spec.name != call.op.main_result or is_derived or call.op.short_name in _MISDECLARED
            refined = [_refined(*pair, is_scratch, is_derived) for pair in zip(declared, inferred)]
        types += refined
        stated += declared
        sizes.append(len(declared))
    return types, sizes, stated
