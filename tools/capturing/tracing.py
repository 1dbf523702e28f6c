"""Trace a layer's forward pass with Paddle, and read it as a program. The layer is left as it was."""

# pyright: reportPrivateImportUsage=false

import inspect
import tempfile
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, NoReturn
from unittest.mock import patch

import numpy as np
import paddle
from paddle.jit.dy2static.transformers.ifelse_transformer import IfElseTransformer
from paddle.static import InputSpec

from ...dialects.errors import PirkitError, suggest
from ...formats.programs import parse
from ...pir.objects.graph import Program
from .half_precision import lacks_kernel, widening_refused_calls

LOSS = "loss"


class Traced(NamedTuple):
    program: Program
    tensors: dict[str, Any]
    """Paddle's tensor for each of the program's state."""


class _Caller(paddle.nn.Layer):
    def __init__(self, layer: Any, constants: Mapping[str, Any]) -> None:
        super().__init__()
        self.layer = layer
        self.constants = dict(constants)

    def forward(self, feeds: Mapping[str, Any]) -> Any:
        return self.layer(**feeds, **self.constants)


def _spec(name: str, given: Any) -> InputSpec:
    if not isinstance(given, InputSpec | np.ndarray | paddle.Tensor):
        kinds = "an array, a tensor or an InputSpec, or else a constant: None, a number or a text"
        raise PirkitError(f"capture: input {name!r} must be {kinds}; it is a {type(given).__name__}")
    dtype = given.dtype.name if isinstance(given, np.ndarray) else given.dtype
    return InputSpec(given.shape, dtype, name, stop_gradient=True)


def _expect_arguments(layer: Any, inputs: Mapping[str, Any]) -> None:
    signature = inspect.signature(layer.forward)
    try:
        signature.bind(**inputs)
    except TypeError as error:
        unknown = next((name for name in inputs if name not in signature.parameters), None)
        hint = suggest(unknown, signature.parameters) if unknown else ""
        raise PirkitError(f"capture: the inputs do not fit {type(layer).__name__}.forward: {error}{hint}") from None


@contextmanager
def _named_by_place(layer: Any) -> Iterator[None]:
    """Paddle names state after its tensor. A tensor with several places, as a tied weight has, takes the first."""
    places = [*layer.state_dict().items(), *layer.named_buffers()]
    before = [(tensor, tensor.name) for _, tensor in places]
    try:
        for place, tensor in reversed(places):
            tensor.name = place
        yield
    finally:
        for tensor, name in before:
            tensor.name = name


@contextmanager
def _keeping_forward(layer: Any) -> Iterator[None]:
    """Paddle leaves each layer with its converted `forward`."""
    before = [(each, vars(each).get("forward")) for each in layer.sublayers(include_self=True)]
    try:
        yield
    finally:
        for each, forward in before:
            vars(each).pop("forward", None)
            if forward is not None:
                vars(each)["forward"] = forward


@contextmanager
def _without_values() -> Iterator[None]:
    """Paddle takes `x.numpy()` and `x.item()` for x. A gradient would pass them, and NumPy would compute nonsense."""
    item = paddle.pir.Value.item

    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise TypeError("a traced tensor has no value to give to NumPy")

    @paddle.jit.not_to_static
    def detached_item(value: Any, *index: int) -> Any:
        return item(value, *index).detach()

    def visit_call(transformer: Any, node: Any) -> Any:
        if getattr(node.func, "attr", None) == "numpy":
            node.func.attr = "detach"
        return transformer.generic_visit(node)

    with (
        patch.multiple(paddle.pir.Value, create=True, __array__=refuse, item=detached_item),
        patch.object(IfElseTransformer, "visit_Call", visit_call),
    ):
        yield


def _failure(layer: Any, error: BaseException) -> PirkitError:
    """Paddle raises a summary of its own, whose context still has the frames."""
    original = error.__context__ or error
    places = {id(each): name for name, each in layer.named_sublayers()}
    callers = [frame.f_locals.get("self") for frame, _ in traceback.walk_tb(original.__traceback__)]
    inner = next((caller for caller in reversed(callers) if id(caller) in places), layer)
    where = f"{places[id(inner)]} ({type(inner).__name__})" if id(inner) in places else type(inner).__name__
    cause = " ".join(str(original).split())
    advice = "forward must run on these inputs, and compute with Paddle's ops alone"
    if lacks_kernel(original):
        advice = "this build of Paddle lacks the dtype. Capture in float32, and lower with the pass auto_parallel_fp16"
    return PirkitError(f"capture: cannot trace layer {where}: {type(original).__name__}: {cause:.400}; {advice}")


def _ops(block: Any) -> Iterator[Any]:
    for op in block.ops:
        yield op
        for inner in op.blocks():
            yield from _ops(inner)


def _expect_no_python(main: Any, is_training: bool) -> None:
    refused = {"pd_op.py_func": "it calls Python when it runs; write it in Paddle's ops"}
    if is_training:
        refused["pd_op.pylayer"] = (
            "a PyLayer or a gradient hook has its backward pass in Python. Write it in Paddle's ops, with detach() "
            "where the gradient differs; to recompute, use the pass auto_parallel_recompute"
        )
    for op in _ops(main.global_block()):
        if op.name() in refused:
            raise PirkitError(f"capture: {op.name()} in {op.attrs().get('struct_name', '/')}: {refused[op.name()]}")


def _fetches(outputs: Any, is_training: bool) -> dict[str, Any]:
    if isinstance(outputs, list) and len(outputs) == 1:
        (outputs,) = outputs
    values = [value for value in paddle.utils.flatten(outputs) if isinstance(value, paddle.pir.Value)]
    if not values:
        raise PirkitError("capture: forward returns no tensor")
    by_name = outputs if isinstance(outputs, Mapping) else {}
    if not is_training:
        names = {id(value): str(name) for name, value in by_name.items() if isinstance(value, paddle.pir.Value)}
        return {names.pop(id(value), f"fetch_name_{index}"): value for index, value in enumerate(values)}
    loss: Any = by_name.get(LOSS) if by_name else values[0]
    if not isinstance(loss, paddle.pir.Value) or any(size != 1 for size in loss.shape):
        found = f"a tensor of shape {loss.shape}" if isinstance(loss, paddle.pir.Value) else f"a dict without {LOSS!r}"
        raise PirkitError(f"capture: with an optimizer, forward must return the loss first, as one number, not {found}")
    return {LOSS: loss}


def _read(main: Any, name: str) -> Program:
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "forward.json")
        paddle.base.core.serialize_pir_program(main, str(file))
        return Program.from_module(parse(file.read_text(encoding="utf-8"), name))


def trace(layer: Any, inputs: Mapping[str, Any], is_training: bool) -> Traced:
    """A training step fetches only the loss."""
    _expect_arguments(layer, inputs)
    constants = {name: given for name, given in inputs.items() if isinstance(given, int | float | str | None)}
    specs: Any = {name: _spec(name, given) for name, given in inputs.items() if name not in constants}
    with (
        _named_by_place(layer),
        _keeping_forward(layer),
        _without_values(),
        widening_refused_calls(),
        paddle.enable_grad(),
    ):
        caller = _Caller(layer, constants)
        function = paddle.jit.to_static(caller.forward, input_spec=[specs], full_graph=True, backend=None)
        try:
            concrete = function.concrete_program
        except Exception as error:  # the user's code runs here
            raise _failure(layer, error) from error
        tensors = {tensor.name: tensor for tensor in concrete.parameters[0]}
    main = concrete.main_program
    _expect_no_python(main, is_training)
    with paddle.base.framework._dygraph_guard(None), paddle.static.program_guard(main, paddle.static.Program()):
        for column, (name, value) in enumerate(_fetches(concrete.outputs, is_training).items()):
            paddle._pir_ops.fetch(value, name, column)  # pyright: ignore[reportAttributeAccessIssue]
    return Traced(_read(main, type(layer).__name__), tensors)
