"""Write pure IR as Paddle's JSON: constants become operands again, and updates happen in place where that is safe."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, SSAValue

from ..dialects import kinds
from ..dialects.control_flow import IfOp, WhileOp, YieldOp
from ..dialects.definition import AT_RUN_TIME, pd
from ..dialects.dims import flatten
from ..dialects.errors import PirkitError, ShapeError
from ..dialects.expansion import expand_all, is_foreign
from ..dialects.kinds import IntKind, Kind, ListKind, fits_float32, python_value
from ..dialects.opaque import OpaqueOp
from ..dialects.operation import DefinedOp, is_op
from ..dialects.program import describe, interface, main_function, mesh_of, ops_in, place
from ..dialects.signature import call_by_name
from ..dialects.types import is_absent, meta, meta_of
from .paddle_codec import NULL, VERSION, Json, compact, op_tag, tensor_type, write_extra, write_type, write_value

_FLAGS = ("persistable", "stop_gradient", "trainable")
_SHAPE = ListKind(kinds.INT64, "1.a_intarray")
_END = math.inf


def _entry(name: str, kind: Kind, value: Any) -> Json:
    return {"AT": write_value(kind, value), "N": name}


def _vector(types: Iterable[Json]) -> Json:
    return {"#": "0.t_vec", "D": list(types)}


class _Writer:
    def __init__(self, function: func.FuncOp) -> None:
        self.ports = interface(function)
        self.ops: list[Json] = []
        self.ids: dict[SSAValue, int] = {}
        self.last_id = self.last_argument = self.regions = 0
        self.homes = {port.value: name for name, port in (self.ports.inputs | self.ports.state).items()}
        """The named buffer in which a value lives."""
        fetches = sorted(self.ports.fetches.values(), key=lambda port: port.op["col"])
        self.columns = {port.name: column for column, port in enumerate(fetches)}
        """Paddle returns results by column, so none may be skipped or repeated."""
        self.last_use: dict[SSAValue, float] = {}
        self.order: dict[Operation, int] = {}
        self.number(function.body.block)

    def number(self, block: Block) -> None:
        for op in block.ops:
            start = len(self.order)
            self.order[op] = start
            for inner in (inner for region in op.regions for inner in region.blocks):
                self.number(inner)
            for value in op.operands:
                self.last_use[value] = max(self.last_use.get(value, 0), _END if is_op(op, pd.write_back) else start)

    def emit(
        self, name: str, operands: Sequence[int], types: Sequence[Json], attributes: Sequence[Json] = (), **more: Any
    ) -> list[int]:
        ids = list(range(self.last_id + 1, self.last_id + 1 + len(types)))
        self.last_id += len(types)
        flags = more.pop("flags", {})
        if types and len(flags.get("stop_gradient", ())) != len(types):
            flags = {**flags, "stop_gradient": (False,) * len(types)}
        self.ops.append(
            {
                "#": op_tag(name),
                "A": attributes,
                "I": [{"%": id} for id in operands],
                "O": [{"%": id, "TT": type} for id, type in zip(ids, types)],
                "OA": [_entry(key, kinds.BOOLS, value) for key, value in flags.items() if len(value) == len(types)],
                **more,
            }
        )
        return ids

    def emit_op(
        self,
        op: Operation,
        name: str,
        operands: Sequence[int],
        results: Sequence[Any],
        attributes: list[Json],
        **more: Any,
    ) -> None:
        """Emit with the op's extra attributes, and open its list results."""
        flags = more.pop("flags", {})
        for key, attribute in op.attributes.items():
            if key in _FLAGS:
                flags[key] = kinds.BOOLS.coerce(python_value(attribute))
            elif (extra := write_extra(attribute)) is not None:
                attributes.append({"AT": extra, "N": key})
        types = [self.type_of(entry) for entry in results]
        for entry, id, type in zip(results, self.emit(name, operands, types, attributes, flags=flags, **more), types):
            if not isinstance(entry, list):
                self.ids[entry] = id
            elif any(value.first_use for value in entry):
                self.ids.update(zip(entry, self.emit("builtin.split", [id], type["D"])))

    def type_of(self, entry: SSAValue | list[SSAValue]) -> Json:
        if not isinstance(entry, list):
            return write_type(entry.type)
        return NULL if all(map(is_absent, entry)) else _vector(write_type(value.type) for value in entry)

    def operand(self, entry: SSAValue | list[SSAValue] | None, ids: dict[SSAValue, int] | None = None) -> int:
        members = [(ids or {}).get(value) or self.ids[value] for value in flatten([entry]) if value is not None]
        if isinstance(entry, list):
            return self.emit("builtin.combine", members, [self.type_of(entry)])[0]
        return members[0] if members else 0

    def constant(self, kind: Kind, value: Any) -> int:
        if isinstance(kind, ListKind):
            name, shape, dtype = "pd_op.full_int_array", [len(value)], "int64"
            attributes = [_entry("value", kinds.LONGS, value)]
        else:
            name, shape = "pd_op.full", [1]
            is_single = fits_float32(value) and kind is not kinds.STRICT_FLOAT64
            dtype = f"int{kind.bits}" if isinstance(kind, IntKind) else "float32" if is_single else "float64"
            attributes = [_entry("shape", _SHAPE, shape), _entry("value", kinds.FLOAT64, float(value))]
        attributes += [_entry("dtype", kinds.DTYPE, dtype), _entry("place", kinds.PLACE, "cpu")]
        return self.emit(name, [], [tensor_type(meta(shape, dtype))], attributes, flags={"stop_gradient": (True,)})[0]

    def copy(self, value: SSAValue) -> int:
        type = write_type(value.type)
        name = "pd_op.assign_array" if type["#"] == "1.t_dense_tensor_array" else "pd_op.assign"
        return self.emit(name, [self.ids[value]], [type])[0]

    def overwrite(self, op: Operation, pairs: Iterable[tuple[SSAValue, SSAValue]]) -> dict[SSAValue, int]:
        """For an op that overwrites operands with results: copies of the operands that must survive it."""
        copies: dict[SSAValue, int] = {}
        for operand, result in pairs:
            home, owner = self.homes.get(operand), operand.owner
            is_spent = (
                isinstance(owner, Operation) and owner.parent is op.parent and self.last_use[operand] <= self.order[op]
            )
            if not is_spent or owner.regions or (home is not None and home not in self.ports.writes):  # pyright: ignore[reportAttributeAccessIssue]
                copies[operand] = self.copy(operand)
            elif home is not None:
                self.homes[result] = home
        return copies

    def write_defined(self, op: DefinedOp) -> None:
        definition, call = op.DEFINITION, op.call
        if not definition.name.startswith("pd_op."):
            raise ShapeError("Paddle has no such op")
        if changed := _own_changes(op):
            raise ShapeError(f"Paddle's op has no attribute {changed[0]}")
        named, results, copies = call.named(op.operands), op.nested_results(), {}
        in_place = definition.in_place
        if in_place and (in_place is True or call_by_name(in_place, dict(call.attributes))):
            entries = [
                (named.get(definition.overwrites.get(s.name, "")), r) for s, r in zip(definition.results, results)
            ]
            pairs = (pair for old, new in entries if old is not None for pair in zip(flatten([old]), flatten([new])))
            copies = self.overwrite(op, pairs)
        operands = [self.operand(entry, copies) for entry in named.values()]
        supplied, attributes = call.fed(op.operands), []
        for spec in (spec for spec in definition.attributes if not spec.own):
            value = call.attributes[spec.name]
            if value is AT_RUN_TIME:
                tensors = supplied[spec.name]
                operands.append(self.operand(tensors if len(tensors) > 1 else tensors[0]))
            elif spec.fed:
                operands.append(self.constant(spec.kind, value))
            else:
                attributes.append(_entry(spec.name, spec.kind, value))
        flags = {"persistable": (True,)} if definition is pd.data and op["persistable"] else {}
        self.emit_op(op, definition.name + "_" * bool(in_place), operands, results, attributes, flags=flags)

    def write_parameter(self, op: DefinedOp) -> None:
        self.last_id += 1
        self.ids[op.results[0]] = self.last_id
        fields = [*(int(op[key]) for key in ("is_distributed", "is_parameter", "need_clip")), op["name"]]
        result = {"%": self.last_id, "TT": write_type(op.results[0].type)}
        flags = [1, int("stop_gradient" in op.attributes), int(op["trainable"])]
        self.ops.append({"#": "p", "A": fields, "DA": [], "O": result, "OA": flags, "QA": []})

    def write_fetch(self, op: DefinedOp) -> None:
        attributes = [_entry("name", kinds.TEXT, op["name"]), _entry("col", kinds.INT32, self.columns[op["name"]])]
        self.emit(op.name, [self.ids[op["x"]]], [write_type(op["x"].type)], attributes, flags={"persistable": (True,)})

    def write_state(self) -> None:
        """Last of all, since every op reads state as it was when the step began."""
        moving = {name: port for name, port in self.ports.writes.items() if self.homes.get(port.value) != name}
        sources = {n: self.copy(p.value) if p.value in self.homes else self.ids[p.value] for n, p in moving.items()}
        # Paddle orders ops by value, not by buffer. Through the newest value, a write waits for all readers.
        newest = {home: value for value, home in self.homes.items() if not is_absent(value)}
        for name, port in moving.items():
            if read := self.ports.state.get(name):
                target = self.ids[newest[name]]
                self.emit("pd_op.assign_out_", [sources[name], target], [tensor_type(meta_of(read.value))])
            elif port.op["is_parameter"]:
                self.emit("builtin.set_parameter", [sources[name]], [], [_entry("parameter_name", kinds.TEXT, name)])
            else:
                self.emit("builtin.shadow_output", [sources[name]], [], [_entry("output_name", kinds.TEXT, name)])

    def write_opaque(self, op: OpaqueOp) -> None:
        def regroup(values: Sequence[SSAValue], layout: str) -> list[Any]:
            rest = iter(values)
            try:
                return [
                    None if shape == "-" else next(rest) if shape == "t" else [next(rest) for _ in range(int(shape))]
                    for shape in layout.split()
                ]
            except (StopIteration, ValueError):
                raise ShapeError(f"layout {layout!r} does not fit it") from None

        results = regroup(op.results, op.result_layout.data)
        afterwards = list(zip(op.operands, op.results[len(list(flatten(results))) :]))
        copies = self.overwrite(op, afterwards)
        operands = [self.operand(entry, copies) for entry in regroup(op.operands, op.operand_layout.data)]
        self.emit_op(op, op.paddle_name, operands, results, [], **self.regions_of(op))
        self.ids.update((new, copies.get(old) or self.ids[old]) for old, new in afterwards)

    def regions_of(self, op: Operation) -> dict[str, Any]:
        return {"regions": [self.write_region(region.block) for region in op.regions]} if op.regions else {}

    def write_region(self, block: Block) -> Json:
        number, outer, arguments = self.regions, self.ops, []
        self.regions, self.ops = number + 1, []
        for argument in block.args:
            self.ids[argument] = self.last_argument = self.last_argument - 1
            arguments.append({"#": self.last_argument, "TT": write_type(argument.type)})
        for op in block.ops:
            try:
                self.write(op)
            except ShapeError as error:
                raise PirkitError(f"{describe(op)}: cannot be written for Paddle: {error}") from None
        ops, self.ops = self.ops, outer
        return {"#": f"region_{number}", "blocks": [{"#": f"block_{number}", "args": arguments, "ops": ops}]}

    def write(self, op: Operation) -> None:
        if isinstance(op, DefinedOp):
            if op.DEFINITION is pd.parameter:
                self.write_parameter(op)
            elif op.DEFINITION is pd.fetch:
                self.write_fetch(op)
            elif op.DEFINITION is not pd.write_back:
                self.write_defined(op)
        elif isinstance(op, YieldOp):
            # Paddle hands over a yielded buffer, so it must be the region's own, and yielded once.
            own = {v for v in op.operands if isinstance(v.owner, Operation) and v.owner.parent is op.parent}
            ids = [self.ids[v] if v in own and not own.remove(v) else self.copy(v) for v in op.operands]
            self.emit("cf.yield", ids, [])
        elif isinstance(op, IfOp | WhileOp):
            # Paddle's loop takes over its operands' buffers, so each must be the loop's alone.
            shared = {
                v for v in op.operands if not v.has_one_use() or v in self.homes or v.owner.parent is not op.parent
            }
            ids = [self.copy(v) if v in shared and isinstance(op, WhileOp) else self.ids[v] for v in op.operands]
            self.emit_op(op, op.name, ids, op.results, [], **self.regions_of(op))
        elif isinstance(op, OpaqueOp):
            self.write_opaque(op)
        elif isinstance(op, func.ReturnOp) and not op.operands:
            self.write_state()
        else:
            raise ShapeError("Paddle has no such op")


def _own_changes(op: DefinedOp) -> list[str]:
    """The attributes that change what the op does, and that Paddle lacks. Random keys only name a stream."""
    own = (spec for spec in op.DEFINITION.attributes if spec.own and not spec.name.endswith("key"))
    return [spec.name for spec in own if op[spec.name] != spec.default and op.DEFINITION is not pd.data]


def write_paddle(module: ModuleOp) -> str:
    function = main_function(module)
    if mesh_of(function).size > 1:
        raise PirkitError(f"{place(module)}: the program is for {mesh_of(function).size} ranks; choose one with --rank")
    if function.body.block.args:
        raise PirkitError(f"{describe(function)}: Paddle's inputs are pd_op.data ops, not function arguments")
    if any(map(is_foreign, ops_in(function.body.block))):
        function = function.clone()
        expand_all(function.body.block, is_foreign)
    region = _Writer(function).write_region(function.body.block)
    header = {"magic": "pir", "trainable": True, "version": VERSION}
    return compact({"base_code": header, "program": {"regions": [region]}})
