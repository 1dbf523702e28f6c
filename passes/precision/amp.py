"""Mixed precision: ops in 16 bits, and with auto-parallel-fp16 the parameters too."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from xdsl.dialects import func
from xdsl.ir import Operation, OpResult, SSAValue, Use

from ...analysis.dead_code import dead_ops
from ...analysis.training_step import Role, TrainingStep, analyse, refuse_merged, source_of
from ...dialects.define.definition import dist, pd
from ...dialects.define.kinds import python_value
from ...dialects.errors import PirkitError, suggest
from ...dialects.interface import Variable, interface
from ...dialects.ir.builder import LAYER_PATH, ON, Builder
from ...dialects.ir.operation import DefinedOp, is_op
from ...dialects.ir.places import place
from ...dialects.types import to_dtype
from ...spmd.annotation.constraints import annotation_of
from ...spmd.annotation.plan import matching
from ...verify.precision import HALF_TOLERANCES
from ..base import Form, Pass, PassType, Report
from ..state import add_state
from .casting import SINGLE, Caster, Policy, operand_names
from .loss_scaling import scale_loss
from .op_lists import AMPLists
from .positions import needing_float32


@dataclass(frozen=True)
class AMPPass(Pass):
    """Run products and convolutions in 16 bits. Parameters and results stay float32."""

    name = "auto-parallel-amp"
    priority = -30
    needs = Form.WHOLE
    type = PassType.CALC_OPT
    only_rounds = True
    is_pure: ClassVar[bool] = False

    dtype: str = "float16"
    custom_white_list: tuple[str, ...] = ()
    custom_black_list: tuple[str, ...] = ()
    custom_black_varnames: tuple[str, ...] = ()
    """Globs over inputs, state and fetches. The ops that read or make them stay float32."""
    init_loss_scaling: float = 32768.0
    incr_every_n_steps: int = 1000
    decr_every_n_nan_or_inf: int = 2
    incr_ratio: float = 2.0
    decr_ratio: float = 0.8
    use_dynamic_loss_scaling: bool = True

    @property
    def tolerance(self) -> float:  # pyright: ignore[reportIncompatibleVariableOverride]
        return HALF_TOLERANCES[self.dtype]

    def requirements(self) -> Iterator[tuple[str, bool, str]]:
        yield "dtype", self.dtype in HALF_TOLERANCES, "float16 or bfloat16"
        yield "init_loss_scaling", 0 < self.init_loss_scaling < math.ldexp(1, 127), "a positive float32"
        yield "incr_every_n_steps", 0 < self.incr_every_n_steps < 2**31, "a positive int32"
        yield "decr_every_n_nan_or_inf", 0 < self.decr_every_n_nan_or_inf < 2**31, "a positive int32"
        yield "incr_ratio", self.incr_ratio > 1, "more than 1"
        yield "decr_ratio", 0 < self.decr_ratio < 1, "between 0 and 1"

    def __post_init__(self) -> None:
        for option, holds, wanted in self.requirements():
            if not holds:
                raise PirkitError(
                    f"option {option} of pass {self.name} must be {wanted}, not {getattr(self, option)!r}"
                )
        self.lists()

    def lists(self) -> AMPLists:
        given = (self.custom_white_list, self.custom_black_list, self.custom_black_varnames)
        return AMPLists(*given, self.dtype, name=self.name)

    def pinned(self, function: func.FuncOp) -> set[Operation]:
        """The ops that read or make one of `custom_black_varnames`."""
        variables = interface(function)
        known = [*variables.inputs, *variables.state, *variables.fetches]
        names: set[str] = set()
        for glob in self.custom_black_varnames:
            found = matching(glob, known)
            if not found:
                raise PirkitError(
                    f"{place(function)}: {self.name}: custom_black_varnames: {glob!r} matches no input, "
                    f"parameter or fetch{suggest(glob, known)}"
                )
            names.update(found)

        def is_named(value: SSAValue) -> bool:
            source = source_of(value)
            return source is not None and source["name"] in names

        readers = {op for op in function.walk() if any(map(is_named, op.operands))}
        makers = [fetch.value.owner for name, fetch in variables.fetches.items() if name in names]
        return readers | {op for op in makers if isinstance(op, Operation)}

    @property
    def scales_loss(self) -> bool:
        return self.dtype == "float16" and (self.use_dynamic_loss_scaling or self.init_loss_scaling != 1)

    def scaling_schedule(self) -> dict[str, Any] | None:
        """The attributes of `update_loss_scaling`; None for a fixed scale."""
        options = ("incr_every_n_steps", "decr_every_n_nan_or_inf", "incr_ratio", "decr_ratio")
        return {option: getattr(self, option) for option in options} if self.use_dynamic_loss_scaling else None

    def run(self, function: func.FuncOp, report: Report) -> None:
        if self.scales_loss or self.is_pure:
            refuse_merged(function, self.name)
        lists = self.lists()
        kept = self.pinned(function) | needing_float32(function.body.block, lists.white_list)
        policy = Policy(to_dtype(self.dtype), lists.white_list, lists.black_list, kept, self.is_pure)
        step = analyse(function)
        if self.scales_loss and step.updates:
            unscaled = scale_loss(function, step, self.init_loss_scaling, self.scaling_schedule())
            report.count("gradients unscaled", unscaled)
            step = analyse(function)
        caster = Caster(policy, function.body.block, step.roles)
        self.lower_parameters(function, step, caster)
        caster.run()
        report.count("parameters in 16 bits", len(caster.state))
        for what, times in caster.counts.items():
            report.count(what, times)

    def lower_parameters(self, function: func.FuncOp, step: TrainingStep, caster: Caster) -> None:
        """They stay float32."""


@dataclass(frozen=True)
class FP16Pass(AMPPass):
    """Hold parameters in 16 bits, and run all but the sensitive ops so. The optimizer updates float32 copies."""

    name = "auto-parallel-fp16"
    conflicts = (AMPPass.name,)
    is_pure = True

    level: str = "o2"
    use_optimizer_fp16: bool = False
    """As level o3: no float32 copies."""
    use_fp16_guard: bool = False
    """Lower only the ops whose layer path holds Paddle's `__use_fp16__`."""

    def requirements(self) -> Iterator[tuple[str, bool, str]]:
        yield from super().requirements()
        yield "level", self.level.lower() in ("o2", "o3"), "o2 or o3"

    def pinned(self, function: func.FuncOp) -> set[Operation]:
        kept = super().pinned(function)
        if not self.use_fp16_guard:
            return kept
        ops = set(function.walk())
        guarded = {op for op in ops if "__use_fp16__" in str(python_value(op.attributes.get(LAYER_PATH)))}
        if not guarded:
            raise PirkitError(f"{place(function)}: {self.name}: use_fp16_guard is set, but no op is under a guard")
        return kept | (ops - guarded)

    def lower_parameters(self, function: func.FuncOp, step: TrainingStep, caster: Caster) -> None:
        variables = interface(function)
        keeps_masters = self.level.lower() != "o3" and not self.use_optimizer_fp16
        dead = dead_ops(step.block)
        for name, variable in variables.state.items():
            if variable.op.DEFINITION is not pd.parameter or variable.meta.dtype != SINGLE:
                continue
            forward = [use for use in _uses(variable.value) if step.role_of(use.operation) is Role.FORWARD]
            live = [use for use in forward if use.operation not in dead]
            if not forward or not all(_takes_16_bits(use, caster.policy) for use in live or forward):
                continue
            if keeps_masters and name in variables.writes:
                _add_master(function, step, variable, variables.writes[name], caster.policy.dtype)
            caster.lower_state(variable.op)


def _uses(value: SSAValue) -> Iterator[Use]:
    """Looking through annotations."""
    for use in list(value.uses):
        if is_op(use.operation, dist.shard_tensor, dist.reshard):
            yield from _uses(use.operation.results[0])
        else:
            yield use


def _takes_16_bits(use: Use, policy: Policy) -> bool:
    op = use.operation
    if not isinstance(op, DefinedOp) or op.DEFINITION.effect:
        return False
    name = operand_names(op)[use.index]
    return bool(name) and not policy.keeps_single(op, name)


def _add_master(function: func.FuncOp, step: TrainingStep, read: Variable, write: Variable, dtype: np.dtype) -> None:
    """The update moves to a float32 copy, whatever the optimizer; the parameter becomes the rounded result."""
    name = f"{read.name}@MASTER"
    master = add_state(function, name, read.value, initial_from=read.name)
    if ON in read.op.attributes and isinstance(master, OpResult):
        master.op.attributes[ON] = read.op.attributes[ON]

    # Where ZeRO ran first, the new value is a shard that is then gathered. It is rounded before it travels.
    shard = _shard_behind(write.value)
    constraint = shard or annotation_of(read.value)
    if constraint is not None:
        with Builder(read.op.next_op, like=constraint):
            master = dist.shard_tensor(master, placement=constraint["placement"]).value
    for use in list(_uses(read.value)):
        if step.role_of(use.operation) is Role.OPTIMIZE:
            use.operation.operands[use.index] = master

    reader = shard or write.op
    with Builder(reader):
        new = reader.operands[0]
        pd.write_back(new, name=name)
        reader.operands = [pd.cast(new, dtype=dtype).value]


def _shard_behind(value: SSAValue) -> DefinedOp | None:
    gather = value.owner
    if not isinstance(gather, DefinedOp) or not is_op(gather, dist.reshard):
        return None
    shard = gather.operands[0].owner
    return shard if isinstance(shard, DefinedOp) and is_op(shard, dist.shard_tensor) else None
