"""What the tests share: saved models with Paddle's results, small programs, and Paddle as an oracle."""

import contextlib
import importlib
import io
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import ml_dtypes  # noqa: F401  (lets NumPy take the name "bfloat16")
import numpy as np
from pirkit.dialects import Builder, Symbol, pd
from pirkit.dialects.autodiff import backpropagate
from pirkit.dialects.ir.program import main_function, new_program
from pirkit.formats import Plan, load, load_weights, parse, save
from pirkit.formats.mlir.text import print_mlir
from pirkit.passes import PassManager
from pirkit.passes.planning import passes_of
from pirkit.passes.registry import parse_passes
from pirkit.runtime import bytes_sent, run
from pirkit.spmd import annotate
from xdsl.ir import Block

ROOT = Path(__file__).resolve().parents[2]
FOLDERS = {path.name: path for path in sorted([*(ROOT / "tests/models").iterdir(), ROOT / "examples/llama_adamw"])}
ENV = {**os.environ, "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
RANK_ENV = {**ENV, "PYTHONPATH": str(Path(__file__).parent)}
"""For a process that imports these helpers."""


def floats(*shape, seed=0, dtype="float32"):
    return np.asarray(np.random.default_rng([seed, *shape]).standard_normal(shape)).astype(dtype)


def assert_close(got, want, tolerance=2e-5, name=""):
    """The tolerance is a fraction of the largest value."""
    assert (got.shape, got.dtype) == (want.shape, want.dtype), name
    if want.dtype.kind in "biu":
        return np.testing.assert_array_equal(got, want, err_msg=name)
    got, want = (x.astype(complex if x.dtype.kind == "c" else float) for x in (got, want))
    scale = np.abs(want[np.isfinite(want)]).max(initial=0)
    np.testing.assert_allclose(got, want, rtol=0, atol=tolerance * scale + 1e-6, err_msg=name)


def assert_same(got, want, tolerance=2e-5):
    assert got.keys() == want.keys() and want
    for name in want:
        assert_close(got[name], want[name], tolerance, name)


def apply(program, pipeline=None, plan=None):
    """As `pirkit-opt`, on a copy. The result has been through its text form."""
    program, plan = program.clone(), Plan.of(plan or {})
    annotate(main_function(program), plan)
    passes = passes_of(plan, program) if pipeline is None else parse_passes(pipeline)
    PassManager(passes, auto_solve_conflict=False).apply(program)
    return parse(print_mlir(program))


def count(program, name):
    return sum(op.name == (name if "." in name else f"pd_op.{name}") for op in program.walk())


def sent(rank, axis=None):
    return sum(bytes_sent(c) for c in rank["collectives"] if axis is None or axis in c["axes"])


def megatron(gated=False, dp=2, mp=2, **sections):
    shard = {f"layers.*.{name}.weight": ["_", "mp"] for name in ["q", "k", "v", "up"] + ["gate"] * gated}
    shard |= {f"layers.*.{name}.weight": ["mp", "_"] for name in ("o", "down")}
    return {"mesh": {"dp": dp, "mp": mp}, "shard": {"input_ids": ["dp", "_"], **shard}, **sections}


@dataclass
class Model:
    """A program that Paddle saved, with Paddle's results."""

    name: str

    @property
    def folder(self):
        return FOLDERS[self.name]

    @property
    def is_training(self):
        return (self.folder / "state.npz").exists()

    @property
    def weights(self):
        return self.folder / ("state.npz" if self.is_training else "model.pdiparams")

    def load(self, file="model.json"):
        return load(self.folder / file)

    def inputs(self, batch=""):
        return dict(np.load(self.folder / f"inputs{batch}.npz"))

    def compare(self, outputs, batch="", tolerance=None):
        files = [f"expected{batch}.npz"] + ["expected_rest.npz"] * self.is_training
        unwritten = {f"state/{k}": v for k, v in np.load(self.weights).items()} if self.is_training else {}
        for name, want in (item for file in files for item in np.load(self.folder / file).items()):
            assert_close((unwritten | outputs)[name], want, tolerance or (3e-4 if self.is_training else 2e-5), name)

    def verify(self, program, batch="", tolerance=None, **options):
        """The program gives Paddle's results. Returns each rank's statistics."""
        steps = 3 if self.is_training else None
        result = run(program, self.inputs(batch), load_weights(self.weights, program), steps=steps, **options)
        self.compare(result.outputs, batch, tolerance)
        return result.ranks


def build(function, dynamic=(), **inputs):
    """A program that fetches `function(**inputs)` as out0, out1, ... The inputs in `dynamic` have any batch size."""
    block = Block()
    with Builder(block):
        shapes = {name: (-1, *x.shape[1:]) if name in dynamic else x.shape for name, x in inputs.items()}
        results = function(
            **{name: pd.data(name=name, shape=shapes[name], dtype=x.dtype) for name, x in inputs.items()}
        )
        for index, result in enumerate(results if isinstance(results, tuple | list) else [results]):
            pd.fetch(result, name=f"out{index}", col=index)
    return new_program(block)


def with_gradients(loss, *sources):
    forward, seed = list(loss.value.owner.parent.ops), pd.full_like(loss, value=1)
    return [loss, *map(Symbol, backpropagate(forward, {loss.value: seed.value}, [x.value for x in sources]))]


def built_by_paddle(function, **inputs):
    """Paddle builds and saves `function(paddle, **inputs)`. Returns the program as we read it, and Paddle's own."""
    import paddle

    paddle.enable_static()
    program = paddle.static.Program()
    with paddle.static.program_guard(program, paddle.static.Program()), tempfile.TemporaryDirectory() as folder:
        feeds = {name: paddle.static.data(name, x.shape, x.dtype.name) for name, x in inputs.items()}
        results = function(paddle, **feeds)
        for index, result in enumerate(results if isinstance(results, tuple | list) else [results]):
            paddle._pir_ops.fetch(result, f"out{index}", index)
        paddle.base.core.serialize_pir_program(program, f"{folder}/model.json")
        return load(f"{folder}/model.json"), program


def from_paddle(function, **inputs):
    """Paddle runs it too. Returns the program and Paddle's results."""
    ours, theirs = built_by_paddle(function, **inputs)
    return ours, _execute(theirs, inputs, {}, None)


def in_fresh_process(function, folder):
    """Call a test module's `function(folder)`. Paddle's tracer can crash in a process that has run other programs."""
    file = Path(function.__code__.co_filename)
    call = f"import pathlib, sys, {file.stem}; {file.stem}.{function.__name__}(pathlib.Path(sys.argv[1]))"
    done = subprocess.run(
        [sys.executable, "-c", call, folder], cwd=file.parent, env=RANK_ENV, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return folder


def paddle_loads(program):
    """Paddle reads our JSON, which checks each op's operands and attributes."""
    import paddle

    paddle.enable_static()
    with tempfile.TemporaryDirectory() as folder:
        save(program, f"{folder}/model.json")
        loaded = paddle.static.Program()
        paddle.base.core.deserialize_pir_program(f"{folder}/model.json", loaded)
    return loaded


def in_paddle(program, inputs, state=None, steps=None):
    """Paddle runs our JSON. The results are named as `run` names them, with all of the state."""
    return _execute(paddle_loads(program), inputs, state or {}, steps)


def _execute(program, inputs, state, steps):
    import paddle

    ops = [op for op in program.global_block().ops if op.name() == "pd_op.fetch"]
    fetches, scope = {op.attrs()["name"]: op.operand_source(0) for op in ops}, paddle.static.Scope()
    for name, value in state.items():
        scope.var(name).get_tensor().set(np.array(value), paddle.CPUPlace())
    with paddle.static.scope_guard(scope):
        executor = paddle.static.Executor(paddle.CPUPlace())
        runs = [
            executor.run(program, {name: x.copy() for name, x in inputs.items()}, list(fetches.values()))
            for _ in range(steps or 1)
        ]
    outputs = {name: np.stack(series) if steps else np.asarray(series[0]) for name, series in zip(fetches, zip(*runs))}
    return outputs | {f"state/{name}": np.array(scope.find_var(name).get_tensor()) for name in state}


def command(name, *args):
    """Run a command such as `pirkit-opt` in this process. An uncaught exception fails the test."""
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        code = importlib.import_module(name.replace("-", ".tools.")).main(list(map(str, args)))
    return subprocess.CompletedProcess(args, code, out.getvalue(), err.getvalue())
