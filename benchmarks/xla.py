"""Steps through XLA against JAX by hand, Paddle's executor and the interpreter, and our peak memory against XLA's.

All run on one core, and times are CPU seconds. `python xla.py llama`, `resnet` or `memory` runs one part.
"""

import os

os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", MKL_NUM_THREADS="1", JAX_PLATFORMS="cpu")
os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])

import sys  # noqa: E402
import tempfile  # noqa: E402

import jax.numpy as jnp  # noqa: E402
import llama_jax  # noqa: E402
import numpy as np  # noqa: E402
from llama import MEGATRON, llama_step  # noqa: E402
from pirkit.dialects.interface import interface  # noqa: E402
from pirkit.dialects.ir.program import main_function  # noqa: E402
from pirkit.formats import load, load_weights, save  # noqa: E402
from pirkit.runtime import Trainer, run  # noqa: E402
from pirkit.tools import compile_program  # noqa: E402
from timing import best_in_turn, cpu_seconds, show  # noqa: E402

LLAMA = dict(layers=4, batch=4, sequence=128, hidden=512, heads=8, kv_heads=4, inner=1376, vocabulary=8192)
SMALL = dict(layers=4, batch=8, sequence=128, hidden=64, heads=4, kv_heads=2, inner=192, vocabulary=256)
RATE, TARGET, IMAGES = 1e-3, 1.15, (8, 3, 224, 224)


def data_for(program, sizes):
    random, state = np.random.default_rng(0), {}
    first = {"moment1": 0, "moment2": 0, "beta1_pow": 0.9, "beta2_pow": 0.999, "learning_rate": RATE, "weight": 1}
    for name, variable in interface(main_function(program)).state.items():
        shape = variable.meta.shape
        state[name] = np.full(shape, next(x for end, x in first.items() if name.endswith(end)), np.float32)
        if name.endswith("weight") and len(shape) == 2:
            state[name] = random.standard_normal(shape, np.float32) / 50
    shape = sizes["batch"], sizes["sequence"]
    return {name: random.integers(sizes["vocabulary"], size=shape) for name in ("input_ids", "label")}, state


def in_paddle(program, inputs, state):
    import paddle

    paddle.enable_static()
    loaded, scope = paddle.static.Program(), paddle.static.Scope()
    with tempfile.TemporaryDirectory() as folder:
        save(program, f"{folder}/model.json")
        paddle.base.core.deserialize_pir_program(f"{folder}/model.json", loaded)
    for name, value in state.items():
        scope.var(name).get_tensor().set(value.copy(), paddle.CPUPlace())
    fetches = [op.operand_source(0) for op in loaded.global_block().ops if op.name() == "pd_op.fetch"]
    executor = paddle.static.Executor(paddle.CPUPlace())
    return lambda: executor.run(loaded, inputs, fetches, scope=scope)[0]


def in_pirkit(program, inputs, state, engine):
    trainer = Trainer(program, state, engine=engine)
    return lambda: next(iter(trainer.step(inputs).values()))


def by_hand(inputs, state):
    weights = {name: jnp.array(x) for name, x in state.items() if name.endswith("weight")}
    moments = [{name: jnp.zeros_like(x) for name, x in weights.items()} for _ in range(2)]
    held = [(weights, *moments, jnp.float32(0))]

    def step():
        held[0], loss = llama_jax.step(held[0], *inputs.values(), RATE, LLAMA["layers"], LLAMA["heads"])
        held[0][3].block_until_ready()
        return np.asarray(loss)

    return step


def compare(title, program, inputs, state, peers):
    """Whether the target is met, and all give the same results at their last step."""
    steps = {"XLA": in_pirkit(program, inputs, state, "xla"), **peers}
    steps["Paddle's executor"] = in_paddle(program, inputs, state)
    steps["the interpreter"] = in_pirkit(program, inputs, state, "sim")
    first, results = {name: cpu_seconds(step) for name, step in steps.items()}, {}
    measures = [lambda name=name: cpu_seconds(lambda: results.update({name: steps[name]()})) for name in steps]
    times = dict(zip(steps, best_in_turn(*measures)))
    for name in list(steps)[1:]:
        show(f"{title}, against {name}", times["XLA"], times[name], TARGET if name in peers else None)
    print("  first steps, with compiling: " + ", ".join(f"{name} {seconds:.1f} s" for name, seconds in first.items()))
    error = max(np.abs(x - results["XLA"]).max() for x in results.values()) / np.abs(results["XLA"]).max()
    print(f"  results differ by {error:.0e} of the largest", flush=True)
    return error < 1e-3 and all(times["XLA"] <= TARGET * times[name] for name in peers)


def llama():
    program = llama_step(**LLAMA)
    inputs, state = data_for(program, LLAMA)
    count = sum(x.size for name, x in state.items() if name.endswith("weight"))
    return compare(f"Llama step, {count / 1e6:.0f}M", program, inputs, state, {"JAX by hand": by_hand(inputs, state)})


def resnet():
    import paddle

    paddle.disable_static()
    paddle.seed(0)
    net = paddle.vision.models.resnet50()
    net.eval()
    with tempfile.TemporaryDirectory() as folder:
        paddle.jit.save(net, f"{folder}/model", [paddle.static.InputSpec(IMAGES, "float32", "x")])
        program = load(f"{folder}/model.json")
        weights = load_weights(f"{folder}/model.pdiparams", program)
    inputs = {"x": np.random.default_rng(0).standard_normal(IMAGES, np.float32)}
    return compare("ResNet-50 forward", program, inputs, weights, {})


def memory():
    on_mesh = {"mesh": {"dp": 2, "mp": 2}, "shard": MEGATRON}
    plans = {
        "one rank": {},
        "recompute": {"passes": {"auto_parallel_recompute": {}}},
        "dp 2 x mp 2, ZeRO-3": on_mesh | {"passes": {"auto_parallel_sharding": {"stage": 3, "axis": "dp"}}},
        "pp 2, 1F1B, 4 micro-batches": {"mesh": {"pp": 2}, "passes": {"pipeline_scheduler_1F1B": {}}},
    }
    step = llama_step(**SMALL)
    inputs, state = data_for(step, SMALL)
    for name, plan in plans.items():
        program, report = compile_program(step, plan)
        planned = run(program, inputs, state, engine="xla").ranks[0]["peak_bytes"]
        show(f"peak MiB, the report against XLA: {name}", report["totals"]["peak_bytes"] / 2**20, planned / 2**20)
    return True


if __name__ == "__main__":
    parts = [part for part in (llama, resnet, memory) if part.__name__ in sys.argv[1:] or not sys.argv[1:]]
    sys.exit(not all([part() for part in parts]))
