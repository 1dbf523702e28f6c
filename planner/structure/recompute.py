"""The ways in which a plan can ask for recompute, with what each keeps and what it runs again."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from xdsl.ir import Operation, SSAValue

from ...analysis.dataflow import backward_slice, data_read
from ...analysis.training_step import Role
from ...dialects.errors import PirkitError
from ...dialects.ir.operation import DefinedOp
from ...passes.training.segments import BACKWARD_ID, Refinement
from ..globs import Globs
from .blocks import Block
from .model import Model

_SHARES = ((1, 4, "a quarter of"), (1, 2, "half of"), (3, 4, "three quarters of"))
Segments = list[list[Operation]]


@dataclass(frozen=True, eq=False)
class Recompute:
    description: str
    options: Mapping[str, Any] | None
    """Of the pass; None for no pass."""
    cloned: frozenset[Operation]
    held: frozenset[SSAValue]
    """The forward values that last until the backward pass."""
    dropped: frozenset[SSAValue]
    """Those that it reads, and makes again."""
    longest: int = 0
    """The ops of a segment."""


class RecomputeChoices:
    def __init__(self, model: Model, blocks: Sequence[Block]) -> None:
        self._model = model
        self._blocks = blocks
        self._forward = set(model.forward.ops)
        backward = (op for op, role in model.roles.items() if role is Role.BACKWARD)
        self._saved = {value for op in backward for value in data_read(op) if value.owner in self._forward}
        self._reads = {op: list(data_read(op)) for op in model.forward.ops}
        self.none = Recompute("", None, frozenset(), frozenset(self._saved), frozenset())

    def all(self) -> list[Recompute]:
        model = self._model
        if not model.has_backward or any(BACKWARD_ID in op.attributes for op in model.roles):
            return [self.none]
        found = [self.none]
        marked = list(model.forward.marked().values())
        if marked:
            found += self._variants("the marked segments", {}, marked)
        globs = self._block_globs()
        try:
            segments = model.forward.around(globs, list(model.variables.state))
        except PirkitError:
            segments = []  # the weights are not read block by block
        if segments:
            found += self._variants("the blocks", {"segments": globs}, segments)
        elif not marked:
            found += self._variants("the segments", {}, model.forward.automatic())
        distinct = {choice.cloned: choice for choice in reversed(found)}
        return sorted(distinct.values(), key=lambda choice: (sum(map(model.flops, choice.cloned)), len(choice.cloned)))

    def _block_globs(self) -> list[str]:
        """A glob for each repeated block, if they are most of the model and their names allow it."""
        repeated = [block for block in self._blocks if block.is_repeated]
        if 2 * sum(len(block.ops[Role.FORWARD]) for block in repeated) < len(self._forward):
            return []
        globs = Globs(weight.name for weight in self._model.weights if not weight.is_table)
        weights = [[weight for weight in block.weights if not weight.is_table] for block in repeated]
        covers = [globs.cover([weight.name for weight in own]) for own in weights]
        is_tied = any(len(weight.outputs) != 1 for own in weights for weight in own)
        if is_tied or any(len(cover) != 1 for cover in covers):
            return []
        return [cover[0] for cover in covers]

    def _variants(self, noun: str, options: dict[str, Any], segments: Segments) -> Iterator[Recompute]:
        yield self._outcome(noun, options, segments)
        if patterns := self._weight_products(segments):
            refined = options | {"refined_ops_patterns": patterns}
            kept = [op for pattern in patterns for ops in segments for op in Refinement(pattern).kept(ops)]
            yield self._outcome(f"all but the weights' products in {noun}", refined, segments, kept)
        for part, whole, share in _SHARES if len(segments) >= 4 else ():
            # Spread evenly, so that all stages of a pipeline have their share.
            chosen = [index for index in range(len(segments)) if index * part % whole < part]
            if "segments" in options:
                some = {"segments": [options["segments"][index] for index in chosen]}
            else:
                some = {"no_recompute_segments": sorted(set(range(len(segments))) - set(chosen))}
            yield self._outcome(f"{share} {noun}", some, [segments[index] for index in chosen])

    def _weight_products(self, segments: Segments) -> list[dict[str, list[str]]]:
        """Patterns that keep what is dear to make again. The op before a product tells it from attention's."""
        model = self._model
        chains: dict[tuple[str, str], None] = {}
        for ops in segments:
            inside = set(ops)
            for op in ops:
                makers = [value.owner for value in op.operands]
                if isinstance(op, DefinedOp) and not model.on_inputs.issuperset(makers) and model.flops(op):
                    for maker in makers:
                        if isinstance(maker, DefinedOp) and maker in inside and maker in model.on_inputs:
                            chains[maker.DEFINITION.short_name, op.DEFINITION.short_name] = None
        return [{"pre_ops": [before], "main_ops": [product]} for before, product in chains]

    def _outcome(
        self, description: str, options: dict[str, Any], segments: Segments, kept: Sequence[Operation] = ()
    ) -> Recompute:
        """As the pass has it: what leaves a segment is kept, and the rest is made again where it is needed."""
        segment_of: dict[object, int] = {op: index for index, ops in enumerate(segments) for op in ops}
        free = {value for ops in segments for op in ops if isinstance(op, DefinedOp) for value in op.results}
        free.difference_update(value for op in kept for value in op.results)
        for op, values in self._reads.items():
            free.difference_update(value for value in values if segment_of.get(value.owner) != segment_of.get(op))

        def makers(values: Sequence[SSAValue]) -> list[Any]:
            return [value.owner for value in values if value in free]

        cloned = backward_slice(makers(list(self._saved)), producers_of=lambda op: makers(self._reads[op]))
        checkpoints = {value for op in cloned for value in self._reads[op] if value.owner in self._forward}
        held, dropped = frozenset((self._saved | checkpoints) - free), frozenset(self._saved & free)
        return Recompute(description, options, frozenset(cloned), held, dropped, max(map(len, segments), default=0))
