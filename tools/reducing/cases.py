"""A program with the data that it runs on, and the smaller ones that can be made of it. No function edits its case."""

import warnings
from collections.abc import Container, Mapping
from dataclasses import dataclass, replace
from itertools import count

import numpy as np
from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, SSAValue

from ...analysis.dead_code import remove_dead_code
from ...dialects.define.definition import dist, pd
from ...dialects.errors import PirkitError
from ...dialects.interface import SAVED_STATE, interface, stored_state
from ...dialects.ir.builder import LAYER_PATH, Builder
from ...dialects.ir.control_flow import WhileOp, yielded
from ...dialects.ir.dataflow import outer_reads
from ...dialects.ir.operation import DefinedOp, is_op
from ...dialects.ir.program import main_function
from ...dialects.types import meta_of, meta_of_type
from ...formats.mlir.signatures import result_name, set_signature
from ...runtime.runner import run

Arrays = Mapping[str, np.ndarray]
_NOTES = (LAYER_PATH, "stop_gradient")


@dataclass(frozen=True)
class Case:
    """`inputs` of None are seeded, as are the weights then."""

    module: ModuleOp
    inputs: Arrays | None = None
    params: Arrays | None = None

    @property
    def function(self) -> func.FuncOp:
        return main_function(self.module)

    @property
    def block(self) -> Block:
        return self.function.body.block

    @property
    def steps(self) -> list[Operation]:
        """The ops that may go. Inputs, state and constants stay for as long as something reads them."""
        return [op for op in self.block.ops if not _is_source(op) and not isinstance(op, func.ReturnOp)]

    @property
    def size(self) -> int:
        """How many ops compute something."""
        return sum(bool(op.results) and not _is_source(op) for op in self.block.walk())

    def copy(self) -> "Case":
        return replace(self, module=self.module.clone())

    def trimmed(self) -> "Case":
        """With only the data that the program reads."""
        variables = interface(self.function)
        inputs = _among(self.inputs, variables.inputs)
        return Case(self.module, inputs, _among(self.params, variables.state | stored_state(variables.state)))


def _among(arrays: Arrays | None, names: Container[str]) -> Arrays | None:
    return None if arrays is None else {name: array for name, array in arrays.items() if name in names}


def _is_source(op: object) -> bool:
    if isinstance(op, DefinedOp) and op.DEFINITION is dist.shard_tensor:
        return _is_source(op.operands[0].owner)
    return isinstance(op, DefinedOp) and bool(op.results) and not op.operands


def _unused_name(stem: str, taken: set[str]) -> str:
    name = next(name for index in count() if (name := f"{stem}{index}") not in taken)
    taken.add(name)
    return name


def values_in_a_run(case: Case) -> dict[SSAValue, np.ndarray]:
    """What each step's results hold, so that an op can be given the very data that it had. Empty without data."""
    if case.inputs is None:
        return {}
    copies: dict[SSAValue, SSAValue] = {}
    module = case.module.clone(copies)
    taken = set(interface(case.function).fetches)
    values = [value for op in case.steps for value in op.results if value.first_use and meta_of_type(value.type)]
    names = {value: f"{index}@reduce" for index, value in enumerate(values) if f"{index}@reduce" not in taken}
    with Builder(main_function(module).get_return_op()):
        for value, name in names.items():
            pd.fetch(copies[value], name=name)
    try:
        with warnings.catch_warnings(action="ignore"):
            outputs = run(module, case.inputs, case.params or {}).outputs
    except PirkitError:
        return {}
    return {value: outputs[name] for value, name in names.items()}


def with_only(case: Case, kept: Container[Operation], held: Mapping[SSAValue, np.ndarray]) -> Case:
    """What the `kept` steps read of the others becomes an input, and what only the others read is fetched."""
    variables = interface(case.function)
    taken = {*variables.inputs, *variables.state, *variables.fetches}
    block, inputs = Block(), dict(case.inputs or {})
    copies: dict[SSAValue, SSAValue] = {}
    steps = [op for op in case.steps if op in kept]

    def supply(value: SSAValue) -> None:
        op = value.owner
        if value in copies:
            return
        if isinstance(op, Operation) and _is_source(op):
            copy(op)
            return
        name, tensor = _unused_name("cut", taken), meta_of(value)
        copies[value] = pd.data(name=name, shape=tensor.shape, dtype=tensor.dtype).value
        if value in held:
            inputs[name] = held[value]

    def copy(op: Operation) -> None:
        for value in outer_reads(op):
            supply(value)
        block.add_op(op.clone(copies))

    with Builder(block):
        for op in steps:
            copy(op)
        for value in (value for op in steps for value in op.results):
            if value.first_use and not copies[value].first_use and meta_of_type(value.type):
                pd.fetch(copies[value], name=_unused_name("out", taken))
    block.add_op(func.ReturnOp())
    return Case(_in_place_of(case.function, block), None if case.inputs is None else inputs, case.params)


def _in_place_of(function: func.FuncOp, block: Block) -> ModuleOp:
    made = function.clone_without_regions()
    made.body.add_block(block)
    made.attributes.pop(SAVED_STATE, None)
    return ModuleOp([made])


def with_region_inlined(case: Case, step: int, region: int) -> Case:
    """A branch, or the first turn of a loop, in place of its op."""
    case = case.copy()
    op = case.steps[step]
    body, results = op.regions[region].block, list(yielded(op.regions[region]))
    copies: dict[SSAValue, SSAValue] = {}
    if isinstance(op, WhileOp):
        copies.update(zip(body.args, op.inputs))
        del results[0]  # the next condition
    for inner in list(body.ops)[:-1]:
        case.block.insert_op_before(inner.clone(copies), op)
    for result, value in zip(op.results, results):
        result.replace_all_uses_with(copies.get(value, value))
    case.block.erase_op(op)
    return case


def with_step_skipped(case: Case, step: int) -> Case | None:
    """Its readers take one of its operands, so that the ops around it stay joined. None if no operand fits."""
    case = case.copy()
    op = case.steps[step]
    read = [value for value in op.results if value.first_use]
    operand = next((value for value in op.operands if len(read) == 1 and value.type == read[0].type), None)
    if operand is None:
        return None
    read[0].replace_all_uses_with(operand)
    case.block.erase_op(op)
    remove_dead_code(case.block, _is_source)
    return case


def without_notes(case: Case) -> Case:
    case = case.copy()
    for op in case.block.walk():
        for note in _NOTES:
            op.attributes.pop(note, None)
    return case


def as_function(case: Case) -> Case:
    """With arguments and results, as a test is written."""
    case = case.copy()
    fetches = [op for op in case.block.ops if is_op(op, pd.fetch)]
    for index, op in enumerate(fetches):
        with Builder(op) as builder:
            builder.attributes = op.attributes
            pd.fetch(op.operands[0], name=result_name(index), col=index)
        case.block.erase_op(op)
    variables = interface(case.function)
    set_signature(case.function, list(variables.inputs), list(variables.fetches))
    return case
