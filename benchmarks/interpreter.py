"""The interpreter's CPU time on ResNet-50 at batch 8, as a ratio to Paddle Inference with oneDNN. One thread each."""

import os

os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", MKL_NUM_THREADS="1")

import sys  # noqa: E402
import tempfile  # noqa: E402
import time  # noqa: E402

import numpy as np  # noqa: E402
import paddle  # noqa: E402
from pirkit.formats import load, load_weights  # noqa: E402
from pirkit.runtime import run  # noqa: E402

SHAPE, REPEATS, TARGET = (8, 3, 224, 224), 3, 10


def best_time(function):
    """The least CPU time of a few calls, and the last result."""
    times = []
    for _ in range(REPEATS):
        start = time.process_time()
        result = function()
        times.append(time.process_time() - start)
    return min(times), result


def predictor(prefix):
    config = paddle.inference.Config(f"{prefix}.json", f"{prefix}.pdiparams")
    config.enable_onednn()
    config.set_cpu_math_library_num_threads(1)
    config.disable_glog_info()
    made = paddle.inference.create_predictor(config)

    def predict(x):
        made.get_input_handle("x").copy_from_cpu(x)
        made.run()
        return made.get_output_handle(made.get_output_names()[0]).copy_to_cpu()

    return predict


def main():
    paddle.seed(0)
    net, x = paddle.vision.models.resnet50(), np.random.default_rng(0).standard_normal(SHAPE, np.float32)
    net.eval()
    with tempfile.TemporaryDirectory() as folder:
        paddle.jit.save(net, f"{folder}/model", [paddle.static.InputSpec(SHAPE, "float32", "x")])
        program, predict = load(f"{folder}/model.json"), predictor(f"{folder}/model")
        weights = load_weights(f"{folder}/model.pdiparams", program)
    theirs, want = best_time(lambda: predict(x))
    ours, result = best_time(lambda: run(program, {"x": x}, weights))
    (got,), (rank,) = result.outputs.values(), result.ranks
    error = np.abs(got - want).max() / np.abs(want).max()
    print(f"Paddle   {theirs:6.2f} s")
    print(f"pirkit   {ours:6.2f} s, {ours / theirs:.1f} times Paddle's (target: at most {TARGET})")
    print(f"peak     {rank['peak_bytes'] / 2**20:6.0f} MiB, of which {rank['state_bytes'] / 2**20:.0f} MiB are weights")
    print(f"error    {error:.1e} of the largest output")
    return int(ours > TARGET * theirs or not error < 1e-3)


if __name__ == "__main__":
    sys.exit(main())
