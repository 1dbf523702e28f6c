"""The slot datasets: parsing rate beside Paddle's, and `QueueDataset`'s memory at ten times the file size."""

import multiprocessing
import os
import resource
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
from pirkit.distributed import InMemoryDataset, QueueDataset, Slot
from timing import best_in_turn

LINES, COPIES, BATCH, REPEATS, GROWTH_TARGET = 5000, 12, 512, 7, 1.1
FIXED = [Slot(f"c{n}", [-1, 1]) for n in range(26)]
RAGGED = [Slot(f"c{n}", [-1, 1], lod_level=1) for n in range(200)]
LOGS = {
    "26 small ids, 13 floats": (FIXED, 1, 10**6, "{:.4f}"),
    "26 64-bit ids, 13 long floats": (FIXED, 1, 2**64, "{!r}"),
    "26 slots of 1 to 5 ids": (RAGGED[:26], 5, 10**9, "{:.4f}"),
    "200 slots of 1 to 5 ids": (RAGGED, 5, 10**9, "{:.4f}"),
    "200 slots of 1 to 20 ids": (RAGGED, 20, 10**9, "{:.4f}"),
    "200 slots of 1 to 20 small ids": (RAGGED, 20, 10**4, "{:.4f}"),
}
DENSE = [Slot("dense", [-1, 13], "float32"), Slot("label", [-1, 1])]


def click_log(slots, longest, largest, spelling):
    random, lines = np.random.default_rng(0), []
    for _ in range(LINES * 26 // len(slots)):
        counts = random.integers(1, longest + 1, len(slots)).tolist()
        ids = iter(random.integers(1, largest, sum(counts), np.uint64).tolist())
        words = [word for count in counts for word in (count, *(next(ids) for _ in range(count)))]
        words += [13, *map(spelling.format, random.standard_normal(13).tolist()), 1, random.integers(2)]
        lines.append(" ".join(map(str, words)) + "\n")
    return "".join(lines).encode()


def cpu_seconds():
    """Paddle reads through a shell, so children count too."""
    return time.process_time() + sum(os.times()[2:4])


def load_time(make, *arguments):
    dataset = make(*arguments)
    start = cpu_seconds()
    dataset.load_into_memory()
    seconds, size = cpu_seconds() - start, dataset.get_memory_data_size()
    dataset.release_memory()
    return seconds, size


def ours(kind, slots, path):
    dataset = kind()
    dataset.init(batch_size=BATCH, use_var=slots)
    dataset.set_filelist([path])
    return dataset


def paddles(slots, path):
    import paddle

    paddle.enable_static()
    with paddle.static.program_guard(paddle.static.Program()):
        dataset = paddle.distributed.InMemoryDataset()
        dataset.init(batch_size=BATCH, use_var=[paddle.static.data(s.name, s.shape, s.dtype) for s in slots])
    for slot, description in zip(slots, dataset.proto_desc.multi_slot_desc.slots):
        description.is_dense = not slot.lod_level
    dataset.set_filelist([str(path)])
    return dataset


def streaming_peak(slots, path):
    """The most memory that this process held, in MiB."""
    samples = sum(len(batch["label"]) for batch in ours(QueueDataset, slots, path))
    return samples, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2 ** (20 if sys.platform == "darwin" else 10)


def write(path, text, copies):
    with path.open("wb") as file:
        for _ in range(copies):
            file.write(text)
    return len(text) * copies / 1e6


def main():
    with tempfile.TemporaryDirectory() as folder:
        path, log, peaks = Path(folder, "log.txt"), next(iter(LOGS.values())), []
        text = click_log(*log)
        for copies in (COPIES, 10 * COPIES):
            megabytes = write(path, text, copies)
            # A process that is spawned starts with its parent's peak.
            with multiprocessing.get_context("forkserver").Pool(1) as pool:
                samples, peak = pool.apply(streaming_peak, (log[0] + DENSE, path))
            assert samples == LINES * copies
            peaks.append(peak)
            print(f"QueueDataset on {megabytes:4.0f} MB: the process peaks at {peak:.1f} MiB")
        print(f"ten times the file takes {peaks[1] / peaks[0]:.2f} times the memory (target: at most {GROWTH_TARGET})")
        print(f"\n{'load_into_memory, MB a CPU second':34} {'Paddle':>7} {'pirkit':>7} {'ratio':>6}")
        for name, log in LOGS.items():
            megabytes, slots = write(path, click_log(*log), COPIES), log[0] + DENSE
            (own, size), (theirs, their_size) = best_in_turn(
                partial(load_time, ours, InMemoryDataset, slots, path),
                partial(load_time, paddles, slots, path),
                runs=REPEATS,
            )
            assert size == their_size
            print(f"{name:34} {megabytes / theirs:7.0f} {megabytes / own:7.0f} {theirs / own:6.2f}")
    return int(peaks[1] > GROWTH_TARGET * peaks[0])


if __name__ == "__main__":
    sys.exit(main())
