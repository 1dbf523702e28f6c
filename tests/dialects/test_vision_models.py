"""Every architecture in `paddle.vision.models` gives Paddle's results, whole, fused and split, and written back."""

import paddle
import pytest
from pirkit.formats import load, load_weights
from pirkit.runtime import run
from support import apply, assert_close, floats, in_paddle

pytestmark = pytest.mark.filterwarnings("ignore", "error::pirkit.dialects.errors.PirkitWarning")
# One of each design, with the side of its images. The other models differ only in depth and width.
SIDES = {
    "alexnet": 224,
    "densenet121": 64,
    "googlenet": 224,
    "inception_v3": 224,
    "mobilenet_v1": 64,
    "mobilenet_v2": 64,
    "mobilenet_v3_large": 64,
    "mobilenet_v3_small": 64,
    "resnet18": 64,
    "resnext50_32x4d": 64,
    "shufflenet_v2_swish": 64,
    "shufflenet_v2_x0_25": 64,
    "squeezenet1_0": 64,
    "squeezenet1_1": 64,
    "vgg11": 32,
    "wide_resnet50_2": 64,
    "LeNet": 28,
}


@pytest.mark.sweep
@pytest.mark.parametrize("name", SIDES)
def test_model_matches_paddle(name, tmp_path):
    paddle.disable_static()
    paddle.seed(0)
    net = getattr(paddle.vision.models, name)(num_classes=8)
    x = floats(4, 1 if name == "LeNet" else 3, SIDES[name], SIDES[name])
    # With its initial statistics, batch norm lets the signal die out.
    for layer in net.sublayers():
        layer._momentum = 0.0
    with paddle.no_grad():
        net(paddle.to_tensor(x))
        net.eval()
        want = [y.numpy() for y in paddle.utils.flatten(net(paddle.to_tensor(x)))]
    paddle.jit.save(net, str(tmp_path / "model"), [paddle.static.InputSpec([-1, *x.shape[1:]], "float32", "x")])
    program = load(tmp_path / "model.json")
    weights = load_weights(tmp_path / "model.pdiparams", program)
    split = apply(program, plan={"mesh": {"dp": 3}, "shard": {"x": ["dp", "_", "_", "_"]}, "passes": {"fuse": {}}})
    results = [run(each, {"x": x}, weights).outputs for each in (program, split)]
    for outputs in (*results, in_paddle(program, {"x": x}, weights)):
        for index, wanted in enumerate(want):
            assert_close(outputs[f"fetch_name_{index}"], wanted, 2e-3)
