"""Store what a release promises to keep, for tests/released: `python scripts/store_release.py COMMIT`.

Run it with the release's own code, and never change what it wrote. It stores the public interface, and a small file of
each format with the results that the file gave.
"""

import argparse
import contextlib
import dataclasses
import enum
import inspect
import json
import pickle
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from api_reference import members_of, public_modules, public_names
from pirkit import dialects, distributed, formats, passes, pir, runtime
from pirkit.tools import compile_program, opt, run

RELEASES = Path(__file__).resolve().parents[1] / "tests/released"
STEPS = 2
PLANS = {
    "fused": """\
[passes]
fuse = {}
""",
    "lowered": """\
[mesh]
dp = 2
mp = 2

[shard]
ids = ["dp", "_"]
"up.weight" = ["_", "mp"]
"head.weight" = ["mp", "_"]

[activations]
"up.weight" = ["dp", "mp"]

[passes]
fuse_all_reduce = {}
auto_parallel_sharding = { stage = 2, axis = "dp" }
""",
    "sub_meshes": """\
[mesh]
pp = 2

[submesh]
"up.*" = { pp = 0 }
"head.*" = { pp = 1 }
""",
    "pipelined": """\
[mesh]
pp = 2

[pipeline]
axis = "pp"

[passes]
pipeline_scheduler_1F1B = { num_micro_batches = 2 }
""",
    "ps": """\
[ps]
trainers = 2
servers = 2
mode = "sync"

[ps.tables]
table = { lazy = true }
""",
}
Entry = tuple[str, list[str]]
"""A public name, and its parameters as a `def` spells them."""


def _with_default(name: str, default: Any) -> str:
    if isinstance(default, enum.Enum):
        return f"{name}={default.name}"
    is_plain = isinstance(default, bool | int | float | str | tuple | list | dict | None) and "<" not in repr(default)
    return f"{name}={default!r}" if is_plain else f"{name}=..."


def _parameters(item: Any) -> list[str]:
    is_special = isinstance(item, type) and issubclass(item, BaseException | enum.Enum)
    if is_special or not (inspect.isfunction(item) or inspect.ismethod(item) or isinstance(item, type)):
        return []
    found: list[str] = []
    for name, parameter in inspect.signature(item).parameters.items():
        if parameter.kind is parameter.KEYWORD_ONLY and not any(text.startswith("*") for text in found):
            found.append("*")
        if parameter.kind is parameter.VAR_POSITIONAL:
            found.append("*args")
        elif parameter.kind is parameter.VAR_KEYWORD:
            found.append("**keywords")
        else:
            found.append(name if parameter.default is parameter.empty else _with_default(name, parameter.default))
    return found


def _names() -> Iterator[Entry]:
    exported = {
        f"{module.__name__}.{name}": item for module in public_modules() for name, item in public_names(module).items()
    }
    classes: set[object] = {item for item in exported.values() if isinstance(item, type)}
    for name, item in exported.items():
        yield name, _parameters(item)
        for member in members_of(item, classes):
            yield f"{name}.{member}", _parameters(getattr(item, member))


def _passes() -> Iterator[Entry]:
    for item in public_names(passes).values():
        if isinstance(item, type) and issubclass(item, passes.Pass) and hasattr(item, "name"):
            options = [field for field in dataclasses.fields(passes.new_pass(item.name)) if field.init]
            yield f"pass {item.name}", ["*", *(_with_default(option.name, option.default) for option in options)]


def _op_parameters(definition: dialects.Op) -> Iterator[str]:
    for operand in definition.operands:
        yield f"{operand.name}=None" if operand.optional else operand.name
    for attribute in definition.attributes:
        is_required = attribute.default is inspect.Parameter.empty
        yield attribute.name if is_required else _with_default(attribute.name, attribute.default)


def _ops() -> Iterator[Entry]:
    """A stored program leaves out an attribute at its default, so defaults are part of the format."""
    for name in ("pd_op", "dist", "ps", "cinn_op"):
        for op in dialects.dialect(name).operations:
            definition = getattr(op, "DEFINITION", None)
            yield f"op {op.name}", list(_op_parameters(definition)) if definition else []


def _parser_of(command: Callable[[list[str]], Any]) -> argparse.ArgumentParser:
    stop = mock.patch.object(argparse.ArgumentParser, "parse_args", autospec=True, side_effect=SystemExit)
    with stop as parse, contextlib.suppress(SystemExit):
        command([])
    return parse.call_args.args[0]


def _flags() -> Iterator[Entry]:
    for name, command in {"pirkit-opt": opt.main, "pirkit-run": run.main, "launch": distributed.launch}.items():
        for action in _parser_of(command)._actions:
            for flag in action.option_strings:
                yield f"{name} {flag}", []
                yield from ((f"{name} {flag} {choice}", []) for choice in action.choices or ())


def public_interface() -> dict[str, list[str]]:
    return dict(sorted([*_names(), *_passes(), *_ops(), *_flags()]))


def _training_step() -> pir.Program:
    with pir.program_guard(pir.Program()) as program:
        rows = pir.ops.embedding(pir.data("ids", [4, 2], "int64"), pir.parameter("table", [8, 4])).sum(1)
        hidden = pir.ops.relu(
            rows @ pir.parameter("up.weight", [4, 6]) + pir.parameter("up.bias", [6], initializer=0.1)
        )
        error = hidden @ pir.parameter("head.weight", [6, 1]) - pir.data("label", [4, 1])
        loss = (error * error).mean()
        pir.optimizer.Momentum(0.1, 0.9).minimize(loss)
        pir.fetch(loss, "loss")
    return program


def _store_files(folder: Path) -> None:
    step = _training_step()
    inputs = {"ids": np.arange(8).reshape(4, 2)[::-1], "label": np.float32([[1], [0], [0], [1]])}
    np.savez(folder / "inputs.npz", **inputs)
    pir.save(step, folder / "step.mlir")
    trained = runtime.run(step, inputs, steps=STEPS)
    np.savez(folder / "expected.npz", **trained.outputs)
    with contextlib.chdir(folder):  # so that no stored file names a place on this machine
        for name, plan in PLANS.items():
            Path(f"{name}.toml").write_text(plan)
            formats.save(compile_program("step.mlir", f"{name}.toml").program, f"{name}.mlir")
        compile_program("step.mlir", "lowered.toml").report.save("report.json")
        formats.save(formats.load("lowered.mlir"), "rank3.json", step.weights, rank=3)
        distributed.train_from_dataset(
            formats.load("ps.mlir"), [inputs] * STEPS, step.weights, checkpoint="ps_checkpoint"
        )
        step.set_state_dict(trained.state)
        distributed.save_group_sharded_model(step, "sharded_checkpoint", optimizer=True)


def _store_dataset(folder: Path) -> None:
    """Shuffled, and with two slots mixed. Its batches are stored too, as they are and with those slots put back."""
    slot = distributed.Slot
    dataset = distributed.InMemoryDataset()
    dataset.init(8, use_var=[slot("ids", [-1, 1], lod_level=1), slot("user", [-1]), slot("label", [-1])])
    with contextlib.chdir(folder):
        lines = (f"{n} {f'{n} ' * n}1 {10 * n} 1 {100 * n}\n" for n in range(1, 9))
        Path("clicks.txt").write_text("".join(lines))
        dataset.set_filelist(["clicks.txt"])
        dataset.load_into_memory()
    dataset.local_shuffle(seed=0)
    dataset.slots_shuffle(["ids", "label"], seed=1)
    (folder / "dataset.pickle").write_bytes(pickle.dumps(dataset))
    np.savez(folder / "mixed_batch.npz", allow_pickle=False, **next(iter(dataset)))
    dataset.slots_shuffle([])
    np.savez(folder / "batch.npz", allow_pickle=False, **next(iter(dataset)))


def main(commit: str) -> None:
    folder = RELEASES / commit
    folder.mkdir(parents=True)
    lines = (f"{json.dumps(name)}: {json.dumps(parameters)}" for name, parameters in public_interface().items())
    (folder / "interface.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    _store_files(folder)
    _store_dataset(folder)


if __name__ == "__main__":
    main(*sys.argv[1:])
