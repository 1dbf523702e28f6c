"""What all optimizers do: clip and decay the gradients, add state, and add an update op for each parameter."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, ClassVar

import numpy as np
from xdsl.ir import SSAValue

from ...analysis.training_step import Role, is_update, source_of
from ...dialects.collector import collector_paused
from ...dialects.define.call import Call
from ...dialects.define.definition import Op, dist, pd
from ...dialects.define.kinds import BOOLS, INT32
from ...dialects.errors import PirkitError, ShapeError
from ...dialects.interface import is_state
from ...dialects.ir.builder import Symbol
from ...dialects.ir.operation import DefinedOp, is_op
from ...dialects.ir.program import filter_kinds
from ...dialects.pd_op.common.bodies import as_dtype
from ...dialects.types import product, wide
from ..building.calls import ProgramBuilder
from ..errors import EditError
from ..objects.graph import Operation, Program, Value
from ..objects.handles import users_line
from ..objects.index import READ, WRITE
from ..objects.insertion import program_guard
from ..objects.value import STOP_GRADIENT
from .backward import Named, append_backward, program_of
from .clipping import GradientClip, L1Decay, L2Decay

Rate = float | Value
Parameters = Sequence[Named] | None
Decay = float | L1Decay | L2Decay | None
Clip = GradientClip | None
Pairs = list[tuple[Value, Value | None]]
_STOPPED = BOOLS.encode((True,))


@dataclass(frozen=True)
class Accumulator:
    """State named `<parameter>_<suffix>_0`, as in Paddle. It is shaped like the parameter, or is one number."""

    suffix: str
    initial: float = 0.0
    is_scalar: bool = False


@dataclass(frozen=True)
class _Trained:
    name: str
    source: DefinedOp
    value: Symbol
    """The parameter under its placement, if it has one."""


def require(name: str, value: object, low: float, high: float = np.inf) -> float:
    if not isinstance(value, Real) or not low <= float(value) < high:
        bounds = f"at least {low}" + f" and less than {high}" * (high < np.inf)
        raise PirkitError(f"{users_line()}: {name} must be a number that is {bounds}, not {value!r}")
    return float(value)


class Optimizer:
    """The base of the optimizers. A subclass names its update `op`, that op's `accumulators` and its `settings`.

    `learning_rate` is a number, which becomes the state `learning_rate_0`, or a value of the program, such as an input.
    """

    op: ClassVar[Op]
    accumulators: Mapping[str, Accumulator] = {}
    """By the op's operand."""
    settings: dict[str, Any]
    """The op's attributes."""

    def __init__(
        self,
        learning_rate: Rate = 0.001,
        parameters: Parameters = None,
        weight_decay: Decay = None,
        grad_clip: Clip = None,
        multi_precision: bool = False,
    ) -> None:
        is_computed = isinstance(learning_rate, Value)
        self._rate = learning_rate if is_computed else require("learning_rate", learning_rate, 0)
        if not isinstance(weight_decay, L1Decay | L2Decay | None):
            weight_decay = L2Decay(require("weight_decay", weight_decay, 0))
        if not isinstance(grad_clip, GradientClip | None):
            raise PirkitError(f"{users_line()}: grad_clip must be such as ClipGradByGlobalNorm(1.0), not {grad_clip!r}")
        self._parameters, self._decay, self._clip = parameters, weight_decay, grad_clip
        self._multi_precision, self.settings = multi_precision, {}
        self._rate_states: list[tuple[Program, str, np.dtype]] = []

    def _attributes(self, parameter: Value) -> dict[str, Any]:
        return dict(self.settings)

    def get_lr(self) -> Rate:
        return self._rate

    def set_lr(self, value: float) -> None:
        """Change the rate in the weights of each program that this optimizer trains."""
        if isinstance(self._rate, Value):
            raise EditError(f"{users_line()}: the learning rate is a value of the program, so it cannot be set")
        self._rate = require("the learning rate", value, 0)
        for program, name, dtype in self._rate_states:
            program.weights[name] = np.array(value, dtype)

    def minimize(
        self,
        loss: Value,
        startup_program: Program | None = None,
        parameters: Parameters = None,
        no_grad_set: Iterable[Named] | None = None,
    ) -> tuple[list[Operation], Pairs]:
        """Make the loss's program a training step. Gives the update ops, and each parameter with its gradient."""
        block = program_of(loss).global_block().block
        before = set(block.ops)
        pairs = append_backward(loss, self._parameters if parameters is None else parameters, no_grad_set)
        try:
            return self.apply_gradients(pairs), pairs
        except Exception:
            for op in reversed([op for op in block.ops if op not in before]):
                block.erase_op(op)
            raise

    @collector_paused()
    def apply_gradients(self, params_grads: Iterable[tuple[Value, Value | None]]) -> list[Operation]:
        """Add the updates, and give their ops. A parameter whose gradient is None is left alone."""
        pairs = [(parameter, gradient) for parameter, gradient in params_grads if gradient is not None]
        if not pairs:
            raise EditError(
                f"{users_line()}: no parameter has a gradient: is stop_gradient set on the way to the loss?"
            )
        program = program_of(pairs[0][0])
        program._forget_index()
        with program_guard(program), ProgramBuilder() as builder:
            builder.attributes["op_role"] = INT32.encode(Role.OPTIMIZE.value)
            trained = [_trained(builder, builder.admit(parameter)) for parameter, _ in pairs]
            gradients = [Symbol(builder.admit(gradient)) for _, gradient in pairs]
            for own, gradient in zip(trained, gradients):
                if (own.value.shape, own.value.dtype) != (gradient.shape, gradient.dtype):
                    kinds = f"is {own.value.value.type}, but its gradient is {gradient.value.type}"
                    raise ShapeError(f"{users_line()}: {own.name!r} {kinds}")
            chosen = [i for i, own in enumerate(trained) if own.source.call.attributes.get("need_clip", True)]
            if self._clip is not None and chosen:
                for index, gradient in zip(chosen, self._clip._clipped([gradients[index] for index in chosen])):
                    gradients[index] = gradient
            rates = self._rates(builder, list(dict.fromkeys(wide(own.value.dtype) for own in trained)))
            for own, gradient in zip(trained, gradients):
                self._update(builder, own, gradient, rates[wide(own.value.dtype)])
        return list(map(Operation, filter_kinds(is_update, builder.ops)))

    def _rates(self, builder: ProgramBuilder, dtypes: Sequence[np.dtype]) -> dict[np.dtype, Symbol]:
        if isinstance(self._rate, Value):
            rate = Symbol(builder.admit(self._rate))
            if product(rate.shape) != 1:
                raise ShapeError(f"{users_line()}: the learning rate must be one number, not {rate.value.type}")
        else:
            name, rate = _new_state(builder, "learning_rate", (), np.result_type(*dtypes), initial=[self._rate])
            self._rate_states.append((builder.program, name, rate.dtype))
        return {dtype: as_dtype(rate, dtype) for dtype in dtypes}

    def _update(self, builder: ProgramBuilder, own: _Trained, gradient: Symbol, rate: Symbol) -> None:
        if builder.index.find(WRITE, own.name):
            raise EditError(f"{users_line()}: the program already updates {own.name!r}")
        parameter, dtype = own.value, wide(own.value.dtype)
        state = {"param": (own.name, parameter)}
        for operand, spec in self.accumulators.items():
            shape = (1,) if spec.is_scalar else parameter.shape
            state[operand] = _new_state(builder, f"{own.name}_{spec.suffix}", shape, dtype, initial=[spec.initial])
        attributes = self._attributes(Value(own.source.results[0]))
        if self._multi_precision and dtype != parameter.dtype:
            stem, attributes["multi_precision"] = f"{own.name}_fp32_master", True
            state["master_param"] = _new_state(builder, stem, parameter.shape, dtype, initial_from=own.name)
        if self._decay is not None and self._decay.coeff:
            gradient = pd.add_n([gradient, self._decay._term(parameter)])
        operands = {operand: value for operand, (_, value) in state.items()}
        made = self.op(**operands, grad=gradient, learning_rate=rate, **attributes)
        new = {self.op.overwrites[spec.name]: result for spec, result in zip(self.op.results, made)}
        for operand, result in (new | self._other_updates(operands)).items():
            if operand in state:
                builder.store(result, state[operand][0])

    def _other_updates(self, operands: Mapping[str, Symbol]) -> dict[str, Symbol]:
        """The next value of each accumulator that the op only reads."""
        return {}


def _trained(builder: ProgramBuilder, value: SSAValue) -> _Trained:
    source = source_of(value)
    if source is None or not is_state(source):
        raise EditError(f"{users_line()}: {Value(value)} is not a parameter or other state, so it cannot be updated")
    annotations = (use.operation for use in source.results[0].uses if is_op(use.operation, dist.shard_tensor))
    annotation = next((op for op in annotations if op.parent is source.parent), source)
    return _Trained(source["name"], source, Symbol(annotation.results[0]))


def _new_state(
    builder: ProgramBuilder, stem: str, shape: Sequence[int], dtype: np.dtype, **first: Any
) -> tuple[str, Symbol]:
    name = builder.index.new_name(READ, f"{stem}_")
    call = Call.flat(pd.data, (), (), {"name": name, "shape": shape, "dtype": dtype, "persistable": True, **first})
    made = builder.add(call, [], *call.result_types)
    builder.ops[-1].attributes[STOP_GRADIENT] = _STOPPED
    return name, Symbol(made)
