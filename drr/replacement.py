"""Replace what a pattern matched. That happens whole or not at all, and the engine answers for its safety."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple, cast

from xdsl.ir import Operation, SSAValue

from ..analysis.dead_code import erase_unused, is_unused
from ..analysis.order import Order
from ..dialects.define.dims import flatten
from ..dialects.define.targets import obstacle
from ..dialects.errors import ShapeError
from ..dialects.ir.builder import ON, Builder, value_of
from ..dialects.ir.operation import DefinedOp
from ..dialects.ir.places import place
from ..dialects.ir.xdsl_internals import detach, drop_operands, replace_operands, uses_of
from ..dialects.types import meta_of
from .backward import Backward, build_backward, find_backward
from .errors import Refusal
from .graph import Outline, SourceOp, Term, evaluate, terms_in
from .language import Pattern
from .matcher import Bindings, bound_value, evaluate_in, tensors_in, term_value
from .ordering import Arrangement, producer_of


class Replaced(NamedTuple):
    made: list[Operation]
    readers: list[Operation]
    has_backward: bool


class Replacement:
    """One rewrite: of one match, or of all the matches of a group."""

    def __init__(self, pattern: Pattern, matches: Sequence[Bindings], order: Order, target: str | None) -> None:
        self.target = target
        self.pattern = pattern
        self.matches = matches
        self.order = order
        self.matched: dict[DefinedOp, SourceOp] = {}
        self.outputs: list[SSAValue] = []
        for bound in matches:
            self.matched.update({op: term for term, op in bound.items() if isinstance(term, SourceOp)})
            for old in pattern.replacements:
                self.outputs += tensors_in(bound_value(old, bound))
        removed = [op for op, term in self.matched.items() if not term.is_shared]
        self.forward = sorted(removed, key=order.position.__getitem__)

    def apply(self, try_backward: bool) -> Replaced:
        """With its gradient if the program holds that and it can be replaced, or else alone. May raise Refusal."""
        backward = find_backward(self.forward, self.outputs) if try_backward else None
        if backward is None:
            return self._replace(None)
        try:
            return self._replace(backward)
        except Refusal as first:
            try:
                return self._replace(None)
            except Refusal:
                raise first from None

    def _replace(self, backward: Backward | None) -> Replaced:
        root = producer_of(self.outputs[0])
        builder = Builder(like=root)
        try:
            with builder:
                replaced = self._build()
                removed = list(self.forward)
                if backward is not None:
                    builder.imitate(backward.ops[0])
                    removed += build_backward(backward, cast(list[DefinedOp], list(builder.ops)), replaced)
            _expect_one_sub_mesh(removed, builder.ops)
            _discard_unused(builder, replaced)
            _expect_replaceable(removed, replaced)
            if self.target is not None:
                _expect_to_run(builder.ops, self.target, root)
            arrangement = Arrangement(self.order, builder.ops, set(removed), replaced)
            for bound in self.matches:
                evaluate_in(bound, self.pattern.source.observers)
        except ShapeError as error:
            builder.discard()
            raise Refusal(root, f"the result cannot be built: {error}") from None
        except Exception:  # a refusal, or an error in a function of the pattern's author
            builder.discard()
            raise
        arrangement.commit()
        return Replaced(builder.ops, self._remove(removed, replaced), has_backward=backward is not None)

    def _build(self) -> dict[SSAValue, SSAValue]:
        """Add the pattern's result to the active builder. Gives the new value for each old one that is read."""
        if self.pattern.source.group_key is None:
            lookup = partial(term_value, bound=self.matches[0])
        else:
            lookup = partial(self._value_in_group, shared=set(terms_in(self.pattern.source.group_key)))
        computed: dict[Any, Any] = {}
        replaced: dict[SSAValue, SSAValue] = {}
        for old, new in self.pattern.replacements.items():
            found = [bound_value(old, bound) for bound in self.matches]
            values = [value for entry in found for value in tensors_in(entry) or [None]]
            present = [value for value in values if value is not None]
            if not present:
                continue
            if isinstance(new, Outline):
                self._expect_only_shape_read(present)
            made = evaluate(new, computed, lookup)
            items = list(flatten([made]))
            if old.is_list and len(items) != len(values):
                raise ShapeError(f"it has {len(items)} tensors for a list of {len(values)}")
            for value, item in zip(values, items):
                if value is not None and item is not None and value.first_use is not None:
                    replaced[value] = value_of(item)
        return replaced

    def _value_in_group(self, term: Term, shared: set[Term]) -> Any:
        """One value for a term of the key, and for any other, a list with each match's."""
        if term in shared:
            return term_value(term, self.matches[0])
        values = [term_value(term, bound) for bound in self.matches]
        return None if all(value is None for value in values) else values

    def _expect_only_shape_read(self, values: Sequence[SSAValue]) -> None:
        for value in values:
            for use in value.uses:
                reader = use.operation
                reads_shape = isinstance(reader, DefinedOp) and use.index in reader.call.shape_only
                if reader not in self.matched and not reads_shape:
                    raise _also_read(producer_of(value), reader)

    def _remove(self, removed: Sequence[Operation], replaced: dict[SSAValue, SSAValue]) -> list[Operation]:
        """Hand the old values' readers the new ones, and take the old ops out. Gives those readers."""
        block = self.order.block
        gone = set(removed)
        readers = [reader for old in replaced for reader, _ in uses_of(old) if reader not in gone]
        for reader in dict.fromkeys(readers):
            replace_operands(reader, replaced)
        for op in removed:  # only each other reads them by now
            detach(op)
            drop_operands(op)
        erase_unused([op for op in self.matched if op.parent is block])
        return readers


def _expect_one_sub_mesh(removed: Sequence[Operation], new: Sequence[Operation]) -> None:
    sub_meshes = {op.attributes.get(ON) for op in (*removed, *new)}
    if len(sub_meshes) > 1:
        raise Refusal(removed[0], "its ops run on different sub-meshes")


def _expect_to_run(new: Sequence[Operation], target: str, root: Operation) -> None:
    for op in new:
        if isinstance(op, DefinedOp) and op.DEFINITION.is_fused and (cause := obstacle(op.call, target)):
            raise Refusal(root, f"{op.name} would not run: {cause}")


def _discard_unused(builder: Builder, replaced: dict[SSAValue, SSAValue]) -> None:
    """The new ops are in no block yet, so no sweep of dead code would find them."""
    needed = set(replaced.values())
    for op in reversed(list(builder.ops)):
        if needed.isdisjoint(op.results) and is_unused(op):
            builder.ops.remove(op)
            op.erase()


def _expect_replaceable(removed: Sequence[Operation], replaced: dict[SSAValue, SSAValue]) -> None:
    """Each new value must fit the old one's type, and nothing that stays may read a value that goes."""
    gone = set(removed)
    for old, new in replaced.items():
        if old.type is not new.type and not meta_of(old).admits(meta_of(new).shape, meta_of(new).dtype):
            raise Refusal(producer_of(old), f"its result is {old.type}, but the replacement is {new.type}")
        if new.owner in gone:
            raise Refusal(producer_of(new), "the rewrite removes it, and yet the result is its value")
    for op in removed:
        for result in op.results:
            if result in replaced:
                continue
            for reader, _ in uses_of(result):
                if reader not in gone:
                    raise _also_read(op, reader)


def _also_read(op: Operation, reader: Operation) -> Refusal:
    return Refusal(op, f"its result is also read by {reader.name} ({place(reader)})")
