"""The one module that touches xDSL's private fields, or bypasses the constructors of its ops.

Most of it does what a public call does, faster; the rest has no public form. A test holds each against xDSL.
"""

from abc import ABCMeta
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache, wraps
from operator import attrgetter
from typing import Any, Self, TypeVar

from xdsl.dialects.builtin import FileLineColLoc, StringAttr, UnknownLoc
from xdsl.ir import Attribute, Block, Operation, OpOperands, OpResult, SSAValue, SSAValues, Use
from xdsl.irdl import IRDLOperation
from xdsl.parser import Parser
from xdsl.utils.lexer import Span

from ..unchecked import number, unchecked

_OpT = TypeVar("_OpT", bound=Operation)
_AttributeT = TypeVar("_AttributeT", bound=Attribute)
_NOWHERE = UnknownLoc()
_NO_VALUES = SSAValues[Any]()
_new = object.__new__

operands_of: Callable[[Operation], tuple[SSAValue, ...]] = attrgetter("_operands")
"""`op.operands` without its wrapper. An edit of the operands makes a new tuple."""


class _FastResult(OpResult):
    """Hashed and read without a call into Python, and held in one piece of memory: every pass walks values and ops."""

    __slots__ = ("_type", "first_use", "index", "op")
    __hash__ = object.__hash__
    __eq__ = object.__eq__  # pyright: ignore[reportAssignmentType]


_FastResult.type, _FastResult.owner = _FastResult._type, _FastResult.op  # pyright: ignore


class _FastUse(Use):
    __slots__ = ("_index", "_next_use", "_operation", "_prev_use")


_FastUse.operation, _FastUse.index = _FastUse._operation, _FastUse._index  # pyright: ignore


class _FastOperands(OpOperands):
    """Over a plain tuple, which is quicker to make and to read than xDSL's `SSAValues`."""

    def __getitem__(self, idx: Any) -> Any:
        found = self._op._operands[idx]
        return SSAValues(found) if type(idx) is slice else found

    def __setitem__(self, idx: int, operand: SSAValue) -> None:
        super().__setitem__(idx, operand)
        _operands_changed(self._op)


def _operands_changed(op: Operation) -> None:
    if isinstance(op, FastOperation):
        op._forget_derived()


def _start_reading(op: Operation, operands: Sequence[SSAValue]) -> None:
    """For an op that has no operands yet."""
    uses: list[Use] = []
    for value in operands:
        use = _new(_FastUse)
        use._operation = op
        use._index = len(uses)
        use._prev_use = None
        use._next_use = following = value.first_use
        value.first_use = use
        if following is not None:
            following._prev_use = use
        uses.append(use)
    op._operands = tuple(operands)  # pyright: ignore[reportAttributeAccessIssue]
    op._operand_uses = tuple(uses)


def _assign_all_operands(op: Operation, operands: Iterable[SSAValue]) -> None:
    new = tuple(operands)
    drop_operands(op)
    _start_reading(op, new)


class _Concrete(ABCMeta):
    """An op class has no virtual subclasses, so `isinstance` need not search for them."""

    __instancecheck__ = type.__instancecheck__  # pyright: ignore[reportAssignmentType]


class FastOperation(IRDLOperation, metaclass=_Concrete):
    """Hashed and walked without a call into Python."""

    __slots__ = ("_next_op", "_operand_uses", "_operands", "_prev_op", "parent", "results")
    __hash__ = object.__hash__
    __eq__ = object.__eq__  # pyright: ignore[reportAssignmentType]
    operands = property(_FastOperands, _assign_all_operands)  # pyright: ignore

    @wraps(IRDLOperation.__init__, assigned=())  # for the signature that `help` shows
    def __new__(cls, *args: Any, **options: Any) -> Self:
        """The slots hide the defaults that xDSL's constructors count on."""
        op = object.__new__(cls)
        op._operands, op._operand_uses = _NO_VALUES, ()
        op.parent = op._next_op = op._prev_op = None
        return op

    def _forget_derived(self) -> None:
        """Called on each edit that may give an operand another type."""


FastOperation.next_op = FastOperation._next_op  # pyright: ignore


def uses_of(value: SSAValue) -> list[tuple[Operation, int]]:
    """The reader and the operand's index of each of `value.uses`."""
    found: list[tuple[Operation, int]] = []
    use = value.first_use
    while use is not None:
        found.append((use._operation, use._index))
        use = use._next_use
    return found


def create_op(
    cls: type[_OpT],
    operands: Sequence[SSAValue],
    result_types: Sequence[Attribute],
    attributes: Mapping[str, Attribute],
    location: Any = None,
) -> _OpT:
    """`cls.create` for an op without successors, in half the time. The caller adds properties and regions."""
    op = _new(cls)
    _start_reading(op, operands)
    results: list[OpResult] = []
    for type in result_types:
        result = _new(_FastResult)
        result._type = type
        result.op = op
        result.index = len(results)
        result.first_use = None
        results.append(result)
    op.results = SSAValues(results) if results else _NO_VALUES
    op.attributes = dict(attributes)
    op.location = _NOWHERE if location is None else location
    op.parent = op._next_op = op._prev_op = None
    return op


def insert_after(block: Block, op: Operation, earlier: Operation) -> None:
    """`Block.insert_op_after` climbs through all that holds the block, though only an op with regions can hold it."""
    if op.regions or op.parent is not None or earlier.parent is not block:
        block.insert_op_after(op, earlier)
        return
    op.parent = block
    following = op._next_op = earlier._next_op
    op._prev_op = earlier
    earlier._next_op = op
    if following is None:
        block._last_op = op
    else:
        following._prev_op = op


def insert_before(block: Block, op: Operation, later: Operation) -> None:
    """As `Block.insert_op_before`."""
    if later._prev_op is None:
        block.insert_op_before(op, later)
    else:
        insert_after(block, op, later._prev_op)


def append(block: Block, op: Operation) -> None:
    """As `Block.add_op`."""
    if block._last_op is None:
        block.add_op(op)
    else:
        insert_after(block, op, block._last_op)


def detach(op: Operation) -> None:
    """As `Operation.detach`."""
    earlier, later = op._prev_op, op._next_op
    if earlier is None or later is None:
        op.detach()
    else:
        earlier._next_op = later
        later._prev_op = earlier
        op.parent = op._prev_op = op._next_op = None


def set_operands(op: Operation, by_index: Mapping[int, SSAValue]) -> None:
    """Set many operands at once. Setting one through `op.operands` copies them all."""
    operands = list(op._operands)
    for index, new in by_index.items():
        old, use = operands[index], op._operand_uses[index]
        old.remove_use(use)
        new.add_use(use)
        operands[index] = new
        if new.type is not old.type:
            _operands_changed(op)
    op._operands = tuple(operands)  # pyright: ignore[reportAttributeAccessIssue]


def replace_operands(op: Operation, replacements: Mapping[SSAValue, SSAValue]) -> None:
    operands = op._operands
    if not replacements.keys().isdisjoint(operands):
        set_operands(op, {index: replacements[value] for index, value in enumerate(operands) if value in replacements})


def drop_operands(op: Operation) -> None:
    """As `op.operands = ()`."""
    for value, use in zip(op._operands, op._operand_uses):
        value.remove_use(use)
    op._operands, op._operand_uses = _NO_VALUES, ()
    _operands_changed(op)


def set_type(value: SSAValue, type: Attribute) -> None:
    """In place, where `Rewriter.replace_value_with_new_type` makes another value."""
    value._type = type
    for reader, _ in uses_of(value):
        _operands_changed(reader)


def set_name(value: SSAValue, name: str) -> None:
    """As `name_hint`, which would drop the end of a name such as `x_1`."""
    value._name = name


_file_name = lru_cache(maxsize=128)(StringAttr)


def location(file: str, line: int, column: int) -> FileLineColLoc:
    """Column 0 means that `line` counts ops, as in a JSON file. xDSL's checked constructors are too slow per op."""
    return unchecked(FileLineColLoc, filename=_file_name(file), line=number(line), column=number(column))


def with_notes(attribute: _AttributeT, **notes: Any) -> _AttributeT:
    """An equal attribute with more fields, which are neither printed nor compared."""
    return unchecked(type(attribute), **(vars(attribute) | notes))


def resume_from(parser: Parser, position: int) -> None:
    """Go on parsing at another place in the text."""
    parser._resume_from(position)


def define_value(parser: Parser, name: str, value: SSAValue, span: Span) -> None:
    """Tell the parser of a value, as if it had read `%name = ...`."""
    parser._register_ssa_definition(name, (value,), span)
