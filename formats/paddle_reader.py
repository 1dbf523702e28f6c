"""Turn Paddle's JSON into pure IR.

Constant operands become attributes, `combine` and `split` become lists, and an in-place op becomes a new value
that later readers see, with a write-back if it changed state.
"""

import math
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from xdsl.dialects.builtin import ModuleOp, StringAttr
from xdsl.ir import Attribute, Block, Operation, Region, SSAValue

from ..dialects.builder import LAYER_PATH, Builder
from ..dialects.call import Call
from ..dialects.control_flow import IfOp, WhileOp, YieldOp
from ..dialects.definition import AT_RUN_TIME, OPS, Op, pd
from ..dialects.errors import PirkitError, PirkitWarning, ShapeError, suggest
from ..dialects.kinds import BOOLS, ListKind
from ..dialects.opaque import OpaqueOp
from ..dialects.operation import DefinedOp
from ..dialects.program import location, new_program
from ..dialects.signature import call_by_name
from ..dialects.types import ABSENT, DYNAMIC, Meta, is_absent, meta, meta_of, meta_of_type
from .paddle_codec import VERSION, Json, full_name, read_extra, read_type, read_value
from .paddle_values import Constant, Id, Values

MAX_NESTING = 64
_CONSTANTS = {"1.full", "1.full_int_array", "1.assign_value"}
_INTO_FIRST_OPERAND = {"pd_op.full_", "pd_op.assign_value_"}
_COPIES = {"pd_op.share_data_": "pd_op.assign", "pd_op.memcpy": "pd_op.assign"}
# Attributes that Paddle may put on any op, and that change no result.
_NOTES = {LAYER_PATH, "op_role", "chunk_id", "persistable", "stop_gradient", "trainable", "comp_op_name", "origin_id"}
_NOTES |= {"op_callstack", "op_namescope", "op_device", "fwd_recompute_id", "bwd_recompute_id", "op_dist_attr"}
_NOTES |= {"use_cudnn", "use_mkldnn", "use_onednn", "exhaustive_search", "sym_shape_str"}


def _attributes(raw: Json) -> dict[str, Json]:
    return {entry["N"]: entry["AT"] for key in ("A", "OA") for entry in raw.get(key, ())}


def _ids(raw: Json, key: str) -> list[Id]:
    return [entry["%"] for entry in raw[key]]


def _blocks(raw: Json) -> Iterator[Json]:
    return (block for region in raw.get("regions", ()) for block in region["blocks"])


def _refined(declared: Attribute, inferred: Meta | None, is_scratch: bool) -> Attribute:
    """Both know the result's shape in part. Paddle's word on saved and scratch results is not reliable."""
    given = meta_of_type(declared)
    if given is inferred or declared is ABSENT:
        return declared
    if given is not None and inferred is not None and given.admits(inferred.shape, inferred.dtype):
        return meta([b if a == DYNAMIC else a for a, b in zip(given.shape, inferred.shape)], given.dtype).type
    if not is_scratch:
        raise ShapeError(f"its result is declared {declared}, but is {inferred or 'absent'}")
    return ABSENT if inferred is None else inferred.type


class _Reader:
    def __init__(self, file: str) -> None:
        self.file = file
        self.values = Values()
        self.top = self.block = Block()
        self.depth = self.count = self.keys = 0
        self.location = location(file, 0, 0)
        self.ports: dict[str, tuple[Id, SSAValue]] = {}
        self.state: set[str] = set()
        self.stores: dict[str, tuple[SSAValue, bool]] = {}
        self.warned: set[str] = set()

    def warn(self, key: str, message: str) -> None:
        if key not in self.warned:
            self.warned.add(key)
            warnings.warn(f"{self.file}: {message}", PirkitWarning, stacklevel=2)

    def read_program(self, block: Json) -> ModuleOp:
        self.read_ops(block["ops"])
        with Builder(self.top):
            for name, (id, original) in self.ports.items():
                if name in self.state and (final := self.values.required(id)) is not original:
                    self.stores[name] = (final, False)
            for name, (value, is_parameter) in self.stores.items():
                pd.write_back(value, name=name, is_parameter=is_parameter)
        module = new_program(self.top)
        module.location = location(self.file, 0, 0)
        return module

    def read_ops(self, ops: Sequence[Json]) -> None:
        for raw in ops:
            self.count += 1
            name, line = "", raw.get("line") if isinstance(raw, dict) else None
            self.location = location(self.file, *(line or (self.count, 0)))
            where = f"{self.file}:{line[0]}" if line else f"{self.file}: op {self.count}"
            try:
                name = "builtin.parameter" if raw["#"] == "p" else full_name(raw["#"])
                _SPECIAL.get(name, _Reader.read_op)(self, name, raw)
            except ShapeError as error:
                layer = _attributes(raw).get(LAYER_PATH) if name != "builtin.parameter" else None
                raise PirkitError(f"{where}: {name}{f' in {read_value(layer)}' if layer else ''}: {error}") from None
            except (KeyError, TypeError, IndexError, ValueError, AttributeError, OverflowError) as error:
                cause = f"field {error} is missing" if isinstance(error, KeyError) else str(error)
                raise PirkitError(f"{where}: {name or 'an op'} is malformed: {cause[:200]}") from None

    def add(self, op: Operation) -> None:
        op.location = self.location
        self.block.add_op(op)

    def extras(self, name: str, attributes: dict[str, Json], known: bool = True) -> dict[str, Attribute]:
        found: dict[str, Attribute] = {}
        for key, attribute in attributes.items():
            if key in ("stop_gradient", "persistable"):
                if any(flags := BOOLS.coerce(read_value(attribute))):
                    found[key] = BOOLS.encode(flags)
                continue
            if known and key not in _NOTES:
                self.warn(f"{name}.{key}", f"attribute {key} of {name} is unknown; it is kept, but has no effect here")
            found[key] = read_extra(attribute)
        return found

    def read_op(self, name: str, raw: Json) -> None:
        if raw["#"] in _CONSTANTS and (constant := self.constant(name, raw)):
            self.values.current[raw["O"][0]["%"]] = constant
            return
        name, operands = _COPIES.get(name, name), _ids(raw, "I")
        definition = OPS.get(name) or OPS.get(name.removesuffix("_"))
        if (
            definition is None
            or definition is pd.write_back
            or definition is pd.parameter
            or definition.name.startswith("dist.")
        ):
            self.read_unknown(name, raw)
            return
        target = operands.pop(0) if name in _INTO_FIRST_OPERAND else None
        op = self.build(definition, raw, operands)
        self.block.add_op(op)
        overwritten = {"out": target} if target else self.overwritten(op, operands) if name.endswith("_") else {}
        for spec, entry, id in zip(definition.results, op.nested_results(), _ids(raw, "O")):
            self.define(id, entry)
            if buffer := overwritten.get(spec.name):
                for member, value in zip(self.values.members(buffer), entry if spec.is_list else [entry]):
                    if not is_absent(value):
                        self.values.overwrite(member, value)
                self.values.alias(id, buffer)

    def overwritten(self, op: DefinedOp, operands: Sequence[Id]) -> dict[str, Id]:
        definition = op.DEFINITION
        if callable(definition.in_place) and not call_by_name(definition.in_place, dict(op.call.attributes)):
            return {}
        ids = dict(zip((spec.name for spec in definition.operands), operands))
        usual = {definition.results[0].name: "out_grad" if "out_grad" in ids else next(iter(ids), "")}
        return {result: ids.get(operand) for result, operand in (definition.overwrites or usual).items()}

    def define(self, id: Id, entry: SSAValue | list[SSAValue]) -> None:
        if isinstance(entry, list):
            self.values.lists[id] = [(id, i) for i in range(len(entry))]
            self.values.current.update(zip(self.values.lists[id], entry))
        else:
            self.values.current[id] = entry

    def constant(self, name: str, raw: Json) -> Constant | None:
        attributes = {entry["N"]: entry["AT"] for entry in raw["A"]}
        numbers = read_value(attributes["values" if name == "pd_op.assign_value" else "value"])
        if name == "pd_op.full":
            shape, dtype = read_value(attributes["shape"]), read_value(attributes["dtype"])
            if not 0 <= math.prod(shape) <= 16 or dtype == "bool" or not (dtype[0] in "fb" or abs(numbers) < 2**63):
                return None
            with np.errstate(all="ignore"):
                numbers = [np.asarray(numbers).astype(meta((), dtype).dtype).item()] * math.prod(shape)
        block, where = self.block, self.location

        def build() -> SSAValue:
            op = self.build(OPS[name], raw, [])
            op.location = where
            block.add_op(op)
            return op.results[0]

        return Constant(numbers, build)

    def build(self, definition: Op, raw: Json, operands: Sequence[Id]) -> DefinedOp:
        attributes = _attributes(raw)
        known = [key for key in attributes if key in definition.attribute]
        given: dict[str, Any] = {key: read_value(attributes.pop(key)) for key in known}
        fed = [spec for spec in definition.fed if not spec.own and spec.name not in given]
        if len(operands) != len(definition.operands) + len(fed):
            raise ShapeError(f"it takes {len(definition.operands) + len(fed)} operands, not {len(operands)}")
        flat: list[SSAValue] = []
        sizes: list[int] = []
        for spec, id in zip(definition.operands, operands):
            tensors = self.values.tensors(id) if spec.is_list else list(filter(None, [self.values.tensor(id)]))
            if not tensors and not spec.optional:
                raise ShapeError(f"operand {spec.name} is absent")
            flat += tensors
            sizes.append(len(tensors))
        fed_ids = dict(zip((spec.name for spec in fed), operands[len(definition.operands) :]))
        for attribute in definition.fed:
            tensors = []
            if id := fed_ids.get(attribute.name):
                if (numbers := self.values.numbers(id)) is None:
                    given[attribute.name], tensors = AT_RUN_TIME, self.values.tensors(id)
                else:
                    given[attribute.name] = numbers if isinstance(attribute.kind, ListKind) else numbers[0]
            flat += tensors
            sizes.append(len(tensors))
        if "key" in definition.attribute:
            given["key"] = self.keys = self.keys + 1
        call = Call.flat(definition, tuple(sizes), tuple(map(meta_of, flat)), given)
        types, result_sizes = self.result_types(call, raw["O"])
        return definition.cls.from_call(
            call, flat, types, result_sizes, self.extras(definition.name, attributes), self.location
        )

    def result_types(self, call: Call, results: Sequence[Json]) -> tuple[list[Attribute], list[int]]:
        specs, relation = call.op.results, call.relation
        if len(results) != len(specs):
            raise ShapeError(f"it has {len(specs)} results, not {len(results)}")
        types: list[Attribute] = []
        sizes: list[int] = []
        for index, (spec, result) in enumerate(zip(specs, results)):
            type = result["TT"]
            declared = [read_type(item) for item in (type["D"] if type["#"] == "0.t_vec" else [type])]
            if relation is not None:
                inferred = relation.result_metas[len(types) : len(types) + relation.result_sizes[index]]
                if spec.is_list and type["#"] == "NULL":
                    declared = [ABSENT] * len(inferred)
                if len(declared) != len(inferred):
                    raise ShapeError(f"result {spec.name} has {len(inferred)} tensors, not {len(declared)}")
                declared = [_refined(*pair, is_scratch=index > 0) for pair in zip(declared, inferred)]
            types += declared
            sizes.append(len(declared))
        return types, sizes

    def read_port(self, name: str, raw: Json) -> None:
        given: dict[str, Any]
        if name == "builtin.parameter":
            result, extras, definition = raw["O"], {}, pd.parameter
            given = dict(zip(("is_distributed", "is_parameter", "need_clip", "name"), raw["A"], strict=True))
            _, stops, given["trainable"] = raw.get("OA") or (1, 0, 1)
            if stops:
                extras["stop_gradient"] = BOOLS.encode((True,))
        else:
            result, attributes, definition = raw["O"][0], _attributes(raw), pd.data
            given = {key: read_value(attributes[key]) for key in ("name", "place") if key in attributes}
            given["persistable"] = "persistable" in attributes and any(read_value(attributes["persistable"]))
            extras = self.extras(name, {k: v for k, v in attributes.items() if k not in (*definition.attribute, "col")})
        if given["name"] in self.ports:
            self.values.alias(result["%"], self.ports[given["name"]][0])
            return
        tensor = meta_of_type(read_type(result["TT"]))
        if tensor is None:
            raise ShapeError(f"{given['name']!r} is not a dense tensor")
        call = Call.of(definition, [], {**given, "shape": tensor.shape, "dtype": tensor.dtype})
        op = definition.cls.from_call(call, [], [tensor.type], attributes=extras, location=self.location)
        self.top.add_op(op)
        self.ports[given["name"]] = (result["%"], op.results[0])
        self.values.current[result["%"]] = self.stores.pop(given["name"], op.results)[0]
        if given.get("persistable", True):
            self.state.add(given["name"])

    def read_fetch(self, name: str, raw: Json) -> None:
        attributes, value = _attributes(raw), self.values.required(raw["I"][0]["%"])
        with Builder(self.block) as builder:
            builder.location = self.location
            pd.fetch(value, **{key: read_value(attributes[key]) for key in ("name", "col")})
        self.values.current.update(dict.fromkeys(_ids(raw, "O"), value))

    def read_store(self, name: str, raw: Json) -> None:
        is_parameter = name == "builtin.set_parameter"
        target = read_value(_attributes(raw)["parameter_name" if is_parameter else "output_name"])
        value = self.values.required(raw["I"][0]["%"])
        if target in self.state:
            self.values.overwrite(self.ports[target][0], value)
        elif self.depth:
            raise ShapeError("state cannot be created inside a region")
        else:
            self.stores[target] = (value, is_parameter)

    def read_assignment(self, name: str, raw: Json) -> None:
        source, target = _ids(raw, "I")
        self.values.overwrite(target, self.values.required(source))
        self.values.alias(raw["O"][0]["%"], target)

    def read_combine(self, name: str, raw: Json) -> None:
        self.values.lists[raw["O"][0]["%"]] = _ids(raw, "I")

    def read_split(self, name: str, raw: Json) -> None:
        members = self.values.members(raw["I"][0]["%"])
        if name == "builtin.slice":
            members = [members[read_value(_attributes(raw)["index"])]]
        for id, member in zip(_ids(raw, "O"), members, strict=True):
            self.values.alias(id, member)

    def read_region(self, raw: Json, types: Sequence[Attribute] = (), carried: Sequence[Id] = ()) -> Block:
        """`carried` are outer buffers that the region overwrites: it yields them too, and a loop receives them."""
        if self.depth >= MAX_NESTING:
            raise ShapeError(f"regions are nested more than {MAX_NESTING} deep")
        outer, where = self.block, self.location
        before = {id: self.values.current[id] for id in carried}
        self.block, self.depth = Block(arg_types=types), self.depth + 1
        self.values.current.update(zip([*(arg["#"] for arg in raw["args"]), *carried], self.block.args))
        ops = raw["ops"]
        ends = bool(ops) and ops[-1]["#"] == "2.yield"
        self.read_ops(ops[:-1] if ends else ops)
        self.count += ends
        self.add(
            YieldOp.create(operands=[*map(self.values.required, [*(_ids(ops[-1], "I") if ends else ()), *carried])])
        )
        block, self.block, self.location, self.depth = self.block, outer, where, self.depth - 1
        self.values.current.update(before)
        return block

    def overwritten_within(self, raw: Json, lists: dict[Id, list[Id]]) -> Iterator[Id]:
        """Buffers that an op's regions may overwrite. Too many do no harm."""
        for inner in (op for block in _blocks(raw) for op in block["ops"] if op["#"] != "p"):
            if inner["#"] == "0.combine":
                lists[inner["O"][0]["%"]] = _ids(inner, "I")
            elif inner["#"] in ("0.set_parameter", "0.shadow_output"):
                names = (read_value(attribute) for attribute in _attributes(inner).values())
                yield from (self.ports[name][0] for name in names if isinstance(name, str) and name in self.state)
            elif inner["#"].endswith("_") and read_value(_attributes(inner).get("is_test", {"#": "", "D": 0})) != 1:
                yield from (member for id in _ids(inner, "I") for member in lists.get(id) or self.values.members(id))
            yield from self.overwritten_within(inner, lists)

    def read_control_flow(self, name: str, raw: Json) -> None:
        buffers = dict.fromkeys(map(self.values.buffer, self.overwritten_within(raw, {})))
        carried = [id for id in buffers if id in self.values.current]
        initial = [self.values.required(id) for id in carried]
        operands = [self.values.required(id) for id in _ids(raw, "I")]
        types = [read_type(result["TT"]) for result in raw["O"]] + [value.type for value in initial]
        if name == "pd_op.if":
            blocks = [self.read_region(block, (), carried) for block in _blocks(raw)]
            blocks += [self.read_region({"args": [], "ops": []}, (), carried)] * (len(blocks) == 1)
        else:
            (body,) = _blocks(raw)
            arguments = [read_type(arg["TT"]) for arg in body["args"]] + [value.type for value in initial]
            blocks, operands = [self.read_region(body, arguments, carried)], operands + initial
        cls, extras = IfOp if name == "pd_op.if" else WhileOp, self.extras(name, _attributes(raw))
        op = cls.create(operands=operands, result_types=types, regions=list(map(Region, blocks)), attributes=extras)
        self.add(op)
        self.values.current.update(zip([*_ids(raw, "O"), *carried], op.results))

    def read_unknown(self, name: str, raw: Json) -> None:
        self.warn(name, f"op {name} is unknown; it is kept, but cannot be run, fused or split{suggest(name, OPS)}")
        ids, layouts, types = _ids(raw, "I"), ([], []), []
        members = [member for id in ids for member in self.values.members(id) if self.values.tensor(member)]
        operands = [self.values.required(member) for member in members]
        for id in ids:
            is_list = self.values.is_list(id)
            layouts[0].append(str(len(self.values.members(id))) if is_list else "t" if self.values.tensor(id) else "-")
        for type in (result["TT"] for result in raw["O"]):
            layouts[1].append(str(len(type["D"])) if type["#"] == "0.t_vec" else "t")
            types += map(read_type, type["D"] if type["#"] == "0.t_vec" else [type])
        blocks = [self.read_region(b, [read_type(arg["TT"]) for arg in b["args"]]) for b in _blocks(raw)]
        op = OpaqueOp.create(
            operands=operands,
            result_types=types + [value.type for value in operands if name.endswith("_")],
            properties={
                key: StringAttr(text)
                for key, text in zip(("op_name", "operand_layout", "result_layout"), (name, *map(" ".join, layouts)))
            },
            attributes=self.extras(name, _attributes(raw), known=False),
            regions=list(map(Region, blocks)),
        )
        self.add(op)
        results = iter(op.results)
        for id, shape in zip(_ids(raw, "O"), layouts[1]):
            self.define(id, next(results) if shape == "t" else [next(results) for _ in range(int(shape))])
        for member, value in zip(members, results):
            self.values.overwrite(member, value)


_SPECIAL = {
    **dict.fromkeys(("builtin.parameter", "pd_op.data", "pd_op.feed"), _Reader.read_port),
    **dict.fromkeys(("builtin.set_parameter", "builtin.shadow_output"), _Reader.read_store),
    **dict.fromkeys(("builtin.split", "builtin.slice"), _Reader.read_split),
    **dict.fromkeys(("pd_op.if", "pd_op.while"), _Reader.read_control_flow),
    "builtin.combine": _Reader.read_combine,
    "pd_op.assign_out_": _Reader.read_assignment,
    "pd_op.fetch": _Reader.read_fetch,
}


def read_paddle(document: Any, file: str) -> ModuleOp:
    try:
        header, (region,) = document["base_code"], document["program"]["regions"]
        (block,), is_newer = region["blocks"], header["version"] > VERSION
        if header["magic"] != "pir" or not isinstance(block["ops"], list):
            raise ValueError
    except (KeyError, TypeError, ValueError):
        raise PirkitError(
            f"{file}: this JSON is not a Paddle program: it needs base_code and one block of ops"
        ) from None
    reader = _Reader(file)
    if is_newer:
        reader.warn("version", f"format version {header['version']} is newer than {VERSION}, the newest known")
    return reader.read_program(block)
