"""Predicted against published step times: the tables of docs/prediction.md. It compiles every run, in ten minutes."""

import gc
import itertools
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from gpt import plan, training_step
from pirkit.analysis.cost.cluster import Constants
from pirkit.analysis.cost.prediction import Workload
from pirkit.analysis.cost.program import ProgramCost
from pirkit.dialects.ir.program import main_function
from pirkit.formats import Plan
from pirkit.formats.cluster import load_cluster
from pirkit.formats.programs import module_of
from pirkit.tools.compiling import Compilation
from published import RUNS, Run

FITTED = ("products", "memory", "links")
SHARES = np.arange(40, 96) / 100
"""What a constant may be. Nothing reaches its peak."""


class Result(NamedTuple):
    run: Run
    seconds: float
    gib: float
    fits: bool
    slopes: list[float]
    """How the seconds grow with the inverse of each fitted constant. They are linear in it, but for overlap."""


def inverses(constants):
    return np.array([1 / getattr(constants, name) for name in FITTED])


def result_of(run):
    program = training_step(run)
    Compilation(program, Plan.of(plan(run)), None, is_reported=False).run()
    workload, cluster = Workload(ProgramCost(main_function(module_of(program)))), load_cluster(run.cluster)
    prediction = workload.on(cluster)
    slopes = []
    for name in FITTED if run.seconds else ():
        slower = replace(cluster.constants, **{name: 1 / (1 / getattr(cluster.constants, name) + 0.01)})
        slopes.append((workload.on(replace(cluster, constants=slower)).step_seconds - prediction.step_seconds) / 0.01)
    return Result(run, prediction.step_seconds, prediction.device_bytes / 2**30, prediction.fits, slopes)


def show_runs(results):
    print("| Source | Model | GPUs | dp, tp, pp | Recompute | Published, s | Predicted, s | Error | Predicted GiB |")
    print("|---|---|--:|---|---|--:|--:|--:|--:|")
    for run, seconds, gib, fits, _ in results:
        devices = f"{run.devices:,} {run.device.partition('-')[0]}"
        layout = f"{run.source} | {run.model.name} | {devices} | {run.dp}, {run.tp}, {run.pp} | {run.recompute}"
        time = (
            f"{run.seconds:.2f} | {seconds:.2f} | {seconds / run.seconds - 1:+.1%}" if run.seconds else "too large | |"
        )
        print(f"| {layout} | {time} | {gib:.1f}{'' if fits else ', does not fit'} |")


def show_fits(timed):
    """The constants that fit each source best, by least squares, and their mean errors on every source."""
    published = np.array([result.run.seconds for result in timed])
    predicted = np.array([result.seconds for result in timed])
    slopes = np.array([result.slopes for result in timed])
    sources = np.array([result.run.source for result in timed])
    names = list(dict.fromkeys(sources))
    candidates = np.array(list(itertools.product(SHARES, repeat=len(FITTED))))
    shipped = inverses(Constants())

    def errors(shares):
        return (predicted + (1 / shares - shipped) @ slopes.T) / published - 1

    def show(title, shares):
        means = [f"{abs(errors(shares)[sources == name]).mean():.1%}" for name in names]
        cells = [title, *(f"{share:.2f}" for share in shares), *means, f"{abs(errors(shares)).max():.1%}"]
        print(f"| {' | '.join(cells)} |")

    print(f"| Constants | {' | '.join([*(f'`{name}`' for name in FITTED), *names])} | Worst run |")
    print("|---|" + "--:|" * (len(FITTED) + len(names) + 1))
    show("pirkit's", 1 / shipped)
    squares = errors(candidates) ** 2
    show("Fitted on all", candidates[squares.sum(axis=1).argmin()])
    for name in names:
        show(f"Fitted on {name} alone", candidates[squares[:, sources == name].sum(axis=1).argmin()])


if __name__ == "__main__":
    gc.disable()
    results = []
    for run in RUNS:
        results.append(result_of(run))
        gc.collect()
    show_runs(results)
    print()
    show_fits([result for result in results if result.run.seconds])
