"""Layers that `jit.save` stores otherwise than a static program has them."""

import numpy as np
import pytest
from pirkit.formats import load, load_weights, save
from pirkit.runtime import run
from support import assert_close, floats, in_fresh_process

LAYERS = {
    "lstm": "nn.LSTM(6, 3, 2, dropout=0.5)",
    "gru": "nn.GRU(6, 3, direction='bidirect')",
    "weight_norm": "nn.utils.weight_norm(nn.Linear(6, 3))",
    "spectral_norm": "nn.utils.spectral_norm(nn.Linear(6, 3))",
}
X = floats(4, 5, 6)


def save_layers(folder):
    import paddle

    for name, source in LAYERS.items():
        layer = eval(source, {"nn": paddle.nn})
        layer.eval()
        np.save(folder / f"{name}.npy", paddle.utils.flatten(layer(paddle.to_tensor(X)))[0].numpy())
        paddle.jit.save(layer, str(folder / name), [paddle.static.InputSpec([-1, 5, 6], "float32", "x")])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return in_fresh_process(save_layers, tmp_path_factory.mktemp("layers"))


@pytest.mark.parametrize("name", LAYERS)
def test_it_runs_with_its_weights_here_and_back_in_paddle(name, folder, tmp_path):
    import paddle

    program, want = load(folder / f"{name}.json"), np.load(folder / f"{name}.npy")
    weights = load_weights(folder / f"{name}.pdiparams", program)
    assert_close(run(program, {"x": X}, weights).outputs["fetch_name_0"], want)
    save(program, tmp_path / "back.json", weights)
    paddle.enable_static()
    executor = paddle.static.Executor(paddle.CPUPlace())
    with paddle.static.scope_guard(paddle.static.Scope()):
        back, _, fetches = paddle.static.load_inference_model(str(tmp_path / "back"), executor)
        assert_close(executor.run(back, {"x": X}, fetches)[0], want)
