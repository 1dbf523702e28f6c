"""One step of a program, for all ranks and all micro-batches together."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache

from xdsl.dialects import func
from xdsl.ir import Block, Operation, SSAValue

from ...analysis.stacks import has_only_idle_lists, is_idle_stack_op
from ...dialects.define.call import Call
from ...dialects.define.definition import dist, pd
from ...dialects.define.kinds import python_value
from ...dialects.dist.jobs import MICRO_BATCHES, JobOp, is_pipelined, settings_of
from ...dialects.dist.placement import MICRO
from ...dialects.dist.program import DIST_ATTR, is_local, mesh_of
from ...dialects.ir.builder import INHERITED
from ...dialects.ir.control_flow import GroupOp, IfOp, WhileOp, YieldOp
from ...dialects.ir.operation import DefinedOp, is_op
from ...dialects.ir.program import ops_of_block
from ...dialects.ir.xdsl_internals import operands_of
from ...dialects.types import DYNAMIC, is_absent, meta, meta_of_type
from .algebra.numbers import is_unknown
from .algebra.terms import Head, Term
from .meanings.evaluation import Meanings
from .ranks.buckets import Buckets, starts_message
from .ranks.local_ops import LocalOps
from .ranks.mesh import Ranks
from .ranks.values import Fault, Held, Lost, Value

_VARIABLES = {pd.data, pd.parameter, pd.fetch, pd.write_back, dist.expect_equal_sizes}
_REARRANGING = (pd.split, pd.split_with_num, pd.slice, pd.unbind, pd.reshape, pd.transpose)
_MOST_ROUNDS = 6


def ranks_of(meanings: Meanings, function: func.FuncOp) -> Ranks:
    """Before lowering, a mesh is only a wish. The stages of a pipeline run different ops, so they hold no shards."""
    mesh = mesh_of(function)
    ways = dict(zip(mesh.names, mesh.sizes)) if is_local(function) else {}
    if is_pipelined(function):
        ways.pop(settings_of(function)["axis"], None)
        ways[MICRO] = python_value(function.attributes[MICRO_BATCHES])
    return Ranks(meanings.terms, ways)


def _is_unknown(op: Operation) -> bool:
    if isinstance(op, DefinedOp):
        return bool(op.DEFINITION.effect) and op.DEFINITION not in _VARIABLES
    return not isinstance(op, IfOp | WhileOp | GroupOp | YieldOp)


def _is_rearranged(op: DefinedOp, operands: Sequence[Value]) -> bool:
    """People gather shards along another dimension or in another order, and then put them in their places."""
    if op.DEFINITION is not dist.all_gather or not isinstance(x := operands[0], Held):
        return False
    is_split = all(any(name in axes for axes in x.axes) for name in op["over"].names)
    return is_split and all(is_op(use.operation, *_REARRANGING) for use in op.results[0].uses)


def _is_idle_repeat(op: DefinedOp) -> bool:
    """A second `to_partial` clears only what the first has cleared."""
    earlier = op.operands[0].owner if op.DEFINITION is dist.to_partial else None
    return isinstance(earlier, DefinedOp) and earlier.call is op.call


class Walk:
    """`given` has the inputs and the state. A value in `replaced` is taken to be that term, to test a suspicion."""

    def __init__(
        self,
        meanings: Meanings,
        ranks: Ranks,
        function: func.FuncOp,
        given: Mapping[SSAValue, Value],
        replaced: Mapping[SSAValue, Term] = {},
    ) -> None:
        self.meanings, self.ranks, self.terms = meanings, ranks, meanings.terms
        self.values: dict[SSAValue, Value] = dict(given)
        self.aliases: dict[SSAValue, SSAValue] = {}
        """The value inside a region that a result is."""
        self.notes: dict[Operation, str] = {}
        self.effects: list[tuple[Operation, Value]] = []
        """The ops that nobody knows, in order. Each may do anything."""
        self.ops = LocalOps(meanings, ranks)
        self._replaced = replaced
        self._buckets = Buckets(self.ops, self.values.__getitem__)
        self._job: JobOp | None = None
        self._assumed: dict[Term, bool] = {}
        self._branches: dict[SSAValue, tuple[Term, Value, Value]] = {}
        self._has_only_idle_lists = cache(lambda: has_only_idle_lists(function))
        self._replace(given)
        self._block(function.body.block)

    def _replace(self, values: Iterable[SSAValue]) -> None:
        for value in values:
            held, term = self.values.get(value), self._replaced.get(value)
            if term and isinstance(held, Held) and term.shape == held.term.shape:
                self.values[value] = held._replace(term=term)

    def _read(self, value: SSAValue) -> Value:
        """Within a branch, the result of an earlier `if` on the same condition is that branch's."""
        if self._assumed and (found := self._branches.get(value)) and found[0] in self._assumed:
            return found[1] if self._assumed[found[0]] else found[2]
        return self.values[value]

    def _block(self, block: Block) -> list[Value]:
        for op in ops_of_block(block):
            if isinstance(op, YieldOp | func.ReturnOp):
                return [self._read(value) for value in op.operands]
            if isinstance(op, DefinedOp) and op.DEFINITION in _VARIABLES:
                continue
            try:
                results = self._op(op)
            except Fault as fault:
                results = [fault] * len(op.results)
            for result, found in zip(op.results, results):
                if found is not None:
                    self.values[result] = Lost(op, found) if isinstance(found, Fault) else found
            if isinstance(op, DefinedOp):
                self._after(op)
        return []

    def _after(self, op: DefinedOp) -> None:
        operands = operands_of(op)
        if operands and (operands[0] in self._buckets.sent or starts_message(op)):
            with contextlib.suppress(Fault):
                self._expect_runnable(op)
                self.values.update(self._buckets.follow(op))
        if self.ranks.note:
            self.notes[op], self.ranks.note = self.ranks.note, ""
        if self._replaced:
            self._replace(op.results)
        if self.meanings.sizes.is_watching:
            for result in op.results:
                if isinstance(held := self.values.get(result), Held):
                    self.meanings.sizes.see(held.term)

    def _op(self, op: Operation) -> Sequence[Value | Fault | None]:
        if isinstance(op, DefinedOp) and not op.DEFINITION.effect:
            return self._defined(op)
        if isinstance(op, JobOp | GroupOp):
            outer, self._job = self._job, op if isinstance(op, JobOp) else self._job
            try:
                return self._region(op, op.body.block)
            finally:
                self._job = outer
        if isinstance(op, IfOp):
            return self._if(op)
        if is_idle_stack_op(op) and self._has_only_idle_lists():
            return [Held.whole(self.terms.constant(0))] * len(op.results)
        if not isinstance(op, WhileOp):
            return self._unknown(op)
        try:
            return self._while(op)
        except Fault as fault:
            return self._unfollowed(op, Lost(op, fault))

    def _region(self, op: Operation, block: Block) -> list[Value]:
        results = self._block(block)
        assert block.last_op is not None
        for result, inner in zip(op.results, block.last_op.operands):
            self.aliases[result] = inner
            self._branches.pop(result, None)
            if inner in self._branches:
                self._branches[result] = self._branches[inner]
        return results

    def _defined(self, op: DefinedOp) -> Sequence[Value | Fault | None]:
        operands = [self._read(value) for value in operands_of(op)]
        if any(type(x) is Lost for x in operands):
            operands = [self._shape_of(op, index, x) for index, x in enumerate(operands)]
            if lost := [x for x in operands if isinstance(x, Lost)]:
                return [max(lost, key=lambda x: x.fault.is_certain)] * len(op.results)
        known = [x for x in operands if not isinstance(x, Lost)]
        self._expect_runnable(op)
        if _is_idle_repeat(op):
            return known
        try:
            return self.ops.apply(op.call, known, [meta_of_type(result.type) for result in op.results])
        except Fault as fault:
            fault.is_certain &= not _is_rearranged(op, known)
            raise

    def _shape_of(self, op: DefinedOp, index: int, x: Value) -> Value:
        tensor = op.call.metas[index]
        is_enough = isinstance(x, Lost) and index in op.call.shape_only
        if is_enough and (tensor.is_static or op.DEFINITION is pd.depend):
            return Held.whole(self.terms.constant(0, [max(size, 0) for size in tensor.shape]))
        return x

    def _expect_runnable(self, op: DefinedOp) -> None:
        if not op.name.startswith("dist."):
            return
        over = op.call.attributes.get("over")
        names = over.names if over else ()
        if any(name not in self.ranks.ways for name in names):
            raise Fault("the verifier cannot follow a collective between stages, or in a function that is not local")
        is_silent = is_op(op, dist.slice, dist.to_partial, dist.span, dist.axis_index)
        if MICRO in names and self._job and (self._job.kind == "O" or not is_silent):
            raise Fault("a job sees one micro-batch or none, so it cannot work across them", is_certain=True)
        if op.DEFINITION is dist.all_reduce_start:
            for use in op.results[0].uses:
                reader = use.operation
                is_unread = isinstance(reader, DefinedOp) and use.index in reader.call.shape_only
                if not is_unread and not is_op(reader, dist.wait, pd.depend):
                    raise Fault(f"{reader.name} reads its result, and does not wait for it", is_certain=True)

    def _whole(self, op: Operation, values: Sequence[Value], purpose: str) -> list[Term] | Lost:
        for index, x in enumerate(values):
            if isinstance(x, Lost):
                return x
            if not isinstance(x, Held) or not x.is_whole:
                fact = x if isinstance(x, Held) else "different on each rank"
                is_certain = isinstance(x, Held) and bool(x.partial) and x.kind == "sum"
                return Lost(op, Fault(f"{{{index}}} is {fact}; {purpose} needs it whole", is_certain))
        return [x.term for x in values if isinstance(x, Held)]

    def _made(self, head: Head, operands: Sequence[Term], result: SSAValue) -> Held:
        """Of which only the declared type is known."""
        tensor = meta_of_type(result.type)
        name = (head, tuple(operands))
        shape = [
            self.terms.size((name, i)) if n == DYNAMIC else n for i, n in enumerate(tensor.shape if tensor else ())
        ]
        return Held.whole(self.terms.atom(head, operands, shape))

    def _unknown(self, op: Operation) -> Sequence[Value | None]:
        operands = self._whole(op, [self._read(value) for value in op.operands], "an unknown op")
        if op.regions or (self._job and self._job.kind != "O" and self.ranks.ways[MICRO] > 1):
            operands = Lost(op, Fault("nobody knows what this op does with a region, or for each micro-batch"))
        if isinstance(operands, Lost):
            self.effects.append((op, operands))
            return [operands] * len(op.results)
        own = {key: value for key, value in op.attributes.items() if key not in (*INHERITED, DIST_ATTR)}
        context = (len(self.effects), self.meanings.moment, tuple(self._assumed.items()))
        head = (
            "unknown",
            op.name,
            *(f"{key} {value}" for key, value in sorted((own | op.properties).items())),
            context,
        )
        self.effects.append((op, Held.whole(self.terms.atom(head, operands, ()))))
        return [None if is_absent(x) else self._made((*head, x.index), operands, x) for x in op.results]

    @contextlib.contextmanager
    def _sometimes(self) -> Iterator[None]:
        """What may not run says nothing of the inputs' sizes."""
        sizes = self.meanings.sizes
        may_learn, sizes.may_learn = sizes.may_learn, False
        try:
            yield
        finally:
            sizes.may_learn = may_learn

    def _unfollowed(self, op: Operation, lost: Lost) -> list[Lost]:
        """Nobody can tell how often the unknown ops in its regions run."""
        if any(map(_is_unknown, op.walk())):
            self.effects.append((op, lost))
        return [lost] * len(op.results)

    def _if(self, op: IfOp) -> Sequence[Value | Fault | None]:
        for result in op.results:  # from another walk of a loop's body
            self._branches.pop(result, None)
        tested = self._whole(op, [self._read(op.condition)], "a condition")
        if isinstance(tested, Lost):
            return self._unfollowed(op, tested)
        condition = self.terms.reshape(tested[0], ()) if tested[0].is_uniform else self.terms.atom(("one",), tested, ())
        known = bool(condition.scale) if not is_unknown(condition.scale) else self._assumed.get(condition)
        if known is not None:
            return self._region(op, op.regions[0 if known else 1].block)
        branches: list[list[Value]] = []
        for region, is_taken in zip(op.regions, (True, False)):
            self._assumed[condition] = is_taken
            with self._sometimes():
                branches.append(self._block(region.block))
            del self._assumed[condition]
        for result, first, second in zip(op.results, *branches):
            self._branches[result] = (condition, first, second)
        return [self._either(condition, *pair) for pair in zip(op.results, *branches)]

    def _either(self, condition: Term, result: SSAValue, first: Value, second: Value) -> Value | Fault | None:
        if isinstance(first, Lost) or isinstance(second, Lost) or first == second:
            return second if isinstance(second, Lost) else first
        tensor = meta_of_type(result.type)
        if isinstance(first, Held) and isinstance(second, Held):
            if tensor and first.local == second.local:
                like = meta([DYNAMIC] * len(first.local), tensor.dtype)
                call = Call.of(pd.where, [meta((), "bool"), like, like], {})
                try:
                    return self.ops.apply(call, [Held.whole(condition), first, second], [tensor])[0]
                except Fault as fault:
                    return Fault(fault.text.format("{0}", "one branch's result", "the other's"), fault.is_certain)
            if first.is_whole and second.is_whole:
                return self._made(("if",), [condition, first.term, second.term], result)
        return Fault("the verifier cannot follow branches whose shards differ in shape")

    def _while(self, op: WhileOp) -> Sequence[Value | Fault | None]:
        """One iteration on the first values shows how they are split. One on any values must keep that."""
        first = [self._read(value) for value in op.operands]
        outer, effects = self.meanings.moment, len(self.effects)
        self.meanings.moment = (*outer, "iteration")
        try:
            with self._sometimes():
                carried, last = first[1:], self._iteration(op, first[1:])
                for _ in range(_MOST_ROUNDS):
                    if lost := next((x for x in (*first, *last) if isinstance(x, Lost)), None):
                        return self._unfollowed(op, lost)
                    general = [self._carried(*entry) for entry in enumerate(zip(op.block.args, carried, last[1:]))]
                    if general == carried:
                        return self._loop_results(op, first, general, last)
                    del self.effects[effects:]
                    carried, last = list[Value](general), self._iteration(op, general)
        finally:
            self.meanings.moment = outer
        raise Fault("the verifier finds no split that each iteration keeps")

    def _iteration(self, op: WhileOp, carried: Sequence[Value]) -> list[Value]:
        self.values.update(zip(op.block.args, carried))
        return self._block(op.block)

    def _carried(self, index: int, entry: tuple[SSAValue, Value, Value]) -> Held:
        """Any value that is split as these two are, with any size where theirs differ."""
        argument, old, new = entry
        if not isinstance(old, Held) or not isinstance(new, Held):
            raise Fault("the verifier cannot follow a loop that carries the rank's position")
        name = ("carried", len(self.meanings.moment), index)
        like = old if new.is_whole and len(old.local) == len(new.local) else new
        if old.local == new.local:
            return like._replace(term=self.terms.atom(name, [], like.term.shape))
        tensor = meta_of_type(argument.type)
        if len(old.local) != len(new.local) and like.is_whole:
            return self._made(name, [], argument)
        if tensor is None or len(old.local) != len(new.local):
            raise Fault("the verifier cannot follow a loop that changes the rank of a shard")
        shape = list(like.term.shape)
        for dim, sizes in enumerate(zip(old.local, new.local)):
            if sizes[0] != sizes[1]:
                if like.axes[dim]:
                    raise Fault("the verifier cannot follow a loop that changes a size which is split")
                shape[dim] = self.terms.size((name, dim))
        local = tuple(own if axes else size for own, size, axes in zip(like.local, shape, like.axes))
        return like._replace(term=self.terms.atom(name, [], shape), local=local)

    def _loop_results(
        self, op: WhileOp, first: Sequence[Value], carried: Sequence[Held], last: Sequence[Value]
    ) -> Sequence[Value]:
        conditions = self._whole(op, [first[0], last[0]], "a condition")
        if isinstance(conditions, Lost):
            return self._unfollowed(op, conditions)
        operands = list(conditions)
        for like, *ends in zip(carried, first[1:], last[1:]):
            for x in ends:
                assert isinstance(x, Held)
                try:
                    fitted = x if x.is_whole and like.is_whole else self.ranks.fitted(x, like)
                except Fault as fault:
                    raise Fault(fault.text.format("a value that it carries")) from None
                operands.append(self.terms.filled(fitted.term))
        if any(map(_is_unknown, op.walk())):
            self.effects.append((op, Held.whole(self.terms.atom(("while",), operands, ()))))
        results: list[Value] = []
        for index, like in enumerate(carried):
            head, name = ("while", len(self.meanings.moment), index), ("carried", len(self.meanings.moment), index)
            sizes = {self.terms.known_size((name, dim)): dim for dim in range(len(like.local))}
            sizes |= {self.terms.known_size(((name, ()), dim)): dim for dim in range(len(like.local))}
            own = {size: self.terms.size((head, tuple(operands), dim)) for size, dim in sizes.items() if size}
            shape, local = (tuple(own.get(size, size) for size in x) for x in (like.term.shape, like.local))
            results.append(like._replace(term=self.terms.atom(head, operands, shape), local=local))
        return results
