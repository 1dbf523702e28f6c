"""Writing the whole job of the 70B example for 1,024 ranks, against compiling it. CPU seconds, in one process."""

import sys
import tempfile
import time
import warnings
from pathlib import Path

from pirkit.dialects.collector import collector_paused
from pirkit.formats import Plan
from pirkit.formats.paddle.job.folder import job_files, write_folder
from pirkit.passes import apply_plan

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "examples"))

from plan_llama_70b import PLAN, training_step


def main(target="gpu"):
    program = training_step()
    with collector_paused(), tempfile.TemporaryDirectory() as name, warnings.catch_warnings(action="ignore"):
        start = time.process_time()
        apply_plan(program, Plan.of(PLAN))
        middle, folder = time.process_time(), Path(name, "job")
        export = job_files(program.module, folder, None, target)
        write_folder(folder, export.files)
        end = time.process_time()
        size = sum(path.stat().st_size for path in export.files)
    compiling, writing = middle - start, end - middle
    print(f"compiling {compiling:.2f} s, writing {writing:.2f} s: {writing / compiling:.2f} times as long")
    print(f"{len(export.files)} files, {size / 1e6:.1f} MB", *export.notes, sep="\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
