"""The datasets: batches, shares, shuffles, passes, and the processes of `pipe_command`."""

import gzip
import json
import os
import pickle
import shlex
import subprocess
import sys
import threading
import time
import tracemalloc
from types import SimpleNamespace

import numpy as np
import pirkit.distributed as dist
import pytest
from dataset_ranks import keys, mix_and_shuffle, shuffle
from pirkit import pir
from pirkit.dialects.errors import PirkitError, PirkitWarning
from pirkit.distributed import BoxPSDataset, InMemoryDataset, QueueDataset, Slot
from pirkit.distributed.datasets import reader as slot_reader
from support import in_fresh_process

SLOTS = [Slot("key", [-1, 1]), Slot("tags", [-1, 1], lod_level=1), Slot("x", [-1, 2], "float32")]
each_kind = pytest.mark.parametrize("kind", [QueueDataset, InMemoryDataset, BoxPSDataset])


def log(path, numbers):
    """Every value of a sample follows from its key."""
    path.write_text("".join(f"1 {n} {n % 3 + 1} {f'{n} ' * (n % 3 + 1)}2 {n}.5 -{n}\n" for n in numbers))
    return path


def logs(folder, *sizes):
    ends = np.cumsum([1, *sizes])
    return [log(folder / f"part-{n}", range(ends[n], ends[n + 1])) for n in range(len(sizes))]


def make(kind, files, load=True, **settings):
    dataset = kind()
    dataset.init(**{"batch_size": 4, "use_var": SLOTS} | settings)
    dataset.set_filelist(files)
    if load and kind is not QueueDataset:
        dataset.load_into_memory()
    return dataset


def owners(batches):
    """For each slot, the keys of the samples that its values came from."""
    found = {"key": [], "tags": [], "x": []}
    for batch in batches:
        tags = [row.tolist() for row in np.split(batch["tags"].ravel(), batch["tags.lod"][1:-1])]
        assert all(row == [row[0]] * (row[0] % 3 + 1) for row in tags)
        found["key"] += batch["key"].ravel().tolist()
        found["tags"] += [row[0] for row in tags]
        found["x"] += (-batch["x"][:, 1]).tolist()
    return found


def order(batches):
    found = owners(batches)
    assert found["key"] == found["tags"] == found["x"]
    return found["key"]


def upto(count):
    return list(range(1, count + 1))


@each_kind
def test_batches_run_across_files_and_can_be_changed(tmp_path, kind):
    dataset = make(kind, logs(tmp_path, 5, 0, 5))
    for batch in dataset:
        for array in batch.values():
            array[...] = 0
    assert keys(dataset) == [[1, 2, 3, 4], [5, 6, 7, 8], [9, 10]] and order(dataset) == upto(10)
    assert {name: x.dtype.name for name, x in next(iter(dataset)).items() if x.dtype != np.int64} == {"x": "float32"}
    assert list(make(kind, [])) == list(make(kind, [], thread_num=3)) == []


def test_batches_are_shaped_as_the_variables(tmp_path):
    (tmp_path / "a").write_text("4 1 2 3 4 1 0.5\n" * 2)
    variables = [SimpleNamespace(name="a", shape=(2, 2, 2), dtype=np.dtype("int64")), Slot("b", [None], np.float32)]
    (batch,) = make(QueueDataset, [tmp_path / "a"], use_var=variables)
    assert batch["a"].tolist() == [[[1, 2], [3, 4]]] * 2 and batch["b"].tolist() == [0.5, 0.5]


def test_a_programs_inputs_serve_as_variables(tmp_path):
    with pir.program_guard(pir.Program()):
        variables = [pir.data("key", [None, 1], "int64"), SLOTS[1], pir.data("x", [4, 2], "float32")]
    dataset = make(InMemoryDataset, logs(tmp_path, 6), use_var=variables)
    assert order(pickle.loads(pickle.dumps(dataset))) == upto(6)


@each_kind
@pytest.mark.parametrize("size", [0, 3, 24, 30, 35])
def test_the_shares_joined_are_one_process_on_the_whole_batch(tmp_path, kind, size):
    files = logs(tmp_path, size // 2, size - size // 2)
    dataset, whole = make(kind, files), keys(make(kind, files, batch_size=12))
    shares = [keys(pickle.loads(pickle.dumps(dataset)).batches(trainer, 3)) for trainer in range(3)]
    assert [sum((share[step] for share in shares if step < len(share)), []) for step in range(len(whole))] == whole
    assert all(map(all, shares))
    for trainer in range(3):
        assert keys(dataset.batches(trainer, 3, drop_last=True)) == shares[trainer][: size // 12]


def test_threads_give_an_order_that_timing_cannot_change(tmp_path, monkeypatch):
    monkeypatch.setattr(slot_reader, "TURN", 3)
    files = logs(tmp_path, 7, 2, 4)
    for command in ("cat", 'while read line; do echo "$line"; [ "${line#1 2 }" = "$line" ] || sleep 0.1; done'):
        settings = {"thread_num": 2, "pipe_command": command}
        assert order(make(QueueDataset, files, **settings)) == [1, 2, 3, 8, 9, 4, 5, 6, 7, 10, 11, 12, 13]
        assert order(make(InMemoryDataset, files, **settings)) == upto(13)


@each_kind
def test_threads_run_their_commands_at_once(tmp_path, kind):
    (tmp_path / "met").mkdir()
    met = shlex.quote(str(tmp_path / "met"))
    meet = f"touch {met}/$$; for _ in $(seq 600); do [ $(ls {met} | wc -l) = 2 ] && exec cat; sleep 0.05; done; false"
    assert order(make(kind, logs(tmp_path, 3, 3), thread_num=2, pipe_command=meet)) == upto(6)


@pytest.mark.parametrize("method", ["local_shuffle", "global_shuffle"])
def test_shuffles_keep_samples_whole_and_follow_the_seed(tmp_path, method):
    files, orders = logs(tmp_path, 30, 30), []
    for seed in (1, 1, 2, None, None):
        dataset = make(InMemoryDataset, files)
        getattr(dataset, method)(seed=seed)
        orders.append(order(dataset))
        shares = [order(dataset.batches(trainer, 2)) for trainer in range(2)]
        assert sorted(shares[0] + shares[1]) == upto(60) and all(min(own) <= 30 < max(own) for own in shares)
    assert orders[0] == orders[1] and len({tuple(own) for own in [*orders, upto(60)]}) == 5


def test_copies_shuffle_alike_without_a_seed(tmp_path):
    dataset = make(InMemoryDataset, logs(tmp_path, 40), load=False)
    copies = [pickle.loads(pickle.dumps(dataset)) for _ in range(2)]
    for copy in copies:
        copy.load_into_memory(is_shuffle=True)
    assert order(copies[0]) == order(copies[1]) != upto(40)


def test_slots_shuffle_moves_only_its_slots_until_the_next_call(tmp_path):
    dataset = make(InMemoryDataset, logs(tmp_path, 40))
    dataset.slots_shuffle(["tags", "x"], seed=0)
    found = owners(dataset)
    assert found["key"] == sorted(found["tags"]) == upto(40) != found["tags"] == found["x"]
    dataset.local_shuffle(seed=1)
    assert dict(zip(*list(owners(dataset).values())[:2])) == dict(zip(found["key"], found["tags"]))
    dataset.slots_shuffle(["x"], seed=0)
    found = owners(dataset)
    assert found["key"] == found["tags"] != found["x"]
    dataset.slots_shuffle([])
    assert order(dataset) == found["key"]


def test_global_shuffle_between_processes(tmp_path):
    files = logs(tmp_path, 40, 7)
    dataset = make(InMemoryDataset, [], load=False)
    dist.spawn(shuffle, (dataset, [files[:1], [], files[1:]], tmp_path), nprocs=3)
    ranks = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(3)]
    shares = [rank["shares"][0] for rank in ranks]
    assert [rank["sizes"] for rank in ranks] == [[40, 47], [0, 47], [7, 47]]
    assert sorted(sum(shares, [])) == upto(47) and list(map(len, shares)) == [16, 16, 15]
    for rank, share in zip(ranks, shares):
        assert rank["shares"][1] == share != sorted(share) and min(share) <= 40 < max(share)
        assert rank["whole"] == [4, 4, 4] and "cannot give that of trainer" in rank["error"]
    assert sorted(ranks[1]["pair"] + ranks[2]["pair"]) == sorted(shares[1] + shares[2])


ALIKE = [Slot(name, [-1, 1], lod_level=int(name[0] == "t")) for name in ("key", "tags", "user", "topics")]


def alike(path, numbers):
    """Slots of one kind are held together."""
    path.write_text("".join(f"1 {n} {n % 3 + 1} {f'{n} ' * (n % 3 + 1)}1 -{n} 2 -{n} -{n}\n" for n in numbers))
    return make(InMemoryDataset, [path], use_var=ALIKE)


def test_slots_that_are_alike_are_mixed_apart_and_put_back_in_another_process(tmp_path):
    datasets = [alike(tmp_path / "first", range(1, 21)), alike(tmp_path / "second", range(21, 41))]
    dist.spawn(mix_and_shuffle, (datasets, tmp_path), nprocs=2)
    ranks = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)]
    for rank in ranks:
        mixed, restored = rank["mixed"], rank["restored"]
        assert mixed["key"] == mixed["tags"] != mixed["user"] == mixed["topics"]
        assert list(restored.values()) == [mixed["key"]] * 4 and min(mixed["key"]) <= 20 < max(mixed["key"])
    assert sorted(ranks[0]["mixed"]["user"] + ranks[1]["mixed"]["user"]) == upto(40)


def test_keeping_one_array_of_a_batch_keeps_no_other(tmp_path):
    assert all(array.base is None for batch in alike(tmp_path / "log", upto(6)) for array in batch.values())


def test_a_shuffle_does_not_copy_the_samples(tmp_path):
    (tmp_path / "log").write_text(f"1 1 1000 {'5 ' * 1000}2 0 0\n" * 200)
    dataset = make(InMemoryDataset, [tmp_path / "log"])
    tracemalloc.start()
    dataset.local_shuffle()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 200 * 1000 * 8 / 10


def test_the_next_pass_loads_while_this_one_trains(tmp_path):
    first, second = logs(tmp_path, 3, 5)
    dataset = make(BoxPSDataset, [first])
    dataset.begin_pass()
    dataset.set_filelist([second])
    dataset.preload_into_memory()
    assert order(pickle.loads(pickle.dumps(dataset))) == order(dataset) == [1, 2, 3]
    with pytest.raises(PirkitError, match="the last pass has not ended"):
        dataset.begin_pass()
    dataset.end_pass(False)
    dataset.release_memory()
    assert dataset.get_memory_data_size() == 0
    dataset.begin_pass()
    assert order(dataset) == [4, 5, 6, 7, 8] and dataset.get_memory_data_size(fleet=dist) == 5
    assert {name: ids.tolist() for name, ids in dataset.pass_ids().items()} == dict.fromkeys(
        ["key", "tags"], [4, 5, 6, 7, 8]
    )
    with pytest.warns(PirkitWarning, match="saves no delta"):
        dataset.end_pass(True)


def test_a_preload_reports_its_error_on_waiting_and_leaves_no_samples(tmp_path):
    dataset = make(InMemoryDataset, files := logs(tmp_path, 3, 3))
    files[1].write_text("1 1\n")
    dataset.preload_into_memory(thread_num=2)
    with pytest.raises(PirkitError, match="part-1:1: slot 'tags'"):
        dataset.wait_preload_done()
    with pytest.raises(PirkitError, match="call load_into_memory"):
        iter(dataset)


def test_a_stream_holds_its_memory_flat(tmp_path, monkeypatch):
    monkeypatch.setattr(slot_reader, "CHUNK_BYTES", 1 << 14)
    text, peaks = log(tmp_path / "a", upto(1000)).read_text(), []
    for copies in (4, 40):
        (tmp_path / "a").write_text(text * copies)
        tracemalloc.start()
        assert sum(len(batch["key"]) for batch in make(QueueDataset, [tmp_path / "a"], batch_size=500)) == 1000 * copies
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.5 * peaks[0]


@pytest.mark.parametrize("command, want", [("sort -r | head -2", [5, 4]), ("yes '1 3 1 3 2 3 -3' | head -1", [3])])
def test_each_file_goes_through_the_command(tmp_path, command, want):
    assert order(make(QueueDataset, logs(tmp_path, 5) * 2, pipe_command=command)) == want * 2


@pytest.mark.parametrize("command", ["cat", "cat | cat", "gzip -dc"])
def test_gzip_files_are_unpacked_once(tmp_path, command):
    packed = gzip.compress(log(tmp_path / "a", upto(900)).read_bytes())
    (tmp_path / "a.gz").write_bytes(packed)
    assert order(make(QueueDataset, [tmp_path / "a.gz"], pipe_command=command, batch_size=900)) == upto(900)
    (tmp_path / "a.gz").write_bytes(packed[:-900])
    with pytest.raises(PirkitError, match="a.gz: .*gzip.* failed with status 1"):
        list(make(QueueDataset, [tmp_path / "a.gz"], pipe_command=command, batch_size=900))


@each_kind
@pytest.mark.parametrize(
    "command, message",
    [
        ("echo broken >&2; exit 3", "failed with status 3; its error output ends with:\nbroken"),
        ("no-such-command-here", "failed with status 127"),
        ("false | cat", "failed with status 1"),
        ("cat; printf '1 9 1'; exit 2", "failed with status 2"),
        ("echo usage; exit 2", "failed with status 2"),
        ("cat; kill -9 $$", "was ended by signal 9"),
    ],
)
def test_a_failing_command_is_reported_as_such(tmp_path, kind, command, message):
    with pytest.raises(PirkitError) as caught:
        list(make(kind, logs(tmp_path, 3), pipe_command=command))
    assert str(caught.value).startswith(f"{tmp_path}/part-0: pipe_command {command!r} {message}")


def test_a_commands_warnings_and_bad_lines_are_passed_on(tmp_path, capsys):
    assert order(make(QueueDataset, logs(tmp_path, 1), pipe_command="echo careful >&2; cat")) == [1]
    assert capsys.readouterr().err == "careful\n"
    with pytest.raises(PirkitError, match="part-0:4: slot 'key'.* in the output of pipe_command 'cat; echo done'"):
        list(make(QueueDataset, logs(tmp_path, 3), pipe_command="cat; echo done"))


def test_file_names_are_never_shell_text(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = ["a b", "$(touch made)", "`touch made`", '"; touch made; "', "it's", "-n", "*", "a\nb", "日志"]
    for key, name in enumerate(names, 1):
        log(tmp_path / name, [key])
    assert order(make(QueueDataset, names, pipe_command="cat | cat")) == upto(len(names))
    assert sorted(os.listdir()) == sorted(names)


@pytest.fixture
def lingering(tmp_path):
    """A command that never ends, with a child of its own. Both hold a FIFO open, which must be closed in the end."""
    os.mkfifo(tmp_path / "alive")
    with open(os.open(tmp_path / "alive", os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as alive:

        def have_ended():
            assert b"started" in alive.read()
            deadline = time.monotonic() + 20
            while alive.read() is None and time.monotonic() < deadline:  # a killed process needs a moment
                time.sleep(0.01)
            return alive.read() == b""

        command = f"exec 3> {shlex.quote(str(tmp_path / 'alive'))}; sleep 60 & echo started >&3; cat; wait"
        yield SimpleNamespace(command=command, have_ended=have_ended)


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("how", ["break", "raise", "close", "bad line"])
def test_no_process_or_thread_is_left_when_iteration_stops_early(tmp_path, lingering, threads, how):
    files, before = logs(tmp_path, 1100, 1100), set(threading.enumerate())
    dataset = make(QueueDataset, files, pipe_command=lingering.command, thread_num=threads)
    if how == "close":
        batches = iter(dataset)
        next(batches)
        batches.close()
    elif how == "break":
        for _ in dataset:
            break
    else:
        if how == "bad line":
            files[0].write_text("bad\n")
        with pytest.raises(KeyError if how == "raise" else PirkitError):
            for batch in dataset:
                batch["missing"]
    assert set(threading.enumerate()) <= before
    assert lingering.have_ended()


def test_no_process_is_left_at_exit(tmp_path, lingering):
    dataset = make(QueueDataset, logs(tmp_path, 9), pipe_command=lingering.command)
    script = "import pickle, sys; batches = iter(pickle.load(sys.stdin.buffer)); next(batches)"
    done = subprocess.run([sys.executable, "-c", script], input=pickle.dumps(dataset), capture_output=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, b"")
    assert lingering.have_ended()


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda d: d.init(batch_size=0), "batch_size must be a whole number of at least 1, not 0"),
        (lambda d: d.init(batchsize=2), "no setting 'batchsize'; did you mean 'batch_size'"),
        (lambda d: d.init(pipe_command=["cat"]), "as one string"),
        (lambda d: d.init(use_var=["key"]), "a name, a shape and a dtype, not 'key'"),
        (lambda d: d.init(use_var=SLOTS[0]), "must be a list"),
        (lambda d: d.init(use_var=SLOTS * 2), "names 'key' twice"),
        (lambda d: d.init(use_var=[Slot("a", [-1, 1], "int32")]), "'a' is int32, but a slot is int64 or float32"),
        (lambda d: d.init(use_var=[Slot("a", [-1, -1])]), "lod_level=1"),
        (lambda d: d.update_settings(merge_size=2), "merge_size is not supported"),
        (lambda d: (d.init(), d.load_into_memory()), "has no slots"),
        (lambda d: d.set_filelist("a.txt"), "takes a list of file names"),
        (lambda d: (d.set_filelist(["absent"]), d.preload_into_memory()), "absent: cannot read it: No such file"),
        (lambda d: (d.set_filelist(["."]), d.load_into_memory()), "cannot read it: Is a directory"),
        (lambda d: (d.set_filelist(["hdfs:/a"]), d.load_into_memory()), "local files only"),
        (lambda d: (d.release_memory(), d.local_shuffle()), "call load_into_memory"),
        (lambda d: (d.update_settings(use_var=SLOTS[:1]), iter(d)), "call load_into_memory"),
        (lambda d: d.batches(2, 2), "no trainer 2 among 2"),
        (lambda d: d.slots_shuffle(["tag"]), "no slot 'tag'; did you mean 'tags'"),
        (lambda d: d.end_pass(False), "no pass has begun"),
        (lambda d: d.set_date("20251301"), "YYYYMMDD"),
    ],
)
def test_misuse_is_refused(tmp_path, call, message):
    with pytest.raises(PirkitError, match=message):
        call(make(BoxPSDataset, logs(tmp_path, 3)))


def compare_with_paddle(folder):
    import paddle

    paddle.enable_static()
    text = "2 0 18446744073709551615 1 1e-8 2 0 1 2 0 1e-7\n2 -3 9007199254740993 1 -0.155728638 1 0 1 1e-6\n"
    (folder / "a").write_text(text + "2 5 6 1 inf 3 5 0 6 3 -0.0 2 1.5e-6\n")
    (folder / "b.gz").write_bytes(gzip.compress(text.encode()))
    files = [str(folder / "a"), str(folder / "b.gz")]
    ragged = [Slot("tags", [-1, 1], "int64", 1), Slot("weights", [-1, 1], "float32", 1)]
    fixed = [paddle.static.data("ids", [-1, 1, 2], "int64"), paddle.static.data("x", [-1], "float32")]
    declared = fixed + [paddle.static.data(slot.name, slot.shape, slot.dtype) for slot in ragged]
    for kind in (QueueDataset, InMemoryDataset):
        theirs = getattr(paddle.distributed, kind.__name__)()
        theirs.init(batch_size=2, use_var=declared, pipe_command="sort")
        for slot in theirs.proto_desc.multi_slot_desc.slots[2:]:
            slot.is_dense = False  # as lod_level=1 does in the old IR
        theirs.set_filelist(files)
        if kind is InMemoryDataset:
            theirs.load_into_memory()
        loader = paddle.base.reader.DataLoader.from_dataset(theirs, [paddle.CPUPlace()], drop_last=False)
        ours = make(kind, files, batch_size=2, use_var=fixed + ragged, pipe_command="sort")
        for batch, (tensors,) in zip(ours, loader, strict=True):
            want = {name: np.array(tensor) for name, tensor in tensors.items()}
            want |= {f"{slot.name}.lod": np.array(tensors[slot.name].lod()[0]) for slot in ragged}
            assert batch.keys() == want.keys()
            for name in want:
                np.testing.assert_array_equal(batch[name], want[name], err_msg=name, strict=True)


def test_batches_equal_paddles(tmp_path):
    in_fresh_process(compare_with_paddle, tmp_path)
