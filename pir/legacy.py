"""Paddle's legacy programs. Paddle translates them, in a process of its own, so these functions need it installed."""

import json
import os
from typing import Any

from .. import formats
from ..dialects.define.definition import pd
from ..dialects.errors import PirkitError
from ..dialects.ir.operation import DefinedOp
from ..formats.files import read_bytes
from ..formats.limits import MAX_PROGRAM_BYTES
from ..formats.locating import find_program
from ..formats.paddle.legacy import ask_paddle, is_legacy, translate
from .objects.graph import Program, Value
from .objects.handles import users_line

_PROBE = "\0variable "
"""Starts the name of a fetch that only carries a variable's value through the reader."""
_WITH_VARIABLES = """
program, variables = paddle.pir.translate_to_pir_with_param_map(legacy)
positions = {op.id(): position for position, op in enumerate(program.global_block().ops)}
ops = [legacy.block(0).op(i) for i in range(legacy.block(0).op_size())]
members = {name: i for op in ops for key in op.output_names() for i, name in enumerate(op.output(key))}
found = [
    (name, positions[value.get_defining_op().id()], value.index(), members.get(name, 0))
    for name, values in sorted(variables.items())
    for value in values
    if value.initialized() and value.get_defining_op() is not None and value.get_defining_op().id() in positions
]
answer = as_json(program), found
"""


def _serialized(legacy_program: Any) -> tuple[bytes, str]:
    """The program's bytes, and what errors call it."""
    desc, name = getattr(legacy_program, "desc", legacy_program), "<legacy program>"
    if isinstance(desc, str | os.PathLike):
        name = find_program(desc)
        desc = read_bytes(name, MAX_PROGRAM_BYTES)
    elif hasattr(desc, "serialize_to_string"):
        desc = desc.serialize_to_string()
    if not isinstance(desc, bytes) or not is_legacy(desc):
        where = users_line() if name.startswith("<") else name
        raise PirkitError(f"{where}: expected a legacy program: a ProgramDesc, its bytes, or a .pdmodel file")
    return desc, name


def translate_to_pir(legacy_program: Any) -> Program:
    """From a `ProgramDesc`, its bytes or its file. It has no weights; `load` reads a file with them."""
    data, name = _serialized(legacy_program)
    return Program.from_module(formats.parse(translate(data, name), name))


def _probe(raw: Any, result: int, member: int, number: int) -> list[Any]:
    """The ops, in Paddle's JSON, that fetch a result, or a member of a list."""
    out = raw["O"] if raw["#"] == "p" else raw["O"][result]
    source, ops = {"%": out["%"]}, list[Any]()
    if out["TT"]["#"] == "0.t_vec":
        index, item = {"N": "index", "AT": {"#": "0.a_i32", "D": member}}, {"%": f"{_PROBE}{number}"}
        ops, source = [{"#": "0.slice", "A": [index], "I": [source], "O": [item]}], item
    name = {"N": "name", "AT": {"#": "0.a_str", "D": f"{_PROBE}{number}"}}
    return [*ops, {"#": "1.fetch", "A": [name, {"N": "col", "AT": {"#": "0.a_i32", "D": 0}}], "I": [source], "O": []}]


def translate_to_pir_with_param_map(legacy_program: Any) -> tuple[Program, dict[str, list[Value]]]:
    """Also gives, for each variable of the global block, the values that it held, in order."""
    data, name = _serialized(legacy_program)
    document, variables = ask_paddle(_WITH_VARIABLES, data, name)
    block = document["program"]["regions"][0]["blocks"][0]
    # Each goes straight after its op, where no in-place op has overwritten the value yet.
    groups = [[raw] for raw in block["ops"]]
    for number, (_, position, result, member) in enumerate(variables):
        groups[position] += _probe(groups[position][0], result, member, number)
    block["ops"] = [raw for group in groups for raw in group]
    program = Program.from_module(formats.parse(json.dumps(document), name))
    values: dict[str, list[Value]] = {}
    for op in program.global_block().ops:
        if isinstance(op.op, DefinedOp) and op.op.DEFINITION is pd.fetch and op.op["name"].startswith(_PROBE):
            variable = variables[int(op.op["name"].removeprefix(_PROBE))][0]
            # Paddle lists a member of a list twice: as the list, and as the slice of it.
            values[variable] = list(dict.fromkeys([*values.get(variable, ()), op.operand_source(0)]))
            op.erase()
    return program, values


def check_unregistered_ops(legacy_program: Any) -> list[str]:
    """The legacy name of each op that PIR lacks."""
    return ask_paddle("answer = paddle.pir.check_unregistered_ops(legacy)", *_serialized(legacy_program))
