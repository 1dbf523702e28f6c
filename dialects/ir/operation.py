"""An op in the IR: the base of the xDSL class that each definition has."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self

from xdsl.ir import Attribute, Block, SSAValue
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.utils.exceptions import VerifyException

from ..define.call import OPERAND_SIZES, RESULT_SIZES, Call, has_result_segments, nest_results
from ..define.definition import AT_RUN_TIME, Op
from ..define.kinds import INTS, checked, python_value
from ..errors import ShapeError, suggest
from ..types import is_absent, meta_of_type, metas_of
from . import syntax
from .xdsl_internals import FastOperation, create_op, operands_of


class DefinedOp(FastOperation):
    """An op in the IR. `op["axis"]` reads an operand or an attribute by name."""

    DEFINITION: ClassVar[Op]

    def __post_init__(self) -> None:
        # IRDL would search for defaults here, on every creation; `call` supplies them.
        self._call: Call | None = None
        """None after an edit, and while the properties are in others' hands."""
        self._last_call: Call | None = None
        self._last_properties: Mapping[str, Attribute] | None = None
        """Those that `_last_call` stands for."""

    @classmethod
    def from_call(
        cls,
        call: Call,
        operands: Sequence[SSAValue],
        result_types: Sequence[Attribute],
        result_sizes: Sequence[int] = (),
        attributes: Mapping[str, Attribute] = {},
        location: Any = None,
    ) -> Self:
        op = create_op(cls, operands, result_types, attributes, location)
        op._call = op._last_call = call
        op._properties = op._last_properties = None
        if call.op.has_list_result and len(result_sizes) > 1 and has_result_segments(call.op):
            op.properties[RESULT_SIZES] = INTS.encode(tuple(result_sizes))
            op._last_properties = dict(op.properties)
        return op

    def clone_without_regions(
        self,
        value_mapper: dict[SSAValue, SSAValue] | None = None,
        block_mapper: dict[Block, Block] | None = None,
        *,
        clone_name_hints: bool = True,
        clone_operands: bool = True,
    ) -> Self:
        """As xDSL's, but the copy need not work out its call again."""
        copies = {} if value_mapper is None else value_mapper
        operands = [copies.get(value, value) for value in operands_of(self)] if clone_operands else []
        types = [result.type for result in self.results]
        op = create_op(type(self), operands, types, self.attributes, self.location)
        op._call, op._last_call = None, self._last_call
        op._properties = None if self._properties is None else dict(self._properties)
        op._last_properties = self._last_properties
        for result, copy in zip(self.results, op.results):
            copies[result] = copy
            if clone_name_hints and result.name_hint is not None:
                copy.name_hint = result.name_hint
        return op

    @property
    def properties(self) -> dict[str, Attribute]:
        """The call's attributes as xDSL holds them. Few ops are ever asked, so they are made on demand."""
        if self._properties is None:
            assert self._last_call is not None
            self._last_properties = self._last_call.properties
            self._properties, self._call = dict(self._last_properties), None
        return self._properties

    @properties.setter
    def properties(self, new: dict[str, Attribute]) -> None:  # pyright: ignore[reportIncompatibleVariableOverride]
        self._properties: dict[str, Attribute] | None = new
        self._call = None

    @property
    def call(self) -> Call:
        """The op's definition with its operand types and attributes. It follows any edit to the op."""
        return self._call or self._work_out_call()

    def _work_out_call(self) -> Call:
        operands, call = operands_of(self), self._last_call
        if call is not None and self._properties == self._last_properties and len(call.metas) == len(operands):
            call = call.with_metas(metas_of(operands))
        else:
            call = self._decode()
            self._last_properties = dict(self.properties)
        self._last_call = call
        if self._properties is None:
            self._call = call
        return call

    def _forget_derived(self) -> None:
        self._call = None

    def _decode(self) -> Call:
        op = self.DEFINITION
        values: dict[str, Any] = {}
        for name, attribute in self.properties.items():
            if name in op.attribute:
                values[name] = python_value(attribute)
            elif name not in (OPERAND_SIZES, RESULT_SIZES):
                raise ShapeError(f"there is no attribute {name}{suggest(name, op.attribute)}")
        open_ended = [spec.optional or spec.is_list for spec in op.operands] + [True] * len(op.fed)
        sizes = self._segments("operands", OPERAND_SIZES, open_ended, len(operands_of(self)))
        for spec, size in zip(op.operands, sizes):
            if size > 1 and not spec.is_list:
                raise ShapeError(f"operand {spec.name} is one tensor, not {size}")
        for spec, size in zip(op.fed, sizes[len(op.operands) :]):
            if size:
                values[spec.name] = AT_RUN_TIME
        return Call.flat(op, sizes, metas_of(operands_of(self)), values)

    def _segments(self, what: str, key: str, open_ended: list[bool], count: int) -> tuple[int, ...]:
        """How many of `count` values each declared operand or result has. With two open ends, `key` must say."""
        fixed = open_ended.count(False)
        if sum(open_ended) < 2:
            sizes = tuple(count - fixed if is_open else 1 for is_open in open_ended)
        elif key in self.properties:
            sizes = checked(INTS, key, python_value(self.properties[key]))
        else:
            raise ShapeError(f"property {key} is missing")
        fits = all(size >= 0 if is_open else size == 1 for size, is_open in zip(sizes, open_ended))
        if not fits or len(sizes) != len(open_ended) or sum(sizes) != count:
            raise ShapeError(f"{count} {what} do not fit the op, which has {fixed} that it always needs")
        return sizes

    @property
    def result_sizes(self) -> tuple[int, ...]:
        if not self.DEFINITION.has_list_result and len(self.results) == len(self.DEFINITION.results):
            return (1,) * len(self.results)
        lists = [spec.is_list for spec in self.DEFINITION.results]
        return self._segments("results", RESULT_SIZES, lists, len(self.results))

    def nested_results(self) -> list[Any]:
        """One entry for each declared result: a value or a list of values."""
        return nest_results(self.DEFINITION, self.result_sizes, tuple(self.results))

    def __getitem__(self, name: str) -> Any:
        call = self.call
        attributes = call.attributes
        return attributes[name] if name in attributes else call.named(operands_of(self))[name]

    def check(self) -> None:
        """Raise ShapeError unless the result types are those that the operands and attributes give."""
        if self.regions:
            raise ShapeError("it takes no region")
        relation = self.call.relation
        if relation is None:
            self.nested_results()  # their number can still be checked
            return
        if len(self.results) != len(relation.result_metas):
            raise ShapeError(f"it has {len(relation.result_metas)} results, not {len(self.results)}")
        for result, inferred in zip(self.results, relation.result_metas):
            if inferred is not None and result.type is inferred.type:
                continue
            index, declared = result.index, meta_of_type(result.type)
            if is_absent(result):
                if result.first_use is not None:
                    raise ShapeError(f"result {index} is absent but used")
            elif declared is None or inferred is None or not declared.admits(inferred.shape, inferred.dtype):
                raise ShapeError(f"result {index} is declared {result.type}, but is {inferred or 'absent'}")

    def verify_(self) -> None:
        try:
            self.check()
        except ShapeError as error:
            raise VerifyException(f"{self.name}: {error}") from None

    def print(self, printer: Printer) -> None:
        try:
            call = self.call
            results = self.nested_results() if call.op.has_list_result else self.results
        except ShapeError:
            # xDSL prints an op that does not verify as part of the diagnostic.
            printer.print_op_with_default_format(self)
        else:
            syntax.print_call(printer, call, operands_of(self), self.attributes, results)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        return cls.from_call(*syntax.parse_call(cls.DEFINITION, parser))


def set_call(op: DefinedOp, call: Call) -> None:
    """Give an op other attributes. The call must take its operands' types, and give its results'."""
    if op._properties is None:
        op._call = op._last_call = call
    else:
        op._properties.update(call.properties)


def is_op(op: object, *definitions: Op) -> bool:
    return isinstance(op, DefinedOp) and op.DEFINITION in definitions
