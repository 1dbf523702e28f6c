"""Keep the fused ops that a target runs, in the form that their kernels take, and unfuse the rest."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

from xdsl.ir import Block, Operation, SSAValue

from ...analysis.dataflow import reads_only_static_shape, values_read
from ...analysis.dead_code import erase_dead_chains
from ...analysis.liveness import last_readers
from ...dialects.autodiff import backpropagate
from ...dialects.define.call import Call
from ...dialects.define.definition import pd
from ...dialects.define.dims import flatten
from ...dialects.define.targets import CPU, GPU_CUDNN, KERNELS, ask, described, kernel_dtype, obstacle, private_results
from ...dialects.interface import is_state
from ...dialects.ir.builder import Builder, named_symbols, value_of
from ...dialects.ir.expansion import expand_all, is_foreign
from ...dialects.ir.operation import DefinedOp, is_op
from ...dialects.ir.program import ops_in
from ...dialects.ir.xdsl_internals import replace_operands, set_type
from ...dialects.types import ABSENT, DYNAMIC, is_absent, meta, meta_of
from .notes import ExportNote

Refusal = Callable[[DefinedOp], str | None]
"""Why a fused op cannot stay, apart from its kernel's demands."""
Scope = Callable[[Operation], Hashable]

_UNFUSED = "unfused"
_IN_PARTS = "written as smaller fused ops"
_RESPELLED = "written in another form"


def legalise(
    block: Block, target: str | None, refusal: Refusal = lambda op: None, scope: Scope = lambda op: op.parent
) -> list[ExportNote]:
    """With no target, an op stays if any build of Paddle may run it, and the notes name those that need a GPU.

    Equal ops that unfusing makes are merged within a `scope`.
    """
    legaliser = _Legaliser(block, target, refusal, scope)
    legaliser.run()
    for op in filter(lacks_quotient, ops_in(block)):
        with Builder(op):
            op.operands[2] = pd.divide(*op.operands[:2]).value
    for op in _fused_ops(block):
        _complete(op)
        if target is None and (reason := obstacle(op.call, CPU)):
            needs = "a GPU with cuDNN's frontend" if op.DEFINITION in KERNELS and _needs_cudnn(op) else "a GPU"
            legaliser.note(op, f"kept, and needs {needs}", f"{reason}; target cpu unfuses it")
    return [ExportNote(name, times, change, reason) for (name, change, reason), times in legaliser.notes.items()]


def lacks_quotient(op: Operation) -> bool:
    """Paddle's `divide_grad` reads the quotient. Ours does not, since micro-batches do not know it in time."""
    if not is_op(op, pd.divide_grad) or op.results[1].first_use is None:
        return False
    x, y, out, _ = op.operands
    return not (isinstance(out.owner, Operation) and is_op(out.owner, pd.divide) and [*out.owner.operands] == [x, y])


def _needs_cudnn(op: DefinedOp) -> bool:
    return KERNELS[op.DEFINITION].cudnn_frontend


def _fused_ops(block: Block) -> list[DefinedOp]:
    return [op for op in ops_in(block) if isinstance(op, DefinedOp) and op.DEFINITION.is_fused]


def _results(op: DefinedOp) -> dict[str, Any]:
    return {spec.name: entry for spec, entry in zip(op.DEFINITION.results, op.nested_results())}


def _private_readers(op: DefinedOp) -> list[Operation]:
    """The ops that read a result whose layout only Paddle's kernels know."""
    results = _results(op)
    uses = [use for name in private_results(op.DEFINITION) for use in results[name].uses]
    return list({use.operation: None for use in uses if not reads_only_static_shape(use.operation, use.index)})


def _private_sources(op: DefinedOp) -> list[Operation | Block]:
    """For a grad op, what made the operands that it reads in the forward kernel's layout."""
    index_of = op.call.named(range(op.call.operand_count))
    saved = [index_of.get(name) for name in private_results(op.DEFINITION.forward)]
    read = [index for index in saved if index is not None and not reads_only_static_shape(op, index)]
    return list({op.operands[index].owner: None for index in read})


def _is_grad_of(reader: Operation, op: Operation | Block) -> bool:
    return isinstance(reader, DefinedOp) and isinstance(op, DefinedOp) and reader.DEFINITION.forward is op.DEFINITION


class _Legaliser:
    def __init__(self, block: Block, target: str | None, refusal: Refusal, scope: Scope) -> None:
        self.block, self.target, self.refusal, self.scope = block, target, refusal, scope
        self.notes = Counter[tuple[str, str, str]]()
        self.obstacles: dict[tuple[Call, tuple[str, ...]], str | None] = {}

    def note(self, op: Operation, change: str, reason: str) -> None:
        self.notes[op.name, change, reason] += 1

    def run(self) -> None:
        """Each round replaces ops by smaller ones, which the next round looks at."""
        self.expand([])
        while True:
            refused = {op: reason for op in _fused_ops(self.block) if (reason := self.own_obstacle(op))}
            if self.respell_all(refused):
                continue
            refused = self.with_partners(refused)
            if not refused:
                return
            for op, reason in refused.items():
                if op.parent is not None:
                    self.split_into_parts(op, reason)
            left = [op for op in refused if op.parent is not None]
            for op in left:
                self.note(op, _UNFUSED, refused[op])
            self.expand(left)

    def expand(self, fused: Iterable[Operation]) -> None:
        chosen = set(fused)

        def is_chosen(op: Operation) -> bool:
            is_fused = isinstance(op, DefinedOp) and op.DEFINITION.is_fused
            return op in chosen if is_fused else is_foreign(op)

        expand_all(self.block, is_chosen, self.scope)

    def own_obstacle(self, op: DefinedOp) -> str | None:
        read = tuple(name for name, entry in _results(op).items() if not isinstance(entry, list) and entry.first_use)
        if (op.call, read) not in self.obstacles:
            self.obstacles[op.call, read] = self.kernel_obstacle(op, read)
        reason = self.obstacles[op.call, read] or self.refusal(op) or self.misread_update(op)
        # With an attribute from a tensor, the op has no other form.
        return reason if reason and op.call.body is not None else None

    def misread_update(self, op: DefinedOp) -> str | None:
        """`merged_adam` updates its operands, but Paddle's executor gives other tensors as its results."""
        if op.DEFINITION is not pd.merged_adam:
            return None
        last_reader = last_readers(self.block.ops, values_read)
        operands, results = op.call.named(op.operands), _results(op)
        for result, operand in op.DEFINITION.overwrites.items():
            for old, new in zip(operands[operand] or (), results[result]):
                is_in_place = isinstance(old.owner, DefinedOp) and is_state(old.owner) and last_reader.get(old) is op
                readers = [use.operation for use in new.uses]
                if not is_in_place or not all(_stores(reader, old.owner) for reader in readers):
                    return "Paddle gives wrong results of it, unless it only updates state in place"
        return None

    def kernel_obstacle(self, op: DefinedOp, read: Sequence[str]) -> str | None:
        if self.target is not None:
            return obstacle(op.call, self.target, read)
        kernel = KERNELS.get(op.DEFINITION)
        if (kernel is None or not kernel.gpu) and not is_foreign(op):
            return None  # the user's program knows more of this op than we do
        return obstacle(op.call, CPU, read) and obstacle(op.call, GPU_CUDNN, read)

    def with_partners(self, refused: dict[DefinedOp, str]) -> dict[DefinedOp, str]:
        """An op and the grad ops that read its kernel's private results stay together, or not at all."""
        ops, count = _fused_ops(self.block), -1
        while count != len(refused):
            count = len(refused)
            for op in ops:
                if op not in refused and (reason := self.partner_obstacle(op, refused)):
                    refused[op] = reason
        return {op: refused[op] for op in ops if op in refused}

    def partner_obstacle(self, op: DefinedOp, refused: dict[Any, str]) -> str | None:
        for reader in _private_readers(op):
            if not _is_grad_of(reader, op):
                return f"{reader.name} reads a result that the kernel lays out in its own way"
            if reader in refused:
                return f"of its gradient: {refused[reader]}"
        for source in _private_sources(op):
            if not _is_grad_of(op, source):
                return "what it reads of the forward pass does not come from the fused kernel"
            if source in refused:
                return refused[source]
        return None

    def respell_all(self, refused: dict[DefinedOp, str]) -> bool:
        """Whether any op changed."""
        return any([self.respell(op, reason) for op, reason in refused.items()])

    def respell(self, op: DefinedOp, reason: str) -> bool:
        kernel = KERNELS.get(op.DEFINITION)
        if kernel is None or kernel.respell_function is None:
            return False
        with Builder(op) as builder:
            made = ask(kernel.respell_function, op.DEFINITION, named_symbols(op))
        if made is None or not self.keeps_all(builder.ops):
            builder.discard()
            return False
        self.note(op, _RESPELLED, reason)
        _replace(op, list(flatten([made])) if len(op.results) == 1 else list(made))
        return True

    def keeps_all(self, ops: Sequence[Operation]) -> bool:
        fused = [op for op in ops if isinstance(op, DefinedOp) and op.DEFINITION.is_fused]
        return all(self.own_obstacle(op) is None for op in fused)

    def split_into_parts(self, op: DefinedOp, reason: str) -> None:
        kernel = KERNELS.get(op.DEFINITION)
        if kernel is None or kernel.parts_function is None or self.target == CPU:
            return
        out, grads = _results(op)["out"], _grad_ops(op)
        if grads is None:
            return
        with Builder(op) as forward:
            new_out = ask(kernel.parts_function, op.DEFINITION, named_symbols(op))
        builders, replacements = [forward], {op: [new_out if value is out else None for value in op.results]}
        for grad in grads if new_out is not None else ():
            builders.append(Builder(grad))
            with builders[-1]:
                replacements[grad] = _gradients(op, grad, forward.ops, value_of(new_out))
        is_whole = all(
            new is not None or old.first_use is None or old_op is op
            for old_op, made in replacements.items()
            for old, new in zip(old_op.results, made)
        )
        if new_out is None or not is_whole:
            for builder in reversed(builders):
                builder.discard()
            return
        for old_op in reversed(replacements):
            self.note(old_op, _IN_PARTS, reason)
            _replace(old_op, replacements[old_op])
        erase_dead_chains(made for builder in builders for made in builder.ops)


def _stores(op: Operation, read: Any) -> bool:
    return isinstance(op, DefinedOp) and op.DEFINITION is pd.write_back and op["name"] == read["name"]


def _grad_ops(op: DefinedOp) -> list[DefinedOp] | None:
    """None if anything else reads a result other than `out`."""
    out = _results(op)["out"]
    readers = {use.operation: None for value in op.results if value is not out for use in value.uses}
    grads = [reader for reader in readers if isinstance(reader, DefinedOp) and _is_grad_of(reader, op)]
    return grads if len(grads) == len(readers) and all(grad.parent is op.parent for grad in grads) else None


def _gradients(op: DefinedOp, grad: DefinedOp, parts: Sequence[Operation], out: SSAValue) -> list[Any]:
    """The results of a grad op, from the gradient of the ops that replace its forward op."""
    operands = op.call.named(op.operands)
    sources = [operands.get(spec.name.removesuffix("_grad")) for spec in grad.DEFINITION.results]
    wanted = [source for source, result in zip(sources, grad.results) if source and result.first_use]
    if len(set(wanted)) < len(wanted) or any(list(op.operands).count(source) > 1 for source in wanted):
        return [None] * len(sources)  # one value in two roles would get the sum of their gradients
    found = dict(zip(wanted, backpropagate(parts, {out: grad["out_grad"]}, wanted)))
    return [found.get(source) for source in sources]


def _replace(op: DefinedOp, results: Sequence[Any]) -> None:
    for old, new in zip(op.results, results):
        if new is not None:
            old.replace_all_uses_with(value_of(new))
    assert op.parent is not None
    op.parent.erase_op(op)


def _needed(op: DefinedOp) -> list[str]:
    kernel = KERNELS.get(op.DEFINITION)
    if kernel is None or kernel.needs_function is None:
        return []
    return ask(kernel.needs_function, op.DEFINITION, described(op.call)).split()


def _complete(op: DefinedOp) -> None:
    """To a kernel an absent tensor is a null pointer, so give it all that it writes or reads."""
    needed = _needed(op)
    if op.DEFINITION.has_list_result or op.call.relation is None:
        return
    for (name, result), inferred in zip(_results(op).items(), op.call.relation.result_metas):
        if name in needed and is_absent(result):
            # Paddle works out the shape when it runs.
            unknown = meta([DYNAMIC], "uint8" if "mask" in name and "dropout" in name else kernel_dtype(op.call))
            set_type(result, (inferred or unknown).type)
    operands = op.call.named(op.operands)
    missing = [name for name in needed if name in operands and operands[name] is None]
    sources = _private_sources(op)
    if missing and sources and isinstance(sources[0], DefinedOp):
        saved = _results(sources[0])
        operands |= {name: saved[name] for name in missing if not is_absent(saved[name])}
        with Builder(op) as builder:
            builder.apply(op.DEFINITION, list(operands.values()), op.call.attributes, op.result_types)
        builder.ops[-1].attributes.update(op.attributes)
        _replace(op, builder.ops[-1].results)


def declare_as_written(block: Block) -> None:
    """The last step, after which the ops no longer verify: results take the types that the kernels give them."""
    for op in _fused_ops(block):
        kernel, results = KERNELS.get(op.DEFINITION), _results(op)
        if kernel is None:
            continue
        for name in kernel.optional.split():
            if results[name].first_use is None:
                set_type(results[name], ABSENT)
        for name in kernel.narrow.split():
            _narrow(op, results[name])


def _narrow(op: DefinedOp, result: SSAValue) -> None:
    """Paddle picks a reader's kernel by the declared type, so it must be the true one."""
    readers, tensor = [use.operation for use in result.uses], meta_of(result)
    set_type(result, meta(tensor.shape, kernel_dtype(op.call)).type)
    with Builder(op.next_op, like=op):
        widened = pd.cast(result, dtype=tensor.dtype).value
    for reader in readers:
        replace_operands(reader, {result: widened})
