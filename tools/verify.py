"""`pirkit-verify`: do two programs compute the same?"""

import argparse
import sys
from collections.abc import Sequence
from enum import IntEnum
from pathlib import Path

from ..dialects.collector import collector_running
from ..dialects.interface import stored_state
from ..dialects.ps.job import interface_of
from ..formats.programs import StoredProgram
from ..formats.weights.tensors import Tensors, read_tensors
from ..runtime.shards import conformed
from .command import load_definitions, run_command
from .params import read_params
from .progress import showing_progress


class Status(IntEnum):
    EQUAL = 0
    DIFFER = 1
    BAD_INPUT = 2
    NOT_DECIDED = 3


STATUS_OF = {"equal": Status.EQUAL, "differ": Status.DIFFER, "not decided": Status.NOT_DECIDED}


def _arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    statuses = "Exit status: 0 equal, 1 they differ, 2 bad input, 3 not decided."
    parser = argparse.ArgumentParser(prog="pirkit-verify", description="Compare two programs.", epilog=statuses)
    add = parser.add_argument
    add("before", metavar="BEFORE", help="a program in any format, or a model's folder")
    add("after", metavar="AFTER", help="what a rewrite made of it")
    add("--method", choices=["exact", "run"], default="exact", help="reason from the programs (default), or run them")
    add("--inputs", metavar="IN.npz", help="whole input tensors (default: seeded)")
    add("--params", metavar="FILE", action="append", help="weights for both (default: those beside each, or seeded)")
    add("--load", metavar="FILE.py", action="append", default=[], help="import ops")
    return parser.parse_args(argv)


def _given(args: argparse.Namespace, before: StoredProgram) -> tuple[Tensors | None, Tensors | None]:
    interface = interface_of(before.module)
    inputs = params = None
    if args.inputs:
        inputs = conformed(interface.inputs, read_tensors(Path(args.inputs)), "input", args.inputs)
    if args.params:
        checkpoint = read_params(args.params, before.module, args.before)
        # AFTER may read what BEFORE has folded.
        sources = {name: x for name, x in stored_state(interface.state).items() if name in checkpoint.tensors}
        params = conformed(sources | interface.state, checkpoint.given, "parameter", checkpoint.source)
    return inputs, params


def _exactly(args: argparse.Namespace, before: StoredProgram, after: StoredProgram) -> Status:
    from ..verify.exact.verifier import Verifier

    with showing_progress("verifying"):
        verdict = Verifier(before, *_given(args, before)).verdict(after)
    print(verdict, file=sys.stdout if verdict else sys.stderr)
    return STATUS_OF[verdict.outcome]


def _by_running(args: argparse.Namespace, before: StoredProgram, after: StoredProgram) -> Status:
    from ..verify.checker import CheckFailed, NotChecked, check_programs

    try:
        with collector_running(), showing_progress("running"):
            count = check_programs(before, after, *_given(args, before), name=args.after)
    except (CheckFailed, NotChecked) as error:
        print(f"pirkit-verify: {error}", file=sys.stderr)
        return Status.DIFFER if isinstance(error, CheckFailed) else Status.NOT_DECIDED
    print(f"check passed: {count} results are equal")
    return Status.EQUAL


def main(argv: Sequence[str] | None = None) -> int:
    args = _arguments(argv)
    status = Status.BAD_INPUT

    def body() -> None:
        nonlocal status
        load_definitions(args.load)
        method = _exactly if args.method == "exact" else _by_running
        status = method(args, StoredProgram(args.before), StoredProgram(args.after))

    code = run_command("pirkit-verify", body)
    return {0: status, 1: Status.BAD_INPUT}.get(code, code)
