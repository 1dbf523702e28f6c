"""Apply patterns. A rewrite happens whole or not at all, and the engine answers for its safety."""

from collections import Counter, deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, cast

from xdsl.ir import Block, Operation, SSAValue

from ..analysis.dead_code import erase_unused
from ..analysis.order import Order
from ..dialects.define.definition import Op
from ..dialects.errors import ShapeError
from ..dialects.ir.builder import ON, Builder, value_of
from ..dialects.ir.operation import DefinedOp
from ..dialects.ir.places import describe, place
from ..dialects.ir.program import ops_of_block
from ..dialects.ir.xdsl_internals import replace_operands
from ..dialects.types import meta_of
from .backward import build_backward, find_backward
from .errors import PatternError
from .graph import Outline, SourceOp, Term, evaluate, terms_in
from .language import Pattern
from .matcher import Bindings, Matcher, NearMiss, bound_value, term_value
from .ordering import Arrangement, Refusal


@dataclass
class Outcome:
    applied: Counter[str] = field(default_factory=Counter)
    """How often each pattern fired."""
    with_backward: Counter[str] = field(default_factory=Counter)
    near_misses: list[NearMiss] = field(default_factory=list)


class _BlockRewriter:
    def __init__(self, block: Block, outcome: Outcome, explain: bool) -> None:
        self.block, self.outcome, self.explain = block, outcome, explain
        self.ops = list(ops_of_block(block))
        self.budget = 100 + 10 * len(self.ops)
        self.recent: deque[str] = deque(maxlen=16)
        self.misses: dict[tuple[Pattern, Operation], NearMiss | None] = {}

    @cached_property
    def order(self) -> Order:
        return Order(self.block)

    @cached_property
    def has_gradients(self) -> bool:
        return any(isinstance(op, DefinedOp) and op.DEFINITION.forward for op in self.ops)

    def run(self, patterns: Sequence[Pattern]) -> None:
        levels = sorted({pattern.benefit for pattern in patterns}, reverse=True)
        fresh = self.ops
        while fresh:
            pending, fresh = fresh, []
            for benefit in levels:
                fresh += self.sweep([pattern for pattern in patterns if pattern.benefit == benefit], pending + fresh)
        self.outcome.near_misses += [
            miss for miss in reversed(self.misses.values()) if miss and miss.root.parent and miss.op.parent
        ]

    def sweep(self, patterns: Sequence[Pattern], ops: Iterable[Operation]) -> list[Operation]:
        """Later ops go first, so that a pattern's optional tail is taken. Gives the ops worth another look."""
        by_root: dict[Op, dict[Pattern, None]] = {}
        for pattern in patterns:
            for definition, _ in pattern.root_ops:
                by_root.setdefault(definition, {})[pattern] = None
        roots = {op for op in ops if isinstance(op, DefinedOp) and op.DEFINITION in by_root and op.parent is self.block}
        if not roots:
            return []
        groups: dict[tuple[Any, ...], list[Bindings]] = {}
        touched: list[Operation] = []
        for op in sorted(roots, key=self.order.position.__getitem__, reverse=True):
            for pattern in by_root[op.DEFINITION]:
                if op.parent is not None:
                    touched += self.attempt(pattern, op, groups)
        for (pattern, *_), members in groups.items():
            touched += self.rewrite_group(pattern, members[::-1])
        return touched

    def attempt(
        self, pattern: Pattern, root: DefinedOp, groups: dict[tuple[Any, ...], list[Bindings]]
    ) -> list[Operation]:
        matcher = Matcher(pattern, root)
        for bound in matcher.matches():
            if pattern.source.group_key is not None:
                key = evaluate(pattern.source.group_key, {}, lambda term, bound=bound: term_value(term, bound))
                shared = (root.attributes.get(ON), *(getattr(item, "value", item) for item in key))
                groups.setdefault((pattern, *shared), []).append(dict(bound))
                return []
            try:
                return self.rewrite(pattern, [bound])
            except Refusal as refusal:
                matcher.fail(refusal.op, lambda cause=refusal.cause: cause, is_complete=True)
        if self.explain:
            self.misses[pattern, root] = matcher.near_miss()
        return []

    def rewrite_group(self, pattern: Pattern, members: list[Bindings]) -> list[Operation]:
        """Members that depend on each other cannot be one op; halves of them may."""
        members = [bound for bound in members if self.is_current(bound)]
        if len(members) < 2:
            return []
        try:
            return self.rewrite(pattern, members)
        except Refusal as refusal:
            self.misses[pattern, refusal.op] = (
                NearMiss(pattern.name, refusal.op, refusal.op, refusal.cause) if self.explain else None
            )
            half = len(members) // 2
            return self.rewrite_group(pattern, members[:half]) + self.rewrite_group(pattern, members[half:])

    @staticmethod
    def is_current(bound: Bindings) -> bool:
        ops = (item.owner if isinstance(item, SSAValue) else item for item in bound.values())
        return all(op.parent is not None for op in ops if isinstance(op, Operation))

    def rewrite(self, pattern: Pattern, members: Sequence[Bindings]) -> list[Operation]:
        matched = {op: term for bound in members for term, op in bound.items() if isinstance(term, SourceOp)}
        forward = sorted(
            (op for op, term in matched.items() if not term.is_kept and term.operands),
            key=self.order.position.__getitem__,
        )
        outputs = [value for bound in members for old in pattern.replacements if (value := bound_value(old, bound))]
        backward = find_backward(forward, outputs) if self.has_gradients and pattern.derives_backward else None
        refusal = None
        for gradient in [backward, None] if backward else [None]:
            builder = Builder(like=cast(Operation, outputs[0].owner))
            try:
                with builder:
                    replaced = self.build(pattern, members)
                    removed = list(forward)
                    if gradient:
                        builder.imitate(gradient.ops[0])
                        removed += build_backward(gradient, cast(list[DefinedOp], list(builder.ops)), replaced)
                touched = self.commit(builder, removed, replaced, lambda: _notify(pattern, members))
            except Refusal as error:
                builder.discard()
                refusal = refusal or error
                continue
            except ShapeError as error:
                builder.discard()
                refusal = refusal or Refusal(cast(Operation, outputs[0].owner), f"the result cannot be built: {error}")
                continue
            except Exception:  # from a function of the pattern's author
                builder.discard()
                raise
            erase_unused([op for op in matched if op.parent is self.block])
            self.count(pattern, touched, has_backward=gradient is not None)
            return touched
        assert refusal is not None
        raise refusal

    def build(self, pattern: Pattern, members: Sequence[Bindings]) -> dict[SSAValue, SSAValue]:
        key = pattern.source.group_key
        shared = () if key is None else set(terms_in(key))

        def of_members(term: Term) -> Any:
            if term in shared:
                return term_value(term, members[0])
            values = [term_value(term, bound) for bound in members]
            return None if all(value is None for value in values) else values

        lookup = partial(term_value, bound=members[0]) if key is None else of_members
        known: dict[Any, Any] = {}
        replaced: dict[SSAValue, SSAValue] = {}
        for old, new in pattern.replacements.items():
            values = [bound_value(old, bound) for bound in members]
            if isinstance(new, Outline):
                _expect_only_shape_read(values, members)
            if any(values):
                made = evaluate(new, known, lookup)
                for value, item in zip(values, made if isinstance(made, list) else [made]):
                    if value is not None and item is not None and value.first_use is not None:
                        replaced[value] = value_of(item)
        return replaced

    def commit(
        self,
        builder: Builder,
        removed: Sequence[Operation],
        replaced: dict[SSAValue, SSAValue],
        certain: Callable[[], None],
    ) -> list[Operation]:
        gone, kept = set(removed), set(replaced.values())
        if len({op.attributes.get(ON) for op in (*removed, *builder.ops)}) > 1:
            raise Refusal(removed[0], "its ops run on different sub-meshes")
        for op in reversed(list(builder.ops)):
            if not any(result.first_use is not None or result in kept for result in op.results):
                builder.ops.remove(op)
                op.erase()
        for old, new in replaced.items():
            if old.type is not new.type and not meta_of(old).admits(meta_of(new).shape, meta_of(new).dtype):
                raise Refusal(
                    cast(Operation, old.owner), f"its result is {old.type}, but the replacement is {new.type}"
                )
            if new.owner in gone:
                raise Refusal(cast(Operation, new.owner), "the rewrite removes it, and yet the result is its value")
        for op in removed:
            for result in op.results:
                for use in () if result in replaced else result.uses:
                    if (reader := use.operation) not in gone:
                        raise Refusal(op, f"its result is also read by {reader.name} ({place(reader)})")
        arrangement = Arrangement(self.order, builder.ops, gone, replaced)
        certain()
        arrangement.commit()
        readers = [use.operation for old in replaced for use in old.uses if use.operation not in gone]
        for reader in dict.fromkeys(readers):
            replace_operands(reader, replaced)
        for op in removed:  # only each other reads them by now
            self.block.detach_op(op)
            op.operands = ()
        return [*builder.ops, *readers]

    def count(self, pattern: Pattern, touched: Sequence[Operation], has_backward: bool) -> None:
        self.outcome.applied[pattern.name] += 1
        self.outcome.with_backward[pattern.name] += has_backward
        self.recent.append(pattern.name)
        self.budget -= 1
        if self.budget < 0:
            names = " and ".join(dict.fromkeys(self.recent))
            raise PatternError(
                f"{describe(touched[0])}: rewriting does not end: {names} keep undoing or repeating their work"
            )


def _notify(pattern: Pattern, members: Sequence[Bindings]) -> None:
    for bound in members if pattern.source.observers else ():
        evaluate(pattern.source.observers, {}, lambda term, bound=bound: term_value(term, bound))


def _expect_only_shape_read(values: Iterable[SSAValue | None], members: Sequence[Bindings]) -> None:
    matched = {op for bound in members for op in bound.values() if isinstance(op, Operation)}
    for use in (use for value in values if value for use in value.uses if use.operation not in matched):
        reader = use.operation
        if not isinstance(reader, DefinedOp) or use.index not in reader.call.shape_only:
            owner = cast(Operation, reader.operands[use.index].owner)
            raise Refusal(owner, f"its result is also read by {reader.name} ({place(reader)})")


def apply_patterns(root: Operation, patterns: Iterable[Pattern], *, explain: bool = False) -> Outcome:
    """Rewrite every block under an op, such as a module, until no pattern matches."""
    outcome, patterns = Outcome(), list(patterns)
    blocks = [block for region in root.regions for block in region.blocks]
    for block in blocks:
        rewriter = _BlockRewriter(block, outcome, explain)
        rewriter.run(patterns)
        # A pattern neither matches nor makes an op with regions.
        blocks += [inner for op in rewriter.ops for region in op.regions for inner in region.blocks]
    return outcome
