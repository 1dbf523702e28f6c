"""Turn Paddle's JSON into pure IR: its inputs, state and fetches here, and its other ops by kind.

`combine` and `split` become lists, and state that in-place ops changed gets a write-back.
"""

from collections.abc import Sequence
from typing import Any

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import OpResult, SSAValue

from ....dialects.autodiff import NoGradient
from ....dialects.define.call import Call
from ....dialects.define.definition import pd
from ....dialects.define.kinds import BOOLS, TEXT, ListKind
from ....dialects.dist.attributes import MeshAttr
from ....dialects.dist.program import MESH
from ....dialects.errors import PirkitError, ShapeError
from ....dialects.interface import SAVED_STATE
from ....dialects.ir.builder import LAYER_PATH, Builder
from ....dialects.ir.operation import DefinedOp
from ....dialects.ir.program import main_function, new_program
from ....dialects.ir.xdsl_internals import append, location
from ....dialects.types import is_absent, meta_of, meta_of_type
from ...limits import MAX_NESTING
from ..codec import VERSION, Json, full_name, read_type, read_value
from .dist import placed, read_annotation
from .double_grads import HIGHER_GRADS, read_higher_grad
from .loops import read_loop
from .ops import read_op
from .regions import read_branches, read_pylayer
from .reshape_targets import fold_reshape_targets
from .scope import Scope, attributes_of, ids_of

_MALFORMED = (KeyError, TypeError, IndexError, ValueError, AttributeError, OverflowError)
_NAMES = ListKind(TEXT)
_SCRATCH = "dropout_state__non_persistable"
"""A recurrent layer's room for cuDNN. `jit.save` makes it a parameter, but leaves it out of the weights."""


def _read_program(scope: Scope) -> ModuleOp:
    _read_ops(scope, scope.ops)
    for name, (id, original) in scope.variables.items():
        if name in scope.state and (final := scope.values.required(id)) is not original:
            scope.stores[name] = (final, False)
    for name, (value, is_parameter) in scope.stores.items():
        call = Call.flat(pd.write_back, (1,), (meta_of(value),), {"name": name, "is_parameter": is_parameter})
        append(scope.top, pd.write_back.cls.from_call(call, [value], []))
    fold_reshape_targets(scope.top)
    module = new_program(scope.top)
    if scope.mesh is not None:
        main_function(module).attributes[MESH] = MeshAttr(scope.mesh)
    module.location = location(scope.file, 0, 0)
    return module


def _read_ops(scope: Scope, ops: Sequence[Json]) -> None:
    for raw in ops:
        scope.count += 1
        name, line, column = "", scope.count, 0
        try:
            line, column = map(int, raw["line"]) if "line" in raw else (line, column)
            scope.location = location(scope.file, line, column)
            name = "builtin.parameter" if raw["#"] == "p" else full_name(raw["#"])
            _SPECIAL.get(name, read_op)(scope, name, raw)
        except (ShapeError, NoGradient, RecursionError, *_MALFORMED) as error:
            where = f"{scope.file}:{line}" if column else f"{scope.file}: op {line}"
            raise PirkitError(f"{where}: {_cause(name, raw, error)}") from None


def _cause(name: str, raw: Json, error: Exception) -> str:
    if isinstance(error, ShapeError | NoGradient):
        return f"{name}{_layer(raw)}: {error}"
    if isinstance(error, RecursionError):
        return f"{name}: regions or lists are nested more than {MAX_NESTING} deep"
    cause = f"field {error} is missing" if isinstance(error, KeyError) else str(error)
    return f"{name or 'an op'} is malformed: {cause[:200]}"


def _layer(raw: Json) -> str:
    try:
        return f" in {read_value(attributes_of(raw)[LAYER_PATH])}"
    except _MALFORMED:
        return ""


def _read_port(scope: Scope, name: str, raw: Json) -> None:
    given: dict[str, Any]
    if name == "builtin.parameter":
        result, extras, definition = raw["O"], {}, pd.parameter
        given = dict(zip(("is_distributed", "is_parameter", "need_clip", "name"), raw["A"], strict=True))
        is_saved, stops, given["trainable"] = raw.get("OA") or (result["TT"]["D"][1] == [0], 0, 1)
        if not is_saved and _SCRATCH in given["name"]:
            scope.values.current[result["%"]] = _empty(scope)
            return
        if stops:
            extras["stop_gradient"] = BOOLS.encode((True,))
    else:
        result, attributes, definition = raw["O"][0], attributes_of(raw), pd.data
        given = {key: read_value(attributes[key]) for key in ("name", "place") if key in attributes}
        given["persistable"] = "persistable" in attributes and any(read_value(attributes["persistable"]))
        extras = scope.extras(name, {k: v for k, v in attributes.items() if k not in (*definition.attribute, "col")})
    if given["name"] in scope.variables:
        scope.values.alias(result["%"], scope.variables[given["name"]][0])
        return
    tensor = meta_of_type(read_type(result["TT"]))
    if tensor is None:
        raise ShapeError(f"{given['name']!r} is not a dense tensor")
    call = Call.flat(definition, (), (), {**given, "shape": tensor.shape, "dtype": tensor.dtype})
    op = definition.cls.from_call(call, [], [tensor.type], attributes=extras, location=scope.location)
    append(scope.top, op)
    value = op.results[0] if scope.depth else placed(scope, op.results[0], result["TT"])
    scope.variables[given["name"]] = (result["%"], value)
    scope.values.current[result["%"]] = scope.stores.pop(given["name"], [value])[0]
    if given.get("persistable", True):
        scope.state.add(given["name"])


def _read_fetch(scope: Scope, name: str, raw: Json) -> None:
    attributes, value = attributes_of(raw), scope.values.required(raw["I"][0]["%"])
    with Builder(scope.block) as builder:
        builder.location = scope.location
        pd.fetch(value, **{key: read_value(attributes[key]) for key in ("name", "col")})
    scope.values.current.update(dict.fromkeys(ids_of(raw, "O"), value))


def _empty(scope: Scope) -> SSAValue:
    with Builder(scope.block) as builder:
        builder.location = scope.location
        return pd.full(shape=[0], value=0, dtype="uint8").value


def _unused_mask(scope: Scope, id: int) -> SSAValue | None:
    """A fused op without dropout has no mask here. A pipeline for GPUs still hands Paddle's to the gradient."""
    found = scope.values.lookup(id)
    if not isinstance(found, OpResult) or not isinstance(found.op, DefinedOp) or not is_absent(found):
        return None
    results = found.op.DEFINITION.results
    is_mask = not found.op.DEFINITION.has_list_result and "mask" in results[found.index].name
    return _empty(scope) if is_mask else None


def _read_store(scope: Scope, name: str, raw: Json) -> None:
    is_parameter = name == "builtin.set_parameter"
    target = read_value(attributes_of(raw)["parameter_name" if is_parameter else "output_name"])
    value = _unused_mask(scope, raw["I"][0]["%"]) or scope.values.required(raw["I"][0]["%"])
    if target in scope.state:
        scope.values.overwrite(scope.variables[target][0], value)
    elif scope.depth:
        raise ShapeError("state cannot be created inside a region")
    else:
        scope.stores[target] = (value, is_parameter)


def _read_assignment(scope: Scope, name: str, raw: Json) -> None:
    source, target = ids_of(raw, "I")
    scope.values.overwrite(target, scope.values.required(source))
    scope.values.alias(raw["O"][0]["%"], target)


def _read_combine(scope: Scope, name: str, raw: Json) -> None:
    scope.values.lists[raw["O"][0]["%"]] = ids_of(raw, "I")


def _read_split(scope: Scope, name: str, raw: Json) -> None:
    members = scope.values.members(raw["I"][0]["%"])
    if name == "builtin.slice":
        members = [members[read_value(attributes_of(raw)["index"])]]
    for id, member in zip(ids_of(raw, "O"), members, strict=True):
        scope.values.alias(id, member)


_SPECIAL = {
    **dict.fromkeys(("builtin.parameter", "pd_op.data", "pd_op.feed"), _read_port),
    **dict.fromkeys(("builtin.set_parameter", "builtin.shadow_output"), _read_store),
    **dict.fromkeys(("builtin.split", "builtin.slice"), _read_split),
    **dict.fromkeys(("dist_op.shard_tensor", "dist_op.reshard"), read_annotation),
    **dict.fromkeys(HIGHER_GRADS, read_higher_grad),
    "builtin.combine": _read_combine,
    "pd_op.assign_out_": _read_assignment,
    "pd_op.fetch": _read_fetch,
    "pd_op.if": read_branches,
    "pd_op.pylayer": read_pylayer,
    "pd_op.while": read_loop,
}


def read_paddle(document: Any, file: str) -> ModuleOp:
    try:
        header, (region,) = document["base_code"], document["program"]["regions"]
        (block,), is_newer = region["blocks"], header["version"] > VERSION
        saved = _NAMES.coerce(document["saved_state"]) if "saved_state" in document else None
        if header["magic"] != "pir" or not isinstance(block["ops"], list):
            raise ValueError
    except (KeyError, TypeError, ValueError):
        raise PirkitError(
            f"{file}: this JSON is not a Paddle program: it needs base_code and one block of ops"
        ) from None
    scope = Scope(file, block["ops"], _read_ops)
    if is_newer:
        scope.warn("version", f"format version {header['version']} is newer than {VERSION}, the newest known")
    try:
        module = _read_program(scope)
    except ShapeError as error:
        raise PirkitError(f"{file}: its state cannot be stored: {error}") from None
    if saved is not None and set(saved) != scope.state:
        main_function(module).attributes[SAVED_STATE] = _NAMES.encode(saved)
    return module
