"""Run chosen float32 ops in 16 bits, with casts where precisions meet."""

from collections import ChainMap, Counter
from collections.abc import Callable, Mapping, Set
from dataclasses import dataclass

import numpy as np
from xdsl.ir import Block, Operation, SSAValue
from xdsl.rewriter import Rewriter

from ...analysis.training_step import Role, is_grad_op, source_of
from ...dialects.define.definition import dist, pd
from ...dialects.define.kinds import DTYPE
from ...dialects.errors import ShapeError
from ...dialects.ir.builder import Builder
from ...dialects.ir.operation import DefinedOp, is_op
from ...dialects.types import finfo, meta, meta_of, meta_of_type
from .op_lists import GRAY, NORMALIZATIONS, STATISTICS

SINGLE = np.dtype("float32")
_Casts = ChainMap[tuple[SSAValue, np.dtype], SSAValue]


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
    if not isinstance(op, DefinedOp) or (definition := op.DEFINITION.forward) is None:
        return None
    saved = [(name, v) for name, v in zip(operand_names(op), op.operands) if name and not name.endswith("_grad")]
    for _, value in saved:
        for other in (value.owner, *(use.operation for use in value.uses)):
            if isinstance(other, DefinedOp) and other.DEFINITION is definition:
                named = _named(other)
                if all(v in named.get(name, ()) for name, v in saved):
                    return other
    return None


@dataclass(frozen=True)
class Policy:
    dtype: np.dtype
    white: Set[str]
    black: Set[str]
    is_pinned: Callable[[Operation], bool]
    """Ops that the user keeps in float32."""
    is_pure: bool
    """Whether any op that is not black follows a 16-bit operand."""

    def keeps_single(self, op: DefinedOp, operand: str = "") -> bool:
        name = op.DEFINITION.short_name
        return name in self.black or self.is_pinned(op) or (name in NORMALIZATIONS and operand in STATISTICS)


class Caster:
    def __init__(self, policy: Policy, block: Block, roles: Mapping[Operation, Role]) -> None:
        self.policy, self.block, self.roles = policy, block, roles
        self.forward = {op: found for op in block.walk() if (found := forward_of(op)) is not None}
        self.lowered: set[SSAValue] = set()
        """Values that were float32."""
        self.large: set[SSAValue] = set()
        """Values, such as masks of -1e9, that may be out of the 16-bit range."""
        self.state: set[str] = set()
        self.counts = Counter[str]()

    def lower_state(self, op: DefinedOp) -> None:
        op.properties["dtype"] = DTYPE.encode(self.policy.dtype.name)
        self.retype(op.results[0], self.policy.dtype)
        self.state.add(op["name"])

    def retype(self, value: SSAValue, dtype: np.dtype) -> None:
        self.lowered.add(Rewriter.replace_value_with_new_type(value, meta(meta_of(value).shape, dtype).type))

    def run(self) -> None:
        self.visit(self.block, ChainMap(), None)

    def visit(self, block: Block, casts: _Casts, outer: Role | None) -> None:
        for op in list(block.ops):
            role = self.roles.get(op, Role.FORWARD) if outer is None else outer
            wanted = self.wanted(op, role) if isinstance(op, DefinedOp) else None
            results = self.result_dtypes(op, wanted) if isinstance(op, DefinedOp) and wanted else None
            if wanted is None or results is None:
                wanted, results = [SINGLE if v in self.lowered else dtype_of(v) for v in op.operands], []
            op.operands = [self.cast(value, dtype, op, casts) for value, dtype in zip(op.operands, wanted)]
            changed = [v for v, dtype in zip(op.results, results) if dtype_of(v) == SINGLE and dtype not in (SINGLE,)]
            for value in changed:
                self.retype(value, self.policy.dtype)
            self.counts["ops in 16 bits"] += bool(changed)
            for inner in (inner for region in op.regions for inner in region.blocks):
                self.visit(inner, casts.new_child(), role)

    def cast(self, value: SSAValue, dtype: np.dtype | None, reader: Operation, casts: _Casts) -> SSAValue:
        if dtype is None or dtype_of(value) == dtype:
            return value
        if (value, dtype) not in casts:
            with Builder(reader):
                casts[value, dtype] = pd.cast(value, dtype=dtype).value
            self.counts["casts"] += 1
        return casts[value, dtype]

    def result_dtypes(self, op: DefinedOp, wanted: list[np.dtype | None]) -> list[np.dtype] | None:
        """None if the op does not take such operands."""
        try:
            metas = tuple(meta(m.shape, dtype) for m, dtype in zip(op.call.metas, wanted))
            relation = op.call.with_metas(metas).relation
        except ShapeError:
            return None
        if relation is not None:
            return [SINGLE if m is None else m.dtype for m in relation.result_metas]
        name = (op.DEFINITION.forward or op.DEFINITION).short_name
        return [metas[0].dtype] if name in GRAY and len(op.results) == 1 else None

    def wanted(self, op: DefinedOp, role: Role) -> list[np.dtype | None] | None:
        """Each operand's dtype, or None to leave the op as it was."""
        low, names = self.policy.dtype, operand_names(op)
        own = [dtype_of(value) for value in op.operands]
        if op.DEFINITION is pd.write_back:
            return [low] if op["name"] in self.state else None
        if is_op(op, pd.cast, pd.shape, pd.shape64, dist.shard_tensor, dist.reshard, pd.depend):
            return own
        if op.DEFINITION.effect or role is Role.OPTIMIZE:
            return None
        is_open = [bool(n) and (v in self.lowered or d == SINGLE) for n, v, d in zip(names, op.operands, own)]
        if (forward := self.forward.get(op)) is not None:
            named = _named(forward)
            twins = (named.get(name) or named.get(name.removesuffix("_grad")) for name in names)
            return [dtype_of(t[0]) if t and free else d for t, free, d in zip(twins, is_open, own)]
        if not self.is_low(op, role, [value for value, free in zip(op.operands, is_open) if free]):
            return None
        return [
            (SINGLE if self.policy.keeps_single(op, name) else low) if free else dtype
            for name, free, dtype in zip(names, is_open, own)
        ]

    def is_low(self, op: DefinedOp, role: Role, operands: list[SSAValue]) -> bool:
        policy, name = self.policy, op.DEFINITION.short_name.removesuffix("_grad")
        if name in policy.black or policy.is_pinned(op):
            return False
        if self.is_large(op):
            self.large.update(op.results if name not in policy.white else ())
            return False
        if name in policy.white:
            return True
        if not any(value in self.lowered for value in operands):
            return False
        if policy.is_pure and role is Role.FORWARD:
            return True
        follows = name in GRAY or (policy.is_pure and is_grad_op(op))
        return follows and all(value in self.lowered or _is_state(value) for value in operands)

    def is_large(self, op: DefinedOp) -> bool:
        most = float(finfo(self.policy.dtype).max)
        numbers = (n for value in op.call.attributes.values() for n in (value if isinstance(value, tuple) else [value]))
        return any(v in self.large for v in op.operands) or any(
            isinstance(n, float) and most < abs(n) < np.inf for n in numbers
        )


def _is_state(value: SSAValue) -> bool:
    source = source_of(value)
    return source is not None and (source.DEFINITION is pd.parameter or source["persistable"])
