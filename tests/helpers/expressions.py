"""Turn a row of the tables in `differential/` into a program that Paddle has built, saved and run.

A row is an expression over `INPUTS` and the names in `_names`. Its program fetches each tensor of the result, and the
gradient of every floating-point input and parameter.
"""

import ast
import functools
import json
import tempfile
import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from pirkit.dialects.interface import interface
from pirkit.dialects.ir.program import main_function
from pirkit.formats import parse
from support import _execute, floats

_random = np.random.default_rng(0)
INPUTS = {
    "x": floats(4, 4, 6, 6),
    "y": floats(4, 4, 6, 6, seed=1),
    "vol": floats(2, 4, 4, 6, 5),
    "s": floats(4, 5, 6),
    "sq": floats(4, 5, 5),
    "m": floats(4, 6),
    "n": floats(4, 6, seed=1),
    "v": floats(6),
    "p": _random.uniform(0.05, 0.95, (4, 6)).astype("float32"),
    "i": _random.integers(0, 4, (4, 6)),
    "k": np.array([1, 3, 0, 1]),
    "order": np.array([2, 0, 3, 1]),
    "b": floats(4, 6, seed=2) > 0,
}
TRAINING_STEPS = 8
MODES = {
    "BOTH": (False, True),
    "REDUCTIONS": ("none", "mean", "sum"),
    "PADDINGS": ("constant", "reflect", "replicate", "circular"),
    "IMAGES": ("NCHW", "NHWC"),
    "VOLUMES": ("NCDHW", "NDHWC"),
    "ALIGNMENTS": ((True, 0), (False, 0), (False, 1)),
}
TABLES = Path(__file__).parent.parent / "dialects/differential"


def rows_of(pattern):
    return {
        f"{path.relative_to(TABLES).with_suffix('').as_posix()}:{number}": line
        for path in sorted(TABLES.glob(pattern))
        for number, line in enumerate(path.read_text().splitlines(), 1)
        if line and not line.startswith("#")
    }


DISPUTED_ROWS = rows_of("paddle_is_wrong.txt")
IMPOSSIBLE_ROWS = rows_of("paddle_cannot.txt")
ROWS = {place: line for place, line in rows_of("*.txt").items() if not place.startswith("paddle_")}
SWEEP_ROWS = rows_of("sweep/*.txt")


@dataclass
class Case:
    program: object
    document: dict | None
    """The program as Paddle saved it, if it can."""
    inputs: dict
    state: dict
    steps: int | None
    expected: dict

    @property
    def parameters(self):
        """The state that the program reads."""
        read = interface(main_function(self.program)).state
        return {name: value for name, value in self.state.items() if name in read}


def modules(paddle):
    nn = paddle.nn
    return {"paddle": paddle, "nn": nn, "F": nn.functional, "init": nn.initializer, "optim": paddle.optimizer, "np": np}


def _names(paddle):
    F, V = paddle.nn.functional, paddle.vision.ops

    def train(x, optimizer, model=None):
        loss = paddle.sin((model or paddle.nn.Linear(x.shape[-1], 5))(x)).mean()
        optimizer.minimize(loss)
        return forward(loss)

    def forward(results):
        return [result.detach() for result in paddle.utils.flatten(results)]

    def gaps(x):
        return paddle.where(x > 0.8, paddle.full_like(x, np.nan), x)

    def steps(x):
        return (paddle.ceil(x * 2) / 2).detach() + (x - x.detach())

    def boxes(x):
        low = F.sigmoid(x[..., :2]) * 3
        return paddle.concat([low, low + F.softplus(x[..., 2:]) * 3], -1)

    def counts(*numbers):
        return paddle.assign(np.array(numbers, "int32"))

    def slope(y, x):
        return paddle.static.gradients([y.sum()], [x])[0]

    def definite(x):
        return x @ x.transpose([0, 2, 1]) + 3 * paddle.eye(x.shape[-1])

    def put(x, index, value):
        return paddle.static.setitem(x.clone(), index, value)

    def evaluating(layer):
        layer.eval()
        return layer

    def repeat(times, body, *carried):
        def step(done, *values):
            return [done + 1, *paddle.utils.flatten(body(*values))]

        start = paddle.zeros([], "int64")
        return paddle.static.nn.while_loop(lambda done, *_: done < times, step, [start, *carried])[1:]

    cond = paddle.static.nn.cond
    return {**locals(), **modules(paddle), **MODES, "S": np.s_}


def built(row, dynamic=(), data=INPUTS):
    """Paddle's main and startup programs for a row, and its inputs. Those named in `dynamic` have any batch size."""
    import paddle

    paddle.enable_static()
    paddle.seed(1)
    words = sorted(
        (node for node in ast.walk(ast.parse(row)) if isinstance(node, ast.Name)), key=lambda n: n.col_offset
    )
    inputs = {word.id: data[word.id] for word in words if word.id in data}
    main, startup = paddle.static.Program(), paddle.static.Program()
    with paddle.static.program_guard(main, startup), paddle.utils.unique_name.guard(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        shapes = {name: (-1, *x.shape[1:]) if name in dynamic else x.shape for name, x in inputs.items()}
        feeds = {name: paddle.static.data(name, shapes[name], x.dtype.name) for name, x in inputs.items()}
        sources = {name: feed for name, feed in feeds.items() if inputs[name].dtype.kind == "f"}
        for source in sources.values():
            source.stop_gradient = False
        results = paddle.utils.flatten(eval(row, _names(paddle) | feeds))
        fetches = {f"out{index}": result for index, result in enumerate(results)}
        smooth = [y for y in results if not y.stop_gradient and y.dtype == paddle.float32]
        if smooth:
            loss = functools.reduce(paddle.add, (paddle.sin(y).sum() for y in smooth))
            sources |= {p.name: p for p in main.global_block().all_parameters() if not p.stop_gradient}
            gradients = paddle.static.gradients([loss], list(sources.values()))
            fetches |= {f"grad/{name}": gradient for name, gradient in zip(sources, gradients) if gradient is not None}
        for index, (name, value) in enumerate(fetches.items()):
            paddle._pir_ops.fetch(value, name, index)
    return main, startup, inputs


def saved(program):
    """A program of Paddle's as JSON, or else as printed."""
    import paddle

    if '"cf.tuple_pop"' in (text := str(program)):
        # Paddle aborts when it saves the gradient of a region.
        return text
    with tempfile.TemporaryDirectory() as folder:
        paddle.base.core.serialize_pir_program(program, f"{folder}/model.json")
        return Path(folder, "model.json").read_text()


def read(program):
    """A program of Paddle's as ours, and as its JSON."""
    return _parsed(saved(program))


def _parsed(text):
    return parse(text), json.loads(text) if text.startswith('{"') else None


def initial_state(startup):
    import paddle

    stores = (op.attrs() for op in startup.global_block().ops)
    names = [name for store in stores if (name := store.get("parameter_name") or store.get("output_name"))]
    scope = paddle.static.Scope()
    with paddle.static.scope_guard(scope):
        paddle.static.Executor(paddle.CPUPlace()).run(startup)
    return {name: np.array(scope.find_var(name).get_tensor()) for name in names}


def steps_of(row):
    return TRAINING_STEPS if row.startswith("train(") else None


def paddles_results(main, inputs, state, steps):
    import paddle

    # Paddle's executor may overwrite `x.detach()` in place while another op still reads x.
    paddle.set_flags({"FLAGS_pir_apply_inplace_pass": False})
    try:
        return _execute(main, inputs, state, steps)
    finally:
        paddle.set_flags({"FLAGS_pir_apply_inplace_pass": True})


def case_of(row, any_batch=False, data=INPUTS):
    dynamic = [name for name, x in data.items() if any_batch and x.ndim > 1]
    main, startup, inputs = built(row, dynamic, data)
    text, state, steps = saved(main), initial_state(startup), steps_of(row)
    expected = paddles_results(main, inputs, state, steps)  # first, since we may refuse what Paddle cannot run
    return Case(*_parsed(text), inputs, state, steps, expected)


def splits(case):
    """Plans that split one dimension of one input or parameter."""
    tensors = case.inputs | case.parameters
    return [
        {"mesh": {"dp": 3}, "shard": {name: ["dp" if i == dim else "_" for i in range(x.ndim)]}}
        for name, x in tensors.items()
        for dim in np.flatnonzero(np.array(x.shape) > 1)
    ]
