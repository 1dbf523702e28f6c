"""Every public function that takes a program takes a `pir.Program`, a module and a path alike."""

import shutil

import pytest
from pirkit import dialects, distributed, drr, formats, passes, pir, runtime, tools
from pirkit.dialects import PirkitError
from pirkit.formats.mlir.text import print_mlir
from pirkit.formats.programs import module_of
from ps_models import click_model, clicks, job
from support import assert_same

KINDS = {"Program": pir.load, "module": formats.load, "Path": lambda path: path, "str": str}
BATCH = clicks(4)
FUSE = "fuse_gemm_epilogue"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kinds")
    model = click_model(batch=4)
    pir.save(model, folder / "step.mlir")
    pir.save(pir.Program.from_module(job(model), model.weights), folder / "job.mlir")
    distributed.save_group_sharded_model(model, folder / "checkpoint")
    return folder


class Call:
    """One call of a function. A module has no weights, so it is given `params`."""

    def __init__(self, kind, folder, out):
        self.kind, self.folder, self.out = kind, folder, out
        self.params = pir.load(folder / "step.mlir").weights if kind == "module" else {}

    def program(self, name="step.mlir"):
        return KINDS[self.kind](self.folder / name)

    def with_weights(self):
        """For the functions that have no `params`: a module has the weights of its `Program`."""
        return pir.load(self.folder / "step.mlir").module if self.kind == "module" else self.program()

    def written(self):
        files = {path.name: path.read_bytes() for path in self.out.iterdir()}
        assert len(files) == 2
        return files


def text(program):
    return print_mlir(module_of(program))


def values(tensors):
    assert tensors
    return {name: tensor.tolist() for name, tensor in tensors.items()}


def save(call):
    formats.save(call.program(), call.out / "x.json", call.params)
    return call.written()


def pir_save(call):
    pir.save(call.with_weights(), call.out / "x.mlir")
    return call.written()


def save_group_sharded_model(call):
    distributed.save_group_sharded_model(call.with_weights(), call.out, optimizer=True)
    return call.written()


def load_group_sharded_model(call):
    with_state = distributed.load_group_sharded_model(call.program(), call.folder / "checkpoint")
    return values(with_state.state_dict())


def group_sharded_parallel(call):
    group = distributed.ProcessMesh([0, 1], ["dp"]).get_group("dp")
    return text(distributed.group_sharded_parallel(call.program(), None, "os", group=group)[0])


def checker(call):
    checker = runtime.Checker(call.program(), BATCH, call.params or None)
    checker.check(call.program(), "nothing")
    checker.check_pass(passes.new_pass(FUSE), call.program())
    return values(checker.expected)


def pir_pass_manager(call):
    manager = pir.PassManager()
    manager.add_pass(FUSE)
    return text(manager.run(call.program()).program)


def train_from_dataset(call):
    return values(distributed.train_from_dataset(call.program("job.mlir"), [BATCH], call.params).state)


FUNCTIONS = {
    "dialects.verify": lambda call: dialects.verify(call.program()),
    "formats.load_weights": lambda call: values(formats.load_weights(call.folder / "step.pdiparams", call.program())),
    "formats.save": save,
    "drr.apply_patterns": lambda call: text(drr.apply_patterns(call.program(), passes.new_pass(FUSE).patterns).program),
    "runtime.run": lambda call: values(runtime.run(call.program(), BATCH, call.params).outputs),
    "runtime.Checker": checker,
    "passes.Pass.apply": lambda call: text(passes.new_pass(FUSE).apply(call.program(), None).program),
    "passes.PassManager": lambda call: text(
        passes.PassManager([passes.new_pass(FUSE)]).apply([call.program()]).program
    ),
    "passes.apply_plan": lambda call: text(
        passes.apply_plan(call.program(), formats.Plan.of({"mesh": {"dp": 2}})).program
    ),
    "passes.apply_pass": lambda call: text(
        passes.apply_pass(call.program(), None, "FThenB", {"num_micro_batches": 2, "pp_degree": 2}).program
    ),
    "pir.PassManager": pir_pass_manager,
    "pir.save": pir_save,
    "distributed.group_sharded_parallel": group_sharded_parallel,
    "distributed.load_group_sharded_model": load_group_sharded_model,
    "distributed.save_group_sharded_model": save_group_sharded_model,
    "distributed.train_from_dataset": train_from_dataset,
    "tools.compile_program": lambda call: text(tools.compile_program(call.program(), passes=FUSE).program),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_every_kind_of_program_gives_the_same_result(name, folder, tmp_path_factory):
    stored = (folder / "step.mlir").read_bytes()
    first, *others = [FUNCTIONS[name](Call(kind, folder, tmp_path_factory.mktemp(kind))) for kind in KINDS]
    assert all(other == first for other in others)
    assert first != stored.decode(), "an edit must show in the result"
    assert (folder / "step.mlir").read_bytes() == stored


def test_an_edited_path_keeps_its_weights(folder):
    edited = passes.apply_plan(folder / "step.mlir", formats.Plan.of({"passes": {FUSE: {}}})).program
    assert_same(runtime.run(edited, BATCH).outputs, runtime.run(folder / "step.mlir", BATCH).outputs)


def test_the_weights_beside_a_path_are_read_only_when_needed(folder, tmp_path):
    shutil.copy(folder / "step.mlir", tmp_path)
    (tmp_path / "step.pdiparams").write_bytes(b"damaged")
    assert formats.load_weights(folder / "step.pdiparams", tmp_path / "step.mlir")
    with pytest.raises(PirkitError, match="step.pdiparams: cannot read parameter"):
        runtime.run(tmp_path / "step.mlir", BATCH)


def test_anything_else_is_refused(tmp_path):
    with pytest.raises(PirkitError, match="expected a pirkit.pir.Program, an xDSL module or a path, not a dict"):
        formats.save({}, tmp_path / "x.mlir")
