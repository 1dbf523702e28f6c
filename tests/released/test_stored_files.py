"""Promise 2: what a release stored still opens, whole, and gives the results that it gave then."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest
from pirkit import distributed, formats, pir
from pirkit.runtime import run
from pirkit.tools import compile_program
from pirkit.tools.report.document import CostReport
from store_release import STEPS
from support import assert_same

FOLDERS = sorted(path.parent for path in Path(__file__).parent.glob("*/interface.json"))
PLANS = [path for folder in FOLDERS for path in sorted(folder.glob("*.toml"))]
DATASETS = [path for folder in FOLDERS for path in folder.glob("dataset.pickle")]
each_release = pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
each_plan = pytest.mark.parametrize("plan", PLANS, ids=lambda path: f"{path.parent.name}/{path.stem}")


def inputs_of(folder):
    return dict(np.load(folder / "inputs.npz"))


def trained(program, folder):
    return run(program, inputs_of(folder), pir.load(folder / "step.mlir").weights, steps=STEPS).outputs


def expected_of(folder):
    return dict(np.load(folder / "expected.npz"))


def trained_state(folder):
    return {name.removeprefix("state/"): x for name, x in expected_of(folder).items() if name.startswith("state/")}


def keys_within(value, path=""):
    """Every key of a report, as a path. The keys of what a pass `applied` are data."""
    if isinstance(value, list):
        return {key for row in value for key in keys_within(row, f"{path}[]")}
    if isinstance(value, dict) and not path.endswith(".applied"):
        return {key for name, inner in value.items() for key in keys_within(inner, f"{path}.{name}")}
    return {path}


def test_a_release_is_stored():
    assert FOLDERS and DATASETS and len(PLANS) >= 5


@each_plan
def test_a_stored_program_gives_its_results(plan):
    assert_same(trained(plan.with_suffix(".mlir"), plan.parent), expected_of(plan.parent))


@each_plan
def test_a_stored_plan_gives_its_results_on_as_many_ranks(plan):
    folder = plan.parent
    compiled = compile_program(pir.load(folder / "step.mlir"), plan).program
    result = run(compiled, inputs_of(folder), steps=STEPS)
    assert_same(result.outputs, expected_of(folder))
    assert len(result.ranks) == len(run(plan.with_suffix(".mlir"), inputs_of(folder), compiled.weights).ranks)


@each_release
def test_a_sharded_checkpoint_loads(folder):
    state = distributed.load_group_sharded_model(folder / "step.mlir", folder / "sharded_checkpoint").state_dict()
    want = trained_state(folder)
    assert_same({name: state[name] for name in want}, want, 0)


@each_release
def test_a_parameter_servers_checkpoint_loads_and_resumes(folder):
    state, want = distributed.load_checkpoint(folder / "ps_checkpoint"), trained_state(folder)
    assert_same({name: state[name] for name in want}, want)
    step, inputs = pir.load(folder / "step.mlir"), inputs_of(folder)
    resumed = distributed.train_from_dataset(
        folder / "ps.mlir", [inputs], step.weights, resume=folder / "ps_checkpoint"
    )
    assert resumed.steps == STEPS + 1
    assert_same(resumed.state, run(step, inputs, want).state)


@each_release
def test_a_ranks_files_open_and_are_written_as_they_were(folder, tmp_path):
    formats.save(folder / "lowered.mlir", tmp_path / "rank3.json", pir.load(folder / "step.mlir").weights, rank=3)
    stored, written = (json.loads((place / "rank3.groups.json").read_text()) for place in (folder, tmp_path))
    for group in (*stored["groups"], *written["groups"]):
        del group["ring_id"]  # Paddle keeps ring 0 for itself, so rings are numbered otherwise now
    assert {key: written[key] for key in stored} == stored
    assert_same(pir.load(tmp_path / "rank3.json").weights, pir.load(folder / "rank3.json").weights, 0)


@pytest.mark.parametrize("path", DATASETS, ids=lambda path: path.parent.name)
def test_a_pickled_dataset_gives_its_batches_and_puts_its_mixed_slots_back(path):
    dataset = pickle.loads(path.read_bytes())
    assert_same(next(iter(dataset)), dict(np.load(path.parent / "mixed_batch.npz")), 0)
    dataset.slots_shuffle([])
    assert_same(next(iter(dataset)), dict(np.load(path.parent / "batch.npz")), 0)


@each_release
def test_a_stored_report_still_makes_a_page_and_keeps_its_keys(folder):
    stored = json.loads((folder / "report.json").read_text())
    assert "up.weight" in CostReport(stored).html()
    written = json.loads(compile_program(folder / "step.mlir", folder / "lowered.toml").report.json())
    assert written["version"] == stored["version"]
    assert keys_within(stored) - keys_within(written) == set()
