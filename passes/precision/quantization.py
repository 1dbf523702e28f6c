"""Quantization-aware training: products see their operands rounded to a few bits."""

from dataclasses import dataclass

from xdsl.dialects import func
from xdsl.ir import Operation, SSAValue

from ...analysis.training_step import Role, roles_of, source_of
from ...dialects.define.definition import pd
from ...dialects.define.kinds import python_value
from ...dialects.errors import PirkitError
from ...dialects.ir.builder import LAYER_PATH, Builder, Symbol
from ...dialects.ir.operation import DefinedOp, is_op
from ...dialects.ir.places import place
from ...dialects.pd_op.optim.precision import MOVING_RATE
from ...dialects.types import meta_of
from ...verify.precision import COARSE
from ..base import Form, Pass, PassType, Report
from ..state import add_state
from .casting import SINGLE, dtype_of, forward_of

_DEFAULT_SKIP = ("skip_quant",)


def _weight_name(value: SSAValue) -> str | None:
    source = source_of(value)
    return source["name"] if source is not None and source.DEFINITION is pd.parameter else None


def _channel_axis(op: Operation) -> int | None:
    """The weight's axis of output channels, or None if the op is not a layer with a float32 weight."""
    if not isinstance(op, DefinedOp) or len(op.operands) < 2 or dtype_of(op.operands[1]) != SINGLE:
        return None
    rank = meta_of(op.operands[1]).ndim
    if _weight_name(op.operands[1]) is None or rank < 2:
        return None
    if is_op(op, pd.matmul, pd.linear_v2, pd.fused_gemm_epilogue):
        return rank - 1 - any(op.call.attributes.get(key) for key in ("transpose_y", "transpose_weight", "trans_y"))
    if is_op(op, pd.conv2d_transpose, pd.conv3d_transpose):
        return 1
    return 0 if is_op(op, pd.conv2d, pd.conv3d, pd.depthwise_conv2d) else None


def _rounded(x: SSAValue, scale: Symbol, axis: int, bits: int) -> SSAValue:
    options = {"quant_axis": axis, "bit_length": bits, "qmin": -(1 << bits - 1), "qmax": (1 << bits - 1) - 1}
    # Paddle's ops read neither of these here, but cannot be without them.
    unread = pd.full_like(scale, value=0), pd.full(shape=[1], value=0), pd.full(shape=[1], value=0)
    steps = pd.quantize_linear(x, scale, *unread, **options)[0]
    return pd.dequantize_linear(steps, scale, *unread, **options)[0].value


def _largest(x: SSAValue, axis: int = -1) -> Symbol:
    """In plain ops, so that a split tensor stays split and all ranks agree."""
    largest = pd.max(pd.abs(x), axis=[other for other in range(meta_of(x).ndim) if other != axis])
    return largest if axis >= 0 else pd.reshape(largest, shape=[1])


@dataclass(frozen=True)
class QuantizationPass(Pass):
    """Put quantize and dequantize pairs before each linear layer and convolution. Gradients pass straight through."""

    name = "auto-parallel-quantization"
    priority, needs, type = -40, Form.WHOLE, PassType.CALC_OPT

    weight_bits: int = 8
    activation_bits: int = 8
    channel_wise_abs_max: bool = True
    not_quant_pattern: tuple[str, ...] = _DEFAULT_SKIP
    """Layers are left alone if their path or their weight's name holds one of these."""
    onnx_format: bool = True
    mode: str = "train"
    """With any other mode, activation scales are read from the state and not updated."""

    @property
    def tolerance(self) -> float:  # pyright: ignore[reportIncompatibleVariableOverride]
        """15% of a tensor's largest value at 8 bits, and in proportion to the step."""
        return max(1500.0 * 2.0 ** (8 - min(self.weight_bits, self.activation_bits)), COARSE)

    def __post_init__(self) -> None:
        for option, holds, wanted in (
            ("weight_bits", 2 <= self.weight_bits <= 16, "from 2 to 16"),
            ("activation_bits", 2 <= self.activation_bits <= 16, "from 2 to 16"),
            ("onnx_format", self.onnx_format, "true"),
            ("mode", self.mode in ("train", "eval", "predict"), "train, eval or predict"),
        ):
            if not holds:
                raise PirkitError(
                    f"option {option} of pass {self.name} must be {wanted}, not {getattr(self, option)!r}"
                )

    def _layers(self, function: func.FuncOp) -> dict[Operation, int]:
        roles = roles_of(function)
        axes = {op: axis for op in roles if roles[op] is Role.FORWARD and (axis := _channel_axis(op)) is not None}
        names = {op: f"{python_value(op.attributes.get(LAYER_PATH, ''))} {_weight_name(op.operands[1])}" for op in axes}
        for pattern in self.not_quant_pattern:
            if pattern not in _DEFAULT_SKIP and not any(pattern in name for name in names.values()):
                raise PirkitError(f"{place(function)}: {self.name}: not_quant_pattern {pattern!r} matches no layer")
        return {op: axis for op, axis in axes.items() if not any(p in names[op] for p in self.not_quant_pattern)}

    def _activation(self, function: func.FuncOp, x: SSAValue, prefix: str) -> SSAValue:
        """The scale is a moving average of the largest value; until there is one, the batch's own."""
        names = f"{prefix}@QUANT_ACCUM", f"{prefix}@QUANT_STATE"
        total, weight = (Symbol(add_state(function, n, shape=[1], dtype="float32", initial=[0])) for n in names)
        if self.mode == "train":
            total, weight = total * MOVING_RATE + _largest(x), weight * MOVING_RATE + 1.0
            for name, value in zip(names, (total, weight)):
                pd.write_back(value, name=name)
            return _rounded(x, total / weight, -1, self.activation_bits)
        is_known = pd.greater_than(weight, pd.full_like(weight, value=0))
        return _rounded(x, pd.where(is_known, total / weight, _largest(x)), -1, self.activation_bits)

    def run(self, function: func.FuncOp, report: Report) -> None:
        layers, block = self._layers(function), function.body.block
        followers: dict[Operation | None, list[Operation]] = {}
        for op in block.ops:
            followers.setdefault(forward_of(op), []).append(op)
        made: dict[tuple[SSAValue, int | None], SSAValue] = {}
        taken: list[str | None] = []
        for op, channels in layers.items():
            (x, weight), axis = op.operands[:2], channels if self.channel_wise_abs_max else -1
            with Builder(op):
                if (weight, axis) not in made:
                    made[weight, axis] = _rounded(weight, _largest(weight, axis), axis, self.weight_bits)
                    report.count("weights quantized")
                if (x, None) not in made:
                    name = _weight_name(weight)
                    made[x, None] = self._activation(function, x, f"{name}@INPUT{taken.count(name) or ''}")
                    taken.append(name)
                    report.count("activations quantized")
            for reader in (op, *followers.get(op, ())):
                reader.operands = [made[x, None], made[weight, axis], *reader.operands[2:]]
        nested = [
            inner for op in block.ops for inner in op.walk() if inner is not op and _channel_axis(inner) is not None
        ]
        report.notes += [f"{place(op)}: {op.name} is inside a region, and is not quantized" for op in nested]
