"""Write pure IR as Paddle's JSON: constants become operands again, and updates happen in place where that is safe."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, SSAValue

from ....analysis.dataflow import values_read
from ....analysis.liveness import last_readers
from ....dialects.define import kinds
from ....dialects.define.definition import pd
from ....dialects.define.dims import flatten
from ....dialects.define.kinds import python_value
from ....dialects.dist.program import mesh_of
from ....dialects.errors import PirkitError, ShapeError
from ....dialects.interface import interface
from ....dialects.ir.control_flow import IfOp, WhileOp, YieldOp
from ....dialects.ir.expansion import expand_all, is_foreign
from ....dialects.ir.opaque import OpaqueOp
from ....dialects.ir.operation import DefinedOp
from ....dialects.ir.places import describe, place
from ....dialects.ir.program import copy_of, main_function, ops_in, ops_of_block
from ....dialects.ir.xdsl_internals import operands_of
from ....dialects.types import is_absent
from ..codec import VERSION, compact, write_type
from .reshapes import is_ambiguous, spell_out_reshapes
from .spelling import Constant, Flags, entry_text, extra_text, op_text, parameter_text, spelling_of, type_text

_FLAGS = ("persistable", "stop_gradient", "trainable")


class _Writer:
    def __init__(self, function: func.FuncOp) -> None:
        self.block, self.variables = function.body.block, interface(function)
        self.ops: list[str] = []
        self.ids: dict[SSAValue, int] = {}
        self.last_id = self.last_argument = self.regions = 0
        self.stored_in = {
            variable.value: name for name, variable in (self.variables.inputs | self.variables.state).items()
        }
        """The named buffer in which a value lives."""
        fetches = sorted(self.variables.fetches.values(), key=lambda variable: variable.op["col"])
        self.columns = {variable.name: column for column, variable in enumerate(fetches)}
        """Paddle returns results by column, so none may be skipped or repeated."""
        self.last_readers: dict[Block | None, dict[SSAValue, Operation]] = {}
        self.written_back = {write.value for write in self.variables.writes.values()}
        only_written = (write for name, write in self.variables.writes.items() if name not in self.variables.state)
        self.to_persist = {write.value for write in only_written}
        """Paddle leaves a value in the caller's scope only if the op that makes it says so."""
        self.persisted: set[SSAValue] = set()

    def is_spent(self, operand: SSAValue, op: Operation) -> bool:
        """Whether nothing needs the operand once the op begins. In Paddle, to read a shape needs the buffer too."""
        block, owner = op.parent, operand.owner
        if block is None or not isinstance(owner, Operation) or owner.parent is not block or owner.regions:
            return False
        if block not in self.last_readers:
            self.last_readers[block] = last_readers(ops_of_block(block), values_read)
        return self.last_readers[block][operand] is op and not op.regions and operand not in self.written_back

    def emit(
        self,
        name: str,
        operands: Sequence[int],
        types: Sequence[str],
        attributes: Sequence[str] = (),
        flags: Flags = (),
        regions: Sequence[str] = (),
    ) -> range:
        ids = range(self.last_id + 1, self.last_id + 1 + len(types))
        self.last_id += len(types)
        self.ops.append(op_text(name, operands, ids, types, attributes, flags, regions))
        return ids

    def emit_op(
        self, op: Operation, name: str, operands: Sequence[int], results: Sequence[Any], attributes: Sequence[str] = ()
    ) -> None:
        """Emit with the op's extra attributes and its regions, and open its list results."""
        is_state = isinstance(op, DefinedOp) and op.DEFINITION is pd.data and op["persistable"]
        flags: dict[str, tuple[bool, ...]] = {"persistable": (True,)} if is_state else {}
        attributes = list(attributes)
        regions = [self.write_region(region.block) for region in op.regions] if op.regions else ()
        for key, attribute in op.attributes.items():
            if key in _FLAGS:
                flags[key] = kinds.BOOLS.coerce(python_value(attribute))
            elif (extra := extra_text(key, attribute)) is not None:
                attributes.append(extra)
        is_plain = (
            isinstance(op, DefinedOp)
            and op.DEFINITION is not pd.data
            and name == op.name
            and not op.DEFINITION.has_list_result
        )
        if self.to_persist and is_plain and (lasting := self.to_persist.intersection(op.results)):
            flags["persistable"] = tuple(result in lasting for result in op.results)
            self.persisted |= lasting
        types = [type_text(entry) for entry in results]
        for entry, id in zip(results, self.emit(name, operands, types, attributes, tuple(flags.items()), regions)):
            if not isinstance(entry, list):
                self.ids[entry] = id
            elif any(value.first_use for value in entry):
                self.ids.update(zip(entry, self.emit("builtin.split", [id], list(map(type_text, entry)))))

    def operand(self, entry: SSAValue | list[SSAValue] | None, copies: Mapping[SSAValue, int] = {}) -> int:
        if isinstance(entry, list):
            members = [copies.get(value) or self.ids[value] for value in entry]
            return self.emit("builtin.combine", members, [type_text(entry)])[0]
        return 0 if entry is None else copies.get(entry) or self.ids[entry]

    def constant(self, constant: Constant) -> int:
        return self.emit(constant.name, [], [constant.type], constant.attributes, (("stop_gradient", (True,)),))[0]

    def copy(self, value: SSAValue, persistable: bool = False) -> int:
        name = "pd_op.assign_array" if write_type(value.type)["#"] == "1.t_dense_tensor_array" else "pd_op.assign"
        return self.emit(name, [self.ids[value]], [type_text(value)], flags=(("persistable", (True,)),) * persistable)[
            0
        ]

    def overwrite(self, op: Operation, pairs: Iterable[tuple[SSAValue, SSAValue]]) -> dict[SSAValue, int]:
        """For an op that overwrites operands with results: copies of the operands that must survive it."""
        copies: dict[SSAValue, int] = {}
        for operand, result in pairs:
            stored_as = self.stored_in.get(operand)
            if not self.is_spent(operand, op) or (stored_as is not None and stored_as not in self.variables.writes):
                copies[operand] = self.copy(operand)
            elif stored_as is not None:
                self.stored_in[result] = stored_as
        return copies

    def write_defined(self, op: DefinedOp) -> None:
        definition, call, given = op.DEFINITION, op.call, tuple(operands_of(op))
        spelling, entries, results, copies = spelling_of(call), call.nest(given), op.nested_results(), {}
        is_in_place = call.is_in_place or self.adds_to_state(op)
        if is_in_place and not call.is_in_place:
            copies = self.overwrite(op, [(given[0], op.results[0])])
        elif is_in_place:
            named = call.named(given)
            written = [
                (named.get(definition.overwrites.get(s.name, "")), r) for s, r in zip(definition.results, results)
            ]
            pairs = (pair for old, new in written if old is not None for pair in zip(flatten([old]), flatten([new])))
            copies = self.overwrite(op, pairs)
            if copies and definition is pd.merged_adam:
                raise ShapeError("Paddle gives wrong results of it here; leave out the pass fuse_optimizer")
        operands = [self.operand(entry, copies) for entry in entries]
        for fed in spelling.fed:
            if isinstance(fed, Constant):
                operands.append(self.constant(fed))
            else:
                tensors = call.fed(given)[fed]
                operands.append(self.operand(tensors if len(tensors) > 1 else tensors[0]))
        self.emit_op(op, definition.name + "_" * is_in_place, operands, results, spelling.attributes)

    def adds_to_state(self, op: DefinedOp) -> bool:
        """A sum over micro-batches or steps grows in place, so that it needs no second buffer."""
        if op.DEFINITION is not pd.add or op.parent is not self.block:
            return False
        write = self.variables.writes.get(self.stored_in.get(op.operands[0], ""))
        x, y = op.call.metas
        is_alike = x is y and x.is_static and op.operands[0] is not op.operands[1]
        return write is not None and write.value is op.results[0] and is_alike and self.is_spent(op.operands[0], op)

    def write_parameter(self, op: DefinedOp) -> None:
        self.ids[op.results[0]] = self.last_id = self.last_id + 1
        self.ops.append(parameter_text(op, self.last_id))

    def write_fetch(self, op: DefinedOp) -> None:
        name, x = op["name"], op["x"]
        attributes = [entry_text("name", kinds.TEXT, name), entry_text("col", kinds.INT32, self.columns[name])]
        self.emit(op.name, [self.ids[x]], [type_text(x)], attributes, (("persistable", (True,)),))

    def write_state(self) -> None:
        """Last of all, since every op reads state as it was when the step began."""
        moving = {
            name: variable
            for name, variable in self.variables.writes.items()
            if self.stored_in.get(variable.value) != name
        }
        taken, sources = set(self.stored_in), dict[str, int]()
        for name, variable in moving.items():  # each name needs a buffer of its own
            is_new = name not in self.variables.state
            is_free = variable.value not in taken and (variable.value in self.persisted or not is_new)
            sources[name] = self.ids[variable.value] if is_free else self.copy(variable.value, persistable=is_new)
            taken.add(variable.value)
        # Paddle orders ops by value, not by buffer. Through the newest value, a write waits for all readers.
        newest = {stored_as: value for value, stored_as in self.stored_in.items() if not is_absent(value)}
        for name, variable in moving.items():
            if read := self.variables.state.get(name):
                target = self.ids[newest[name]]
                self.emit("pd_op.assign_out_", [sources[name], target], [type_text(read.value)])
            elif variable.op["is_parameter"]:
                self.emit(
                    "builtin.set_parameter", [sources[name]], [], [entry_text("parameter_name", kinds.TEXT, name)]
                )
            else:
                self.emit("builtin.shadow_output", [sources[name]], [], [entry_text("output_name", kinds.TEXT, name)])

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
        self.emit_op(op, op.paddle_name, operands, results)
        self.ids.update((new, copies.get(old) or self.ids[old]) for old, new in afterwards)

    def write_region(self, block: Block) -> str:
        number, outer, arguments = self.regions, self.ops, []
        self.regions, self.ops = number + 1, []
        for argument in block.args:
            self.ids[argument] = self.last_argument = self.last_argument - 1
            arguments.append({"#": self.last_argument, "TT": write_type(argument.type)})
        for op in ops_of_block(block):
            try:
                self.write(op)
            except ShapeError as error:
                raise PirkitError(f"{describe(op)}: cannot be written for Paddle: {error}") from None
        ops, self.ops = self.ops, outer
        block_text = f'{{"#":"block_{number}","args":{compact(arguments)},"ops":[{",".join(ops)}]}}'
        return f'{{"#":"region_{number}","blocks":[{block_text}]}}'

    def write(self, op: Operation) -> None:
        if isinstance(op, DefinedOp):
            # Paddle Inference takes every `pd_op.data` for an input, so folded state goes as a parameter.
            if op.DEFINITION is pd.parameter or (op.DEFINITION is pd.data and op["derivation"]):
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
                v for v in op.operands if not v.has_one_use() or v in self.stored_in or v.owner.parent is not op.parent
            }
            ids = [self.copy(v) if v in shared and isinstance(op, WhileOp) else self.ids[v] for v in op.operands]
            self.emit_op(op, op.name, ids, op.results)
        elif isinstance(op, OpaqueOp):
            self.write_opaque(op)
        elif isinstance(op, func.ReturnOp) and not op.operands:
            self.write_state()
        else:
            raise ShapeError("Paddle has no such op")


def write_paddle(module: ModuleOp) -> str:
    function = main_function(module)
    if mesh_of(function).size > 1:
        raise PirkitError(f"{place(module)}: the program is for {mesh_of(function).size} ranks; choose one with --rank")
    if function.body.block.args:
        raise PirkitError(f"{describe(function)}: Paddle's inputs are pd_op.data ops, not function arguments")
    if any(is_foreign(op) or is_ambiguous(op) for op in ops_in(function.body.block)):
        function = copy_of(function)
        expand_all(function.body.block, is_foreign)
        spell_out_reshapes(function.body.block)
    region = _Writer(function).write_region(function.body.block)
    header = {"magic": "pir", "trainable": True, "version": VERSION}
    return f'{{"base_code":{compact(header)},"program":{{"regions":[{region}]}}}}'
