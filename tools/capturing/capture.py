"""`capture`: a layer and its optimizer, as files."""

import os
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ...dialects.collector import collector_paused
from ...dialects.errors import PirkitError
from ...dialects.interface import Variable
from ...dialects.types import as_stored
from ...formats.files import Content, write_files
from ...formats.mlir.text import print_mlir
from ...formats.paddle.files import paddle_files
from ...formats.weights.npz import stream_npz


def _expect_layer(layer: Any, inputs: Any) -> None:
    try:
        import paddle
    except ImportError:
        raise PirkitError("capture needs Paddle: pip install 'pirkit[paddle]'") from None
    if not isinstance(layer, paddle.nn.Layer):
        raise PirkitError(f"capture: the layer must be a paddle.nn.Layer, not a {type(layer).__name__}")
    if not isinstance(inputs, Mapping):
        raise PirkitError(f"capture: the inputs are a dict by forward's argument names, not a {type(inputs).__name__}")
    if not paddle.in_dynamic_mode():
        raise PirkitError("capture: Paddle is in static mode; call paddle.disable_static() first")


def _arrays(state: Mapping[str, Variable], tensors: Mapping[str, Any]) -> Iterator[tuple[str, np.ndarray]]:
    """One at a time, so that no second copy of the model is held. State that Paddle has not made yet starts afresh."""

    def array(name: str) -> np.ndarray:
        return as_stored(np.asarray(tensors[name]), state[name].meta.dtype)

    for name, variable in state.items():
        source = name if name in tensors else variable.op["initial_from"]
        first = variable.value_in({source: array(source)} if source else {})
        assert first is not None
        yield name, first


def capture(layer: Any, inputs: Mapping[str, Any], folder: str | os.PathLike[str], optimizer: Any = None) -> Path:
    """Write a `paddle.nn.Layer` as `folder/model.json`, with its state in `folder/state.npz`. Gives the program's path.

    inputs     for each argument of `forward`, an array, a tensor or an `InputSpec`; or a constant, such as False
    optimizer  makes it a training step, which fetches the first result of `forward` as `loss`

    Parameters have the names of `layer.state_dict()`. A layer from `paddle.LazyGuard` has no weights to write. The
    path is then that of `folder/model.mlir`, which holds the optimizer's first values, and any buffers go to
    `folder/buffers.npz`. Neither the layer nor the optimizer is changed.
    """
    _expect_layer(layer, inputs)
    from .optimizers import add_training, optimizer_state  # these import Paddle
    from .tracing import trace

    path, state_file = Path(folder, "model.json"), Path(folder, "state.npz")
    with collector_paused():
        traced = trace(layer, inputs, is_training=optimizer is not None)
        tensors = dict(traced.tensors)
        if optimizer is not None:
            add_training(traced, optimizer)
            tensors |= optimizer_state(traced, optimizer)
        traced.program.verify()
        files: dict[Path, Content] = dict(paddle_files(traced.program.module, path, None).files)

    state = traced.program._interface().state
    filled = {name: state[name] for name, tensor in traced.tensors.items() if tensor._is_initialized()}
    if len(filled) == len(traced.tensors):
        files[state_file] = partial(stream_npz, tensors=_arrays(state, tensors))
    elif state_file.exists():
        raise PirkitError(f"{state_file}: the layer has no weights, and these would pass for its own; remove them")
    else:
        # Paddle's JSON cannot say how the optimizer's state starts.
        path = path.with_suffix(".mlir")
        files[path] = print_mlir(traced.program.module).encode()
        if filled:
            files[Path(folder, "buffers.npz")] = partial(stream_npz, tensors=_arrays(filled, tensors))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise PirkitError(f"{folder}: cannot make this folder: {error.strerror}") from None
    write_files(files)
    return path
