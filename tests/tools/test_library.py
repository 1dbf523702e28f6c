"""The main job as one call."""

import gc
from dataclasses import dataclass

import numpy as np
import pytest
from pirkit import pir
from pirkit.dialects import Builder, PirkitError, pd
from pirkit.formats import Plan
from pirkit.formats.mlir.text import print_mlir
from pirkit.passes import Pass
from pirkit.runtime import CheckFailed, run
from pirkit.spmd.lowering.reasons import reasons_of
from pirkit.tools import compile_program
from support import Model, command
from xdsl.dialects.builtin import ModuleOp

MLP = Model("mlp")
PLAN = {"mesh": {"dp": 2, "mp": 2}, "shard": {"x": ["dp", "_"], "head.weight": ["mp", "_"]}}
TOML = '[mesh]\ndp = 2\nmp = 2\n[shard]\nx = ["dp", "_"]\n"head.weight" = ["mp", "_"]'


def test_it_does_what_the_command_does_in_silence(tmp_path, capfd):
    (tmp_path / "plan.toml").write_text(TOML)
    wanted, module = command("pirkit-opt", MLP.folder, "--plan", tmp_path / "plan.toml").stdout, MLP.load()
    before = print_mlir(module)
    for program, plan in [(MLP.folder, tmp_path / "plan.toml"), (module, PLAN), (module, Plan.of(PLAN))]:
        result = compile_program(program, plan, check=True)
        assert isinstance(result.program, ModuleOp) and print_mlir(result.program) == wanted
        assert [step["name"] for step in result.report["passes"]] == ["spmd-propagate", "spmd-lower"]
        assert not any(map(reasons_of, result.program.walk())), "they would keep the whole program alive"
    assert print_mlir(module) == before and capfd.readouterr() == ("", "")


def test_a_program_gives_a_program_with_its_weights():
    program = pir.load(MLP.folder / "model.json")
    before = str(program)
    sharded, _ = compile_program(program, PLAN, inputs=MLP.folder / "inputs.npz", check=True)
    assert isinstance(sharded, pir.Program) and str(program) == before != str(sharded)
    result = run(sharded, MLP.inputs())
    MLP.compare(result.outputs)
    assert len(result.ranks) == 4


@dataclass(frozen=True)
class Doubling(Pass):
    name = "doubling"

    def run(self, function, report):
        fetch = next(op for op in function.walk() if op.name == pd.fetch.name)
        with Builder(fetch):
            fetch.operands = [pd.scale(fetch.operands[0], scale=2.0).value]


@pytest.fixture(params=[True, False], ids=["collecting", "not collecting"])
def is_collecting(request):
    gc.enable() if request.param else gc.disable()
    yield request.param
    gc.enable()


def test_the_collector_is_left_as_it_was(is_collecting):
    compile_program(MLP.load(), PLAN)
    with pytest.raises(CheckFailed, match="doubling changes"):
        compile_program(MLP.load(), passes=[Doubling()], check=True)
    assert gc.isenabled() == is_collecting
    assert not command("pirkit-opt", MLP.folder).returncode and command("pirkit-opt", "missing").returncode
    assert not command("pirkit-run", MLP.folder, "--inputs", MLP.folder / "inputs.npz").returncode
    assert gc.isenabled() == is_collecting


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"program": 3}, "not a int"),
        ({"program": "missing.json"}, "missing.json"),
        ({"plan": ["mesh"]}, "a plan is a Plan"),
        ({"plan": {"mash": {}}}, "did you mean 'mesh'"),
        ({"passes": "fuze"}, "did you mean 'fuse'"),
        ({"passes": ["fuse"]}, "a list of pass objects"),
        ({"inputs": [np.zeros(3)]}, "inputs are a dict"),
        ({"inputs": {"x": (-1, 16)}}, "is not a shape"),
        ({"inputs": {"x": (8, 16)}, "check": True}, "the check needs arrays"),
    ],
)
def test_bad_arguments_are_typed_errors(arguments, message):
    with pytest.raises(PirkitError, match=message):
        compile_program(**{"program": MLP.folder, **arguments})
