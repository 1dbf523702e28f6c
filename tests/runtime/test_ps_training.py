"""Training a job: its modes, tables, datasets, checkpoints and failures."""

import json
import re
import runpy
from pathlib import Path

import numpy as np
import pytest
from pirkit import pir
from pirkit.dialects import PirkitError, PirkitWarning
from pirkit.distributed import (
    CountFilterEntry,
    ProbabilityEntry,
    QueueDataset,
    ShowClickEntry,
    Slot,
    load_checkpoint,
    train_from_dataset,
)
from pirkit.formats import parse
from pirkit.formats.mlir.text import print_mlir
from pirkit.passes import new_pass
from pirkit.pir import optimizer
from pirkit.runtime import Checker, NotChecked, run
from ps_models import ROWS, WIDTH, click_model, clicks, in_one_process, job, slow, write_slots
from support import ROOT, assert_close, assert_same, count

BATCHES = [clicks(6, seed) for seed in range(6)]
sweep = pytest.mark.sweep


def adam(**options):
    return lambda: optimizer.Adam(0.05, epsilon=1e-4, **options)


def train(model, batches=BATCHES, settings=None, **options):
    return train_from_dataset(job(model, **settings or {}), batches, model.weights, **options)


def dataset_of(folder, samples, batch_size, **settings):
    dataset = QueueDataset()
    slots = [Slot(name, [-1, x.shape[1]], x.dtype.name) for name, x in samples.items()]
    dataset.init(batch_size=batch_size, use_var=slots, **settings)
    dataset.set_filelist([write_slots(folder / "clicks.txt", samples)])
    return dataset


def cut(samples, *ends):
    return [{name: x[start:end] for name, x in samples.items()} for start, end in zip((0, *ends), ends)]


@pytest.mark.parametrize(
    "settings",
    [
        {"mode": "async"},
        {"mode": "half_async", "staleness": 2},
        {"mode": "geo", "geo_steps": 3},
        *slow(
            {"mode": "async", "passes": {"add_rpc_global_flags_pass": {"max_merge_var_num": 3, "send_queue_size": 3}}},
            {"mode": "async", "devices": {"up.*": "gpu:0"}},
            {"mode": "async", "use_ps_gpu": True},
        ),
    ],
)
def test_the_other_modes_learn_and_repeat_from_a_seed(settings):
    clip = None if "use_ps_gpu" in settings else optimizer.ClipGradByGlobalNorm(1.0)
    model = click_model(adam(grad_clip=clip), batch=7)
    trained = job(model, **settings)
    first, again, other = (run(trained, clicks(7), model.weights, steps=12, seed=seed).outputs for seed in (0, 0, 1))
    assert first["loss"][-3:].mean() < 0.5 * first["loss"][0]
    assert_same(first, again, 0)
    assert not np.array_equal(first["state/table"], other["state/table"])


@pytest.mark.parametrize("mode", ["async", "geo"])
@pytest.mark.parametrize("make_optimizer", [lambda: optimizer.SGD(0.1), lambda: optimizer.Adagrad(0.1, epsilon=1e-3)])
def test_one_trainer_equals_local_training(mode, make_optimizer):
    model = click_model(make_optimizer)
    result, (losses, state) = (
        train(model, settings={"mode": mode, "trainers": 1, "geo_steps": 4}),
        in_one_process(model, BATCHES),
    )
    assert_close(result.history["loss"], losses, 1e-4)
    assert_same(result.state, state, 1e-4)


def test_a_trainer_that_waits_for_no_other_takes_the_mean_over_its_own_samples():
    model = click_model(batch=7)
    shares = [in_one_process(click_model(), [share]) for share in cut(clicks(7), 4, 7)]
    result = train(model, [clicks(7)], {"mode": "half_async"})
    assert_close(result.history["loss"], (shares[0][0] + shares[1][0]) / 2)
    assert_same(result.state, {name: (x + shares[1][1][name]) / 2 for name, x in shares[0][1].items()})


def test_trainers_that_keep_dense_parameters_outside_sync_average_them():
    model = click_model()
    halves = [in_one_process(model, [half])[1] for half in cut(BATCHES[0], 3, 6)]
    trained = job(model, mode="half_async", use_ps_gpu=True)
    assert count(trained, "dist.all_reduce") == 4
    want = {name: (x + halves[1][name]) / 2 for name, x in halves[0].items()}
    assert_same(run(trained, BATCHES[0], model.weights).state, want)


def test_geo_adds_each_delta_over_the_number_of_trainers():
    model, (batch, *_) = click_model(), BATCHES
    halves = [in_one_process(model, [half] * 3)[1] for half in cut(batch, 3, 6)]
    result = train(model, [batch] * 3, {"mode": "geo", "geo_steps": 100}, seed=1)
    assert_same(result.state, {name: (x + halves[1][name]) / 2 for name, x in halves[0].items()})


def test_only_the_distinct_rows_travel_and_the_tables_height_costs_nothing():
    batch, seen = clicks(6), []
    for rows in (ROWS, 100 * ROWS):
        ranks = train(click_model(adam(lazy_mode=True), rows=rows), [batch], {"trainers": 1, "servers": 1}).ranks
        seen.append(
            [[x["bytes"] for x in rank["collectives"]] + [rank["peak_bytes"] - rank["state_bytes"]] for rank in ranks]
        )
    distinct = len({*batch["ids"].flat, *batch["more"][batch["more"] > 0]})
    dense = 4 * (WIDTH * 5 + 5 + 5 + 1)
    assert seen[0] == seen[1]
    assert seen[0][0][:-1] == [0, dense, 8 * distinct, 4 * WIDTH * distinct, dense + (8 + 4 * WIDTH) * distinct]


@pytest.mark.parametrize(
    ("lazy_mode", "tables", "moves"), [(False, {}, True), (True, {}, False), (False, {"*": {"lazy": True}}, False)]
)
def test_a_lazy_optimizer_leaves_the_rows_that_a_batch_does_not_use(lazy_mode, tables, moves):
    model, (first, second, *_) = click_model(adam(lazy_mode=lazy_mode)), BATCHES
    before, after = (train(model, batches, {"tables": tables}).state["table"] for batches in ([first], [first, second]))
    idle = sorted(set(first["ids"].flat) - set(second["ids"].flat) - {0, 1, 2, 3})
    assert (before[idle] != after[idle]).all() == moves and (before[idle] == after[idle]).all() != moves


def test_the_checker_does_not_pass_a_lazy_table_whose_other_rows_would_move():
    model = click_model(adam(lazy_mode=True))
    moving = model.weights | {"table_moment1_0": np.ones((ROWS, WIDTH), "float32")}
    with pytest.raises(NotChecked, match="'table' is updated only in the rows of a batch"):
        Checker(model, clicks(4), moving).check_pass(new_pass("add_optimizer_pass"), job(model))


@pytest.mark.parametrize("make_optimizer", [adam(), lambda: optimizer.Adagrad(0.1, initial_accumulator_value=0.5)])
def test_rows_that_are_made_on_first_use_learn_as_those_of_a_fixed_table(make_optimizer):
    model = click_model(make_optimizer)
    got, (_, want) = (
        train(model, BATCHES[:2], {"tables": {"table": {"on_first_use": True}}}).state,
        in_one_process(model, BATCHES[:2]),
    )
    used = sorted({id for batch in BATCHES[:2] for id in (*batch["ids"].flat, *batch["more"][batch["more"] > 0])})
    assert got["table@IDS"].tolist() == used and len(used) < ROWS
    for name, value in want.items():
        assert_close(got[name], value[used] if len(value) == ROWS else value, 1e-4)


def test_a_table_that_grows_may_be_declared_larger_than_any_memory():
    model = click_model(adam(lazy_mode=True))
    huge = parse(re.sub(rf"(?<=[\[<]){ROWS}(?=[,x])", str(10**12), print_mlir(model.module)))
    del model.weights["table"]
    trained = job(huge, tables={"table": {"on_first_use": True}})
    assert run(trained, batch_of([10**11, 3, 3] * 2), model.weights).state["table_moment1_0"].shape == (2, WIDTH)


def batch_of(ids, label=1.0):
    ids = np.reshape(ids, (-1, 3))
    return {"ids": ids, "more": np.zeros((len(ids), 2), "int64"), "label": np.full((len(ids), 1), label, "float32")}


def with_entry(entry, batches, **settings):
    return train(click_model(), batches, {"tables": {"table": {"entry": entry}}, **settings}).state


def test_a_count_filter_admits_an_id_at_its_kth_sighting():
    far = 2**62 + 1
    state = with_entry(CountFilterEntry(3), [batch_of([far, far, -7, 5, 5, 5]), batch_of([far, -7, 9, 5, 5, 5])])
    assert state["table@IDS"].tolist() == [5, far]
    assert dict(zip(state["table@WAITING_IDS"], state["table@WAITING_SEEN"])) == {-7: 2, 9: 1}
    assert (state["table"][0] != click_model().weights["table"][5]).all() and (np.abs(state["table"][1]) <= 0.01).all()


def test_a_probability_admits_that_share_of_new_ids_whatever_the_servers():
    first, second = (with_entry(ProbabilityEntry(0.3), [batch_of(np.arange(3000))], servers=n) for n in (1, 3))
    assert 800 < len(first["table@IDS"]) < 1000
    assert_same(first, second)


@pytest.mark.parametrize("mode", ["sync", "geo"])
def test_shows_and_clicks_are_counted_for_each_id(mode):
    with pir.program_guard(model := click_model()):
        pir.data("show", [-1, 1], "int64")
    batch = batch_of([1, 1, 2, 2, 3, 4]) | {"label": np.float32([[1], [0]]), "show": np.array([[2], [5]])}
    state = train(
        model, [batch] * 2, {"mode": mode, "tables": {"table": {"entry": ShowClickEntry("show", "label")}}}
    ).state
    assert (state["table@SHOW"].tolist(), state["table@CLICK"].tolist()) == ([8, 14, 10, 10], [4, 2, 0, 0])


def test_entries_have_paddles_text_and_refuse_what_paddle_refuses():
    texts = [entry._to_attr() for entry in (ProbabilityEntry(0.1), CountFilterEntry(0), ShowClickEntry("s", "c"))]
    assert texts == ["probability_entry:0.1", "count_filter_entry:0", "show_click_entry:s:c"]
    for entry, *arguments in [
        (ProbabilityEntry, 1.0),
        (ProbabilityEntry, "0.5"),
        (CountFilterEntry, -1),
        (ShowClickEntry, "s", 1),
    ]:
        with pytest.raises(ValueError, match="must be"):
            entry(*arguments)


@pytest.mark.parametrize("id", [ROWS, -1])
def test_an_id_outside_a_fixed_table(id):
    with pytest.raises(PirkitError, match=f"trainer 1 .*id {id} is outside the table 'table', which has {ROWS} rows"):
        train(click_model(), [batch_of([1, 2, 3, 4, 5, id])])


@pytest.mark.parametrize("settings", [{}, {"mode": "fl", "devices": {"head.*": "gpu:1"}}])
def test_a_dataset_with_a_short_last_round_equals_one_process(tmp_path, settings):
    model, samples, seen = click_model(adam()), clicks(19), []
    dataset = dataset_of(tmp_path, samples, 4)
    result = train(
        model, dataset, settings, epochs=2, progress=lambda step, fetches: seen.append((step, fetches["loss"]))
    )
    losses, state = in_one_process(model, cut(samples, 8, 16, 19) * 2)
    assert_close(result.history["loss"], losses, 1e-4)
    assert_same(result.state, state, 1e-4)
    assert seen == list(zip(range(1, 7), result.history["loss"].tolist())) and result.samples_left_out == 0


def test_a_static_batch_leaves_out_what_does_not_fill_it_and_says_so(tmp_path):
    model, samples = click_model(batch=8), clicks(22)
    with pytest.warns(PirkitWarning, match="6 samples"):
        result = train(model, dataset_of(tmp_path, samples, 4))
    assert_same(result.state, in_one_process(model, cut(samples, 8, 16))[1])
    with pytest.raises(PirkitError, match="5 samples, too few"):
        train(model, dataset_of(tmp_path, clicks(5), 4))


@pytest.mark.parametrize("mode", ["async", "half_async", "geo"])
def test_trainers_may_have_unequal_shares(tmp_path, mode):
    settings = {"mode": mode, "trainers": 3, "tables": {"table": {"on_first_use": True}}}
    result = train(click_model(), dataset_of(tmp_path, samples := clicks(14), 4), settings)
    assert result.steps == 2 and result.state["table@SHOW"].sum() == samples["ids"].size + (samples["more"] > 0).sum()


@pytest.mark.parametrize("tables", [*slow({}), {"table": {"entry": "count_filter_entry:2"}}])
@pytest.mark.parametrize("use_ps_gpu", [False, *slow(True)])
def test_a_checkpoint_resumes_on_another_number_of_servers(tmp_path, tables, use_ps_gpu):
    model, settings = click_model(adam()), {"tables": tables, "use_ps_gpu": use_ps_gpu}
    if tables:
        del model.weights["table"]  # so that new rows are drawn
    first = train(model, BATCHES[:3], settings, checkpoint=tmp_path, save_every=2)
    assert len(list(tmp_path.iterdir())) == 2
    assert_same({name: load_checkpoint(tmp_path)[name] for name in first.state}, first.state, 0)
    later, want = job(model, **settings, servers=3), train(model, BATCHES, settings).state
    assert_same(train_from_dataset(later, BATCHES[3:], load_checkpoint(tmp_path)).state, want)
    resumed = train_from_dataset(later, BATCHES[3:], resume=tmp_path, checkpoint=tmp_path)
    assert_same(resumed.state, want)
    assert resumed.steps == json.loads((tmp_path / "checkpoint.json").read_text())["step"] == 6


def test_a_server_that_fails_while_it_saves_leaves_the_last_checkpoint_whole(tmp_path, monkeypatch):
    model, store = click_model(adam()), Path.write_bytes

    def filling_up(path, data):
        if "server-1.npz" in path.name and path.parent.name.startswith("step-4"):
            store(path, data[:100])
            raise OSError(28, "No space left on device")
        store(path, data)

    monkeypatch.setattr(Path, "write_bytes", filling_up)
    with pytest.raises(PirkitError, match="server 1 .*server-1.npz: cannot write it: No space"):
        train(model, checkpoint=tmp_path, save_every=2)
    want = in_one_process(model, BATCHES[:2])[1]
    assert_same({name: load_checkpoint(tmp_path)[name] for name in want}, want, 1e-4)


def test_damaged_and_foreign_checkpoints(tmp_path):
    with pytest.raises(PirkitError, match="there is no checkpoint here"):
        load_checkpoint(tmp_path)
    train(click_model(), BATCHES[:1], checkpoint=tmp_path)
    with pytest.raises(PirkitError, match="saved rows of 'table' are not the 50"):
        train(click_model(rows=50), resume=tmp_path)
    with pytest.raises(PirkitError, match="it has no 'head.bias_beta1_pow_acc_0', which the job trains"):
        train(click_model(adam()), resume=tmp_path)
    manifest, share = tmp_path / "checkpoint.json", next(tmp_path.glob("*/server-1.npz"))
    share.write_bytes(share.read_bytes()[:200])
    with pytest.raises(PirkitError, match="server-1.npz"):
        load_checkpoint(tmp_path)
    sound = json.loads(manifest.read_text())
    for change, cause in [({"version": 2}, "version 2"), ({"folder": "../x"}, "wrong value"), ({"tables": 1}, "not a")]:
        manifest.write_text(json.dumps(sound | change))
        with pytest.raises(PirkitError, match=f"checkpoint.json: .*{cause}"):
            load_checkpoint(tmp_path)


@pytest.mark.parametrize("engine", ["sim", *slow("mpi")])
def test_a_job_whose_ranks_wait_for_each_other_is_a_deadlock(engine):
    model = click_model()
    text = print_mlir(job(model, trainers=1, servers=1)).replace("ps.send_barrier()", "ps.send_barrier(staleness = -1)")
    with pytest.raises(PirkitError, match="deadlock:\n  rank 0 waits at .*ps.recv\n  rank 1 waits at .*for a message"):
        train_from_dataset(parse(text), BATCHES, model.weights, engine=engine)


@sweep
def test_mpi_gives_the_simulators_results_with_progress_and_a_checkpoint(tmp_path):
    model, seen = click_model(adam(grad_clip=optimizer.ClipGradByGlobalNorm(0.1))), []
    dataset = dataset_of(tmp_path, clicks(19), 4)
    got = train(model, dataset, engine="mpi", checkpoint=tmp_path / "saved", progress=lambda step, _: seen.append(step))
    want = train(model, dataset)
    assert_same(got.state | got.history, want.state | want.history, 0)
    assert seen == [1, 2, 3] and np.array_equal(load_checkpoint(tmp_path / "saved")["table"], want.state["table"])


@sweep
@pytest.mark.parametrize(
    "settings", [{"mode": "async"}, {"mode": "geo"}, {"mode": "half_async", "devices": {"up.*": "gpu"}}]
)
def test_the_other_modes_learn_on_mpi(settings):
    loss = train(click_model(adam()), [clicks(8)] * 40, settings, engine="mpi").history["loss"]
    assert loss[-5:].mean() < 0.5 * loss[0]


DYING = """
import os, signal
from pirkit.runtime.ps import checkpoints, trainer

def dying(function, is_due):
    def call(*arguments):
        if is_due(*arguments):
            os.kill(os.getpid(), signal.SIGKILL)
        return function(*arguments)
    return call
"""
DEATHS = {
    "server 0": "checkpoints.commit = dying(checkpoints.commit, lambda root, folder, step, *_: step == 4)",
    "trainer 0": "trainer.Trainer._step = dying(trainer.Trainer._step, lambda self, _: self.steps == 3)",
}


@pytest.mark.parametrize("victim", ["server 0", *slow("trainer 0")])
def test_a_dead_rank_ends_the_job_and_the_last_checkpoint_stays_whole(tmp_path, victim):
    (fault := tmp_path / "fault.py").write_text(DYING + DEATHS[victim])
    model, saving = click_model(), {"checkpoint": tmp_path / "saved", "save_every": 2}
    with pytest.raises(PirkitError, match=f"^{victim} "):
        train(model, settings={"trainers": 1, "servers": 1}, engine="mpi", load=[str(fault)], **saving)
    assert_close(load_checkpoint(tmp_path / "saved")["table"], in_one_process(model, BATCHES[:2])[1]["table"])


def test_a_failing_dataset_ends_the_job_with_its_error(tmp_path):
    with pytest.raises(PirkitError, match="trainer .*pipe_command"):
        train(click_model(), dataset_of(tmp_path, clicks(8), 4, pipe_command="exit 3"))


def test_the_example_reports_a_falling_loss(capsys):
    runpy.run_path(str(ROOT / "examples/click_through.py"))["main"]()
    output = capsys.readouterr()
    first, last = map(float, re.search(r"fell from (\S+) to (\S+)", output.out).groups())
    assert last < 0.75 * first and "step 1  loss" in output.err
