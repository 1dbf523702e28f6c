"""Run chosen float32 ops in 16 bits, with casts where precisions meet."""

from collections import ChainMap, Counter
from collections.abc import Mapping, Set
from dataclasses import dataclass

import numpy as np
from xdsl.ir import Block, Operation, SSAValue
from xdsl.rewriter import Rewriter

from ...analysis.training_step import Role, is_grad_op, source_of
from ...dialects.define.definition import dist, pd
from ...dialects.define.kinds import DTYPE
from ...dialects.errors import ShapeError
from ...dialects.interface import is_state
from ...dialects.ir.builder import Builder
from ...dialects.ir.operation import DefinedOp, is_op
from ...dialects.types import finfo, meta, meta_of, meta_of_type
from .op_lists import GRAY, NORMALIZATIONS, STATISTICS

SINGLE = np.dtype("float32")
_Casts = ChainMap[tuple[SSAValue, np.dtype], SSAValue]
_DTypes = list[np.dtype | None]


def dtype_of(value: SSAValue) -> np.dtype | None:
    tensor = meta_of_type(value.type)
    return tensor.dtype if tensor else None


def operand_names(op: DefinedOp) -> list[str]:
    """For each flat operand; one that supplies an attribute has no name."""
    names = [spec.name for spec, size in zip(op.DEFINITION.operands, op.call.sizes) for _ in range(size)]
    return names + [""] * (len(op.operands) - len(names))


def _named(op: DefinedOp) -> dict[str, list[SSAValue]]:
    results = [spec.name for spec, size in zip(op.DEFINITION.results, op.result_sizes) for _ in range(size)]
    found: dict[str, list[SSAValue]] = {}
    for name, value in zip([*operand_names(op), *results], [*op.operands, *op.results]):
        found.setdefault(name, []).append(value)
    return found


def forward_of(op: Operation) -> DefinedOp | None:
    """The op whose gradient this is, if it saves any of that op's operands or results."""
    if not isinstance(op, DefinedOp) or op.DEFINITION.forward is None:
        return None
    operands = zip(operand_names(op), op.operands)
    saved = [(name, value) for name, value in operands if name and not name.endswith("_grad")]
    for _, value in saved:
        for other in (value.owner, *(use.operation for use in value.uses)):
            if isinstance(other, DefinedOp) and other.DEFINITION is op.DEFINITION.forward:
                named = _named(other)
                if all(each in named.get(name, ()) for name, each in saved):
                    return other
    return None


@dataclass(frozen=True)
class Policy:
    dtype: np.dtype
    white: Set[str]
    black: Set[str]
    kept: Set[Operation]
    """Ops that stay float32, whatever their kind."""
    is_pure: bool
    """Whether any op that is not black follows a 16-bit operand."""

    def keeps_single(self, op: DefinedOp, operand: str = "") -> bool:
        name = op.DEFINITION.short_name
        return name in self.black or op in self.kept or (name in NORMALIZATIONS and operand in STATISTICS)


class Caster:
    def __init__(self, policy: Policy, block: Block, roles: Mapping[Operation, Role]) -> None:
        self.policy = policy
        self.state: set[str] = set()
        """The names of the state that is now in 16 bits."""
        self.counts = Counter[str]()
        self._block = block
        self._roles = roles
        self._forward = {op: forward_of(op) for op in block.walk()}
        self._lowered: set[SSAValue] = set()
        """Values that were float32."""
        self._large: set[SSAValue] = set()
        """Values, such as masks of -1e9, that may be out of the 16-bit range."""

    def lower_state(self, op: DefinedOp) -> None:
        op.properties["dtype"] = DTYPE.encode(self.policy.dtype.name)
        self._lower(op.results[0])
        self.state.add(op["name"])

    def run(self) -> None:
        casts: _Casts = ChainMap()
        for op in list(self._block.ops):
            self._visit(op, self._roles.get(op, Role.FORWARD), casts)

    def _lower(self, value: SSAValue) -> None:
        lowered = meta(meta_of(value).shape, self.policy.dtype)
        self._lowered.add(Rewriter.replace_value_with_new_type(value, lowered.type))

    def _visit(self, op: Operation, role: Role, casts: _Casts) -> None:
        operand_dtypes, result_dtypes = self._signature(op, role)
        op.operands = [self._cast(value, dtype, op, casts) for value, dtype in zip(op.operands, operand_dtypes)]
        narrowed = [value for value, dtype in zip(op.results, result_dtypes) if dtype_of(value) == SINGLE != dtype]
        for value in narrowed:
            self._lower(value)
        self.counts["ops in 16 bits"] += bool(narrowed)
        for block in (block for region in op.regions for block in region.blocks):
            own_casts = casts.new_child()
            for inner in list(block.ops):
                self._visit(inner, role, own_casts)

    def _signature(self, op: Operation, role: Role) -> tuple[_DTypes, list[np.dtype]]:
        """The dtypes of its operands and results. An op that stays as it was gets float32 operands back."""
        if isinstance(op, DefinedOp):
            wanted = self._wanted(op, role)
            results = _result_dtypes(op, wanted) if wanted else None
            if wanted and results is not None:
                return wanted, results
        return [SINGLE if value in self._lowered else dtype_of(value) for value in op.operands], []

    def _cast(self, value: SSAValue, dtype: np.dtype | None, reader: Operation, casts: _Casts) -> SSAValue:
        if dtype is None or dtype_of(value) == dtype:
            return value
        if (value, dtype) not in casts:
            with Builder(reader):
                casts[value, dtype] = pd.cast(value, dtype=dtype).value
            self.counts["casts"] += 1
        return casts[value, dtype]

    def _wanted(self, op: DefinedOp, role: Role) -> _DTypes | None:
        """Each operand's dtype, or None to leave the op as it was."""
        dtypes = [dtype_of(value) for value in op.operands]
        if op.DEFINITION is pd.write_back:
            return [self.policy.dtype] if op["name"] in self.state else None
        if is_op(op, pd.cast, pd.shape, pd.shape64, dist.shard_tensor, dist.reshard, pd.depend):
            return dtypes
        if op.DEFINITION.effect or role is Role.OPTIMIZE:
            return None

        # Only tensors that were float32 may change.
        names = {
            index: name
            for index, name in enumerate(operand_names(op))
            if name and (op.operands[index] in self._lowered or dtypes[index] == SINGLE)
        }
        forward = self._forward.get(op)
        if forward is not None:
            named = _named(forward)
            for index, name in names.items():
                counterparts = named.get(name) or named.get(name.removesuffix("_grad"))
                if counterparts:
                    dtypes[index] = dtype_of(counterparts[0])
            return dtypes
        if not self._runs_in_16_bits(op, role, [op.operands[index] for index in names]):
            return None
        for index, name in names.items():
            dtypes[index] = SINGLE if self.policy.keeps_single(op, name) else self.policy.dtype
        return dtypes

    def _runs_in_16_bits(self, op: DefinedOp, role: Role, operands: list[SSAValue]) -> bool:
        policy = self.policy
        name = op.DEFINITION.short_name.removesuffix("_grad")
        if name in policy.black or op in policy.kept:
            return False
        if self._may_overflow(op):
            if name not in policy.white:
                self._large.update(op.results)
            return False
        if name in policy.white:
            return True
        if self._lowered.isdisjoint(operands):
            return False
        if policy.is_pure and role is Role.FORWARD:
            return True
        follows_operands = name in GRAY or (policy.is_pure and is_grad_op(op))
        return follows_operands and all(value in self._lowered or is_state(source_of(value)) for value in operands)

    def _may_overflow(self, op: DefinedOp) -> bool:
        """Whether it reads a large value, or holds a finite number that 16 bits cannot."""
        if not self._large.isdisjoint(op.operands):
            return True
        largest = float(finfo(self.policy.dtype).max)
        for attribute in op.call.attributes.values():
            numbers = attribute if isinstance(attribute, tuple) else [attribute]
            if any(isinstance(number, float) and largest < abs(number) < np.inf for number in numbers):
                return True
        return False


def _result_dtypes(op: DefinedOp, operand_dtypes: _DTypes) -> list[np.dtype] | None:
    """None if the op does not take such operands."""
    try:
        operands = tuple(meta(tensor.shape, dtype) for tensor, dtype in zip(op.call.metas, operand_dtypes))
        relation = op.call.with_metas(operands).relation
    except ShapeError:
        return None
    if relation is not None:
        return [SINGLE if tensor is None else tensor.dtype for tensor in relation.result_metas]
    name = (op.DEFINITION.forward or op.DEFINITION).short_name
    return [operands[0].dtype] if name in GRAY and len(op.results) == 1 else None
