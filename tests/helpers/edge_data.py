"""The rows of `differential/` on data at the edges: ties, zeros, infinities, 0-D and empty tensors, batches of 0 and 1.

Paddle refuses many such calls, and crashes or hangs on some, so it runs in a process of its own, which serves rows
until it dies.
"""

import functools
import multiprocessing
import signal
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass

import numpy as np
from expressions import INPUTS, TABLES, Case, built, initial_state, paddles_results, saved, steps_of
from pirkit.formats import parse
from support import assert_close

_CPU_SECONDS, _WALL_SECONDS = 10, 40
_SIZED_BY_BATCH = [name for name in INPUTS if name != "v"]


def _with_floats(change):
    return {name: change(x).astype(x.dtype) if x.dtype.kind == "f" else x for name, x in INPUTS.items()}


def _scattered(x, value, share):
    chosen = np.random.default_rng(abs(x).argmax()).random(x.shape) < share
    return np.where(chosen, value, x)


def _batch_of(size, names=_SIZED_BY_BATCH):
    """Indices become 0, so that they stay within the batch."""
    cut = {name: INPUTS[name][:size] for name in names}
    return INPUTS | {name: np.zeros_like(x) if x.dtype.kind == "i" else x for name, x in cut.items()}


@dataclass(frozen=True)
class Kind:
    data: dict
    declared: str = "usual"
    """The inputs' shapes in the program: "usual", "any" for an unknown batch size, or "own" for those of the data."""


KINDS = {
    "ties": Kind(_with_floats(lambda x: np.ceil(x * 2) / 2)),
    "zeros": Kind(_with_floats(np.zeros_like)),
    "infinities": Kind(_with_floats(lambda x: _scattered(x, np.inf * np.sign(x), 0.1))),
    "0-D": Kind({name: np.asarray(x.flat[0] * (x.dtype.kind != "i")) for name, x in INPUTS.items()}, "own"),
    "empty": Kind(_batch_of(0), "own"),
    "batch of 0": Kind(_batch_of(0), "any"),
    "batch of 1": Kind(_batch_of(1), "any"),
    "stretched 1": Kind(_batch_of(1, ["y", "n", "p"]), "any"),
}


class PaddleFails(Exception):
    """Paddle raised an error, crashed or hung."""


@functools.lru_cache(maxsize=1)
def _program(row, declared, own_kind):
    """Kinds that declare the same shapes share a program."""
    dynamic = _SIZED_BY_BATCH if declared == "any" else ()
    main, startup, inputs = built(row, dynamic, KINDS[own_kind].data if own_kind else INPUTS)
    return main, saved(main), list(inputs), initial_state(startup)


def _paddles_case(row, name):
    kind = KINDS[name]
    main, text, names, state = _program(row, kind.declared, name if kind.declared == "own" else None)
    inputs = {name: kind.data[name] for name in names}
    return text, inputs, state, steps_of(row), paddles_results(main, inputs, state, steps_of(row))


def _limited(function, *arguments):
    signal.setitimer(signal.ITIMER_PROF, _CPU_SECONDS)
    signal.alarm(_WALL_SECONDS)  # its executor can also wait for ever
    try:
        return function(*arguments)
    except Exception as error:
        raise PaddleFails(f"{error!r:.300}") from None
    finally:
        signal.alarm(0)


@functools.cache
def _worker():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["paddle"])
    return ProcessPoolExecutor(1, context)


def _apart(function, *arguments):
    try:
        return _worker().submit(_limited, function, *arguments).result()
    except BrokenProcessPool:
        _worker.cache_clear()
        raise PaddleFails("it crashed or hung") from None


def _case(text, *rest):
    return Case(parse(text), None, *rest)


def edge_case(row, kind):
    return _case(*_apart(_paddles_case, row, kind))


def usual_case(row, kind):
    """In this process, for a row that Paddle is known to survive."""
    return _case(*_paddles_case(row, kind))


def expect_paddles_but_for_nans(outputs, case):
    """Where Paddle gives NaN, anything will do. Where it gives an infinity, NaN will do too."""
    outputs = {f"state/{name}": value for name, value in case.state.items()} | outputs
    for name, want in case.expected.items():
        got = outputs[name]
        if want.dtype.kind in "fc" and got.shape == want.shape:
            got = np.where(np.isnan(want) | np.isinf(want) & np.isnan(got), want, got).astype(got.dtype)
        assert_close(got, want, 3e-4, name)


@functools.cache
def known_differences():
    """For each kind, how the rows start whose results are not Paddle's."""
    found = {kind: [] for kind in KINDS}
    for line in (TABLES / "edges/differences").read_text().splitlines():
        if line and not line.startswith("#"):
            kinds, _, start = line.partition(": ")
            for kind in kinds.split(", "):
                found[kind].append(start)
    return found
