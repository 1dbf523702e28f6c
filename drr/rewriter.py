"""Apply patterns until none matches: which pattern is tried where, and in which order."""

from collections import Counter, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from xdsl.dialects import func
from xdsl.ir import Block, Operation, SSAValue

from ..analysis.order import Order
from ..analysis.training_step import is_grad_op
from ..analysis.weights import Weights, fold_constants, function_around
from ..dialects.define.definition import Op
from ..dialects.define.dims import flatten
from ..dialects.define.targets import expect_target
from ..dialects.ir.builder import ON, Symbol
from ..dialects.ir.operation import DefinedOp
from ..dialects.ir.places import describe
from ..dialects.ir.program import ops_of_block
from ..formats.programs import AnyProgram, OpenProgram, module_to_edit, open_program
from .errors import PatternError, Refusal
from .language import Pattern
from .matcher import Bindings, Matcher, NearMiss, evaluate_in
from .replacement import Replacement

Groups = dict[tuple[Any, ...], list[Bindings]]
"""Matches that wait to be rewritten together, by their pattern, sub-mesh and key."""


@dataclass
class Outcome:
    applied: Counter[str] = field(default_factory=Counter)
    """How often each pattern fired."""
    with_backward: Counter[str] = field(default_factory=Counter)
    near_misses: list[NearMiss] = field(default_factory=list)
    program: OpenProgram | Operation | None = field(default=None, repr=False, compare=False)
    """What was rewritten. For a path, it is the program that was read; the file stays as it is."""


class _BlockRewriter:
    def __init__(self, block: Block, outcome: Outcome, explain: bool, target: str | None) -> None:
        self.block = block
        self.function = function_around(block.parent_op())
        self.weights = Weights(self.function)
        self.target = target
        self.made: list[Operation] = []
        self.outcome = outcome
        self.explain = explain
        self.ops = list(ops_of_block(block))
        self.rewrites_left = 100 + 10 * len(self.ops)
        self.recent_patterns: deque[str] = deque(maxlen=16)
        self.misses: dict[tuple[Pattern, Operation], NearMiss | None] = {}

    @cached_property
    def order(self) -> Order:
        return Order(self.block)

    @cached_property
    def has_gradients(self) -> bool:
        one_of_each_kind = dict(zip(map(type, self.ops), self.ops)).values()
        return any(isinstance(op, DefinedOp) and (op.DEFINITION.forward or is_grad_op(op)) for op in one_of_each_kind)

    def run(self, patterns: Sequence[Pattern]) -> None:
        """Patterns of greater benefit go first. After the first round, only what was touched is looked at."""
        benefits = sorted({pattern.benefit for pattern in patterns}, reverse=True)
        pending = self.ops
        while pending:
            touched: list[Operation] = []
            for benefit in benefits:
                chosen = [pattern for pattern in patterns if pattern.benefit == benefit]
                touched += self.sweep(chosen, pending + touched)
            pending = touched
        for miss in reversed(self.misses.values()):
            if miss is not None and miss.root.parent is not None and miss.op.parent is not None:
                self.outcome.near_misses.append(miss)

    def sweep(self, patterns: Sequence[Pattern], ops: Iterable[Operation]) -> list[Operation]:
        """Later ops go first, so that a pattern's optional tail is taken. Gives the ops worth another look."""
        by_root: dict[Op, dict[Pattern, None]] = {}
        for pattern in patterns:
            for definition, _ in pattern.root_ops:
                by_root.setdefault(definition, {})[pattern] = None
        roots = {op for op in ops if isinstance(op, DefinedOp) and op.DEFINITION in by_root and op.parent is self.block}
        if not roots:
            return []

        groups: Groups = {}
        touched: list[Operation] = []
        for op in sorted(roots, key=self.order.position.__getitem__, reverse=True):
            for pattern in by_root[op.DEFINITION]:
                if op.parent is not None:
                    touched += self.attempt(pattern, op, groups)
        for (pattern, *_), matches in groups.items():
            touched += self.rewrite_group(pattern, matches[::-1])
        return touched

    def attempt(self, pattern: Pattern, root: DefinedOp, groups: Groups) -> list[Operation]:
        """Rewrite the first match at `root` that can be rewritten. A pattern with a key only joins its group."""
        matcher = Matcher(pattern, root, self.weights)
        for bound in matcher.matches():
            if pattern.source.group_key is not None:
                groups.setdefault(_group_of(pattern, root, bound), []).append(dict(bound))
                return []
            try:
                return self.rewrite(pattern, [bound])
            except Refusal as refusal:
                matcher.fail(refusal.op, lambda cause=refusal.cause: cause, is_complete=True)
        if self.explain:
            self.misses[pattern, root] = matcher.near_miss()
        return []

    def rewrite_group(self, pattern: Pattern, matches: list[Bindings]) -> list[Operation]:
        """Matches that depend on each other cannot be one op; halves of them may."""
        matches = [bound for bound in matches if _is_current(bound)]
        if len(matches) < 2:
            return []
        try:
            return self.rewrite(pattern, matches)
        except Refusal as refusal:
            if self.explain:
                self.misses[pattern, refusal.op] = NearMiss(pattern.name, refusal.op, refusal.op, refusal.cause)
        half = len(matches) // 2
        return self.rewrite_group(pattern, matches[:half]) + self.rewrite_group(pattern, matches[half:])

    def rewrite(self, pattern: Pattern, matches: Sequence[Bindings]) -> list[Operation]:
        replacement = Replacement(pattern, matches, self.order, self.target)
        made, readers, has_backward = replacement.apply(try_backward=self.has_gradients and pattern.derives_backward)
        touched = [*made, *readers]
        self.made += made
        self.outcome.applied[pattern.name] += 1
        self.outcome.with_backward[pattern.name] += has_backward
        self.recent_patterns.append(pattern.name)
        self.rewrites_left -= 1
        if self.rewrites_left < 0:
            names = " and ".join(dict.fromkeys(self.recent_patterns))
            raise PatternError(
                f"{describe(touched[0])}: rewriting does not end: {names} keep undoing or repeating their work"
            )
        return touched


def _group_of(pattern: Pattern, root: Operation, bound: Bindings) -> tuple[Any, ...]:
    key = evaluate_in(bound, pattern.source.group_key)
    comparable = [item.value if isinstance(item, Symbol) else item for item in key]
    return (pattern, root.attributes.get(ON), *comparable)


def _is_current(bound: Bindings) -> bool:
    """Whether no rewrite since the match has removed a part of it."""
    for item in flatten(bound.values()):
        op = item.owner if isinstance(item, SSAValue) else item
        if isinstance(op, Operation) and op.parent is None:
            return False
    return True


def apply_patterns(
    root: AnyProgram | Operation,
    patterns: Iterable[Pattern],
    *,
    explain: bool = False,
    fold: bool = True,
    target: str | None = None,
) -> Outcome:
    """Rewrite a program, or every block under one of its ops, in place until no pattern matches.

    A path is read and its file is left alone; the outcome's `program` is the result. With `fold`, new ops that read
    only weights become derived state. With a `target`, no fused op is made that Paddle cannot run there.
    """
    if target is not None:
        expect_target(target)
    if isinstance(root, Operation):
        outcome = Outcome(program=root)
    else:
        program = open_program(root)
        outcome = Outcome(program=program)
        root = module_to_edit(program)
    patterns = list(patterns)
    blocks = [block for region in root.regions for block in region.blocks]
    made: dict[func.FuncOp, set[Operation]] = {}
    for block in blocks:
        rewriter = _BlockRewriter(block, outcome, explain, target)
        rewriter.run(patterns)
        # A pattern neither matches nor makes an op with regions.
        blocks += [inner for op in rewriter.ops for region in op.regions for inner in region.blocks]
        if fold and rewriter.made and rewriter.function is not None:
            made.setdefault(rewriter.function, set()).update(rewriter.made)
    for function, ops in made.items():
        fold_constants(function, ops)
    return outcome
