"""Functions with arguments and results. They are read as inputs and fetches, and printed as they were written."""

import re
from collections.abc import Mapping, Sequence

from xdsl.dialects import func
from xdsl.dialects.builtin import ArrayAttr, BytesAttr, DictionaryAttr, ModuleOp, StringAttr
from xdsl.ir import Attribute, Operation, SSAValue

from ...dialects.define.definition import pd
from ...dialects.define.kinds import TEXT, ListKind, python_value
from ...dialects.ir.builder import Builder
from ...dialects.ir.operation import DefinedOp
from ...dialects.ir.program import functions, ops_in
from ...dialects.ir.xdsl_internals import set_name
from ...dialects.literals import text_of
from ...dialects.types import meta_of, meta_of_type

_ARGUMENTS, _RESULTS = "inputs_as_arguments", "fetches_as_results"
"""Attributes of a function in memory: the names of the inputs and fetches that belong in its signature."""
_NAME = "name"
_NAMES = ListKind(TEXT)
_OWN_DIALECTS = ("pd_op.", "dist.", "ps.", "cinn_op.")
_IDENTIFIER = re.compile(r"[A-Za-z_][\w$.-]*", re.ASCII)
_SUFFIX = re.compile(r"_\d+$")

Notes = dict[str, Attribute]


def result_name(index: int) -> str:
    return f"result{index}"


def set_signature(function: func.FuncOp, inputs: Sequence[str], fetches: Sequence[str]) -> None:
    """Have these inputs printed as arguments, and these fetches as results."""
    function.attributes[_ARGUMENTS] = _NAMES.encode(tuple(inputs))
    function.attributes[_RESULTS] = _NAMES.encode(tuple(fetches))


def read_signatures(module: ModuleOp, spellings: Mapping[SSAValue, str]) -> None:
    """Turn arguments into inputs, and results into fetches. `spellings` are the arguments' names in the text."""
    programs = [function for function in functions(module) if _is_program_with_signature(function)]
    if not programs:
        return
    called = {op.callee.root_reference.data for op in module.walk() if isinstance(op, func.CallOp)}
    for function in programs:
        if function.sym_name.data not in called:
            set_signature(function, _read_arguments(function, spellings), _read_results(function))
            function.arg_attrs = function.res_attrs = None
            function.update_function_type()


def _is_program_with_signature(function: func.FuncOp) -> bool:
    """A function for other dialects is left alone, and so is a wrong one, which the verifier will refuse."""
    arguments, results = function.function_type.inputs.data, function.function_type.outputs.data
    end = function.get_return_op()
    if not (arguments or results) or end is None or len(function.body.blocks) != 1:
        return False
    if tuple(function.body.block.arg_types) != arguments or tuple(end.operand_types) != results:
        return False
    if not all(map(meta_of_type, (*arguments, *results))):
        return False
    return all(op is end or _is_own(op) for op in ops_in(function.body.block))


def _is_own(op: Operation) -> bool:
    return isinstance(op, DefinedOp) or op.name.startswith(_OWN_DIALECTS)


def _name_and_notes(listed: ArrayAttr[DictionaryAttr] | None, index: int, default: str) -> tuple[str, Notes]:
    notes = dict(listed.data[index].data) if listed and index < len(listed) else {}
    name = notes.get(_NAME)
    if not isinstance(name, StringAttr | BytesAttr):
        return default, notes
    del notes[_NAME]
    return text_of(name), notes


def _read_arguments(function: func.FuncOp, spellings: Mapping[SSAValue, str]) -> list[str]:
    block, names = function.body.block, list[str]()
    with Builder(block.first_op) as builder:
        builder.location = function.location
        for index, argument in enumerate(list(block.args)):
            spelled = spellings.get(argument, argument.name_hint or "")
            default = spelled if _IDENTIFIER.fullmatch(spelled) and spelled not in names else f"arg{index}"
            name, builder.attributes = _name_and_notes(function.arg_attrs, index, default)
            tensor = meta_of(argument)
            value = pd.data(name=name, shape=tensor.shape, dtype=tensor.dtype).value
            argument.replace_all_uses_with(value)
            block.erase_arg(argument)
            names.append(name)
    return names


def _read_results(function: func.FuncOp) -> list[str]:
    end, names = function.get_return_op(), list[str]()
    assert end is not None
    with Builder(end) as builder:
        for index, value in enumerate(end.operands):
            name, builder.attributes = _name_and_notes(function.res_attrs, index, result_name(index))
            pd.fetch(value, name=name, col=index)
            names.append(name)
    end.operands = ()
    return names


def with_signatures(module: ModuleOp, generic: bool = False) -> ModuleOp:
    """The module as it is printed: a copy, if any function was written with a signature."""
    if not any(_ARGUMENTS in function.attributes for function in functions(module)):
        return module
    module = module.clone()
    for function in functions(module):
        if _ARGUMENTS in function.attributes and function.get_return_op():
            _write_arguments(function, generic)
            _write_results(function)
            function.update_function_type()
    return module


def _take_ops(function: func.FuncOp, key: str, definition: object) -> list[DefinedOp]:
    """Those that the attribute `key` names and that passes have left. The attribute goes."""
    names = python_value(function.attributes.pop(key, _NAMES.encode(())))
    ops = [op for op in function.body.block.ops if isinstance(op, DefinedOp) and op.DEFINITION is definition]
    by_name = {op["name"]: op for op in ops}
    return [by_name[name] for name in names if name in by_name]


def _listed(notes: Sequence[Notes]) -> ArrayAttr[DictionaryAttr] | None:
    return ArrayAttr(map(DictionaryAttr, notes)) if any(notes) else None


def _is_told_by_its_type(op: DefinedOp) -> bool:
    tensor = meta_of(op.results[0])
    with Builder():
        plain = pd.data(name=op["name"], shape=tensor.shape, dtype=tensor.dtype).value.owner
    return plain.call.attributes == op.call.attributes


def _write_arguments(function: func.FuncOp, generic: bool) -> None:
    block, notes = function.body.block, list[Notes]()
    spellings: dict[SSAValue, str] = {}
    for op in filter(_is_told_by_its_type, _take_ops(function, _ARGUMENTS, pd.data)):
        argument = block.insert_arg(op.results[0].type, len(block.args))
        op.results[0].replace_all_uses_with(argument)
        block.erase_op(op)
        # In the generic form, xDSL's parser tells no more than a name's stem.
        if _IDENTIFIER.fullmatch(op["name"]) and not (generic and _SUFFIX.search(op["name"])):
            spellings[argument] = op["name"]
            notes.append(op.attributes)
        else:
            notes.append({_NAME: TEXT.encode(op["name"]), **op.attributes})
    function.arg_attrs = _listed(notes)
    _spell_exactly(function, spellings)


def _spell_exactly(function: func.FuncOp, spellings: Mapping[SSAValue, str]) -> None:
    """xDSL prints a second `%x` as `%x_1`, so the stem of an argument that ends so may name only one value."""
    stems = {_SUFFIX.sub("", name) for name in spellings.values() if _SUFFIX.search(name)}
    taken = set(spellings.values())
    for block in function.walk_blocks():
        for value in (*block.args, *(result for op in block.ops for result in op.results)):
            if value in spellings:
                set_name(value, spellings[value])
            elif value.name_hint in stems and value.name_hint in taken:
                value.name_hint = None
            elif value.name_hint:
                taken.add(value.name_hint)


def _write_results(function: func.FuncOp) -> None:
    end, notes = function.get_return_op(), list[Notes]()
    assert end is not None
    for op in _take_ops(function, _RESULTS, pd.fetch):
        index = len(end.operands)
        if op["col"] == index:
            name = {} if op["name"] == result_name(index) else {_NAME: TEXT.encode(op["name"])}
            notes.append(name | op.attributes)
            end.operands = (*end.operands, op["x"])
            function.body.block.erase_op(op)
    function.res_attrs = _listed(notes)
