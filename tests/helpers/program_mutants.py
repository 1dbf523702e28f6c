"""Wrong programs, made by seeded edits of right ones, and what the check and the verifier say of each.

Run this file for the shares that the manual gives.
"""

import random
import sys
import warnings
from collections import Counter
from typing import NamedTuple

import numpy as np
from pirkit.analysis.cost.step import merged_steps
from pirkit.dialects import Builder, PirkitError, pd
from pirkit.dialects.define.definition import OPS
from pirkit.dialects.dist.program import mesh_of
from pirkit.dialects.interface import interface
from pirkit.dialects.ir.operation import DefinedOp
from pirkit.dialects.ir.program import main_function
from pirkit.dialects.types import is_float, meta_of_type
from pirkit.formats import parse
from pirkit.formats.mlir.text import print_mlir
from pirkit.runtime import CheckFailed, NotChecked, run
from pirkit.verify.checker import check_programs
from pirkit.verify.exact.verifier import Verifier
from pirkit.verify.widening import in_float64
from plan_cases import draw_case
from support import apply

LEARNING_RATE = 1e-5
SIBLINGS = {"add": "subtract", "subtract": "add", "multiply": "divide", "gelu": "relu", "tanh": "sigmoid"}
SIBLINGS |= {"maximum": "minimum", "sqrt": "rsqrt", "rsqrt": "sqrt", "softmax": "log_softmax", "silu": "gelu"}


def _replace(op, attributes=None, definition=None):
    call = op.call
    attributes = {**call.attributes, **call.fed(op.operands), **(attributes or {})} if definition is None else {}
    with Builder(op) as builder:
        builder.attributes = dict(op.attributes)
        builder.apply(definition or call.op, call.nest(op.operands), attributes, op.result_types)
    for old, new in zip(op.results, builder.ops[-1].results):
        old.replace_all_uses_with(new)
    op.detach()
    op.erase()


def _after(op, draw, build):
    result = draw.choice([result for result in op.results if result.first_use])
    uses = list(result.uses)
    with Builder(op.next_op, like=op):
        made = build(result).value
    for use in uses:
        use.operation.operands[use.index] = made


def lost(op, draw):
    op.results[0].replace_all_uses_with(draw.choice([x for x in op.operands if x.type == op.results[0].type]))


def doubled(op, draw):
    _after(op, draw, lambda result: op.DEFINITION(result, **op.call.attributes))


def other_group(op, draw):
    mesh = mesh_of(main_function(op.get_toplevel_object()))
    others = [mesh.along([name]) for name in mesh.names if name != "pp" and (name,) != op["over"].names]
    _replace(op, {"over": draw.choice(others)})


def other_attribute(op, draw):
    """Such as a lost weight decay, another epsilon, or the wrong dimension of a slice."""
    name, value = draw.choice([item for item in op.call.attributes.items() if type(item[1]) in (bool, int, float)])
    _replace(op, {name: not value if type(value) is bool else value + 1 if type(value) is int else value * 0.9 or 0.1})


def scaled(op, draw):
    """Such as a mean over the local count, or a gradient that is not divided by the number of merged steps."""
    _after(op, draw, lambda result: pd.scale(result, scale=draw.choice([0.0, 0.5, 2.0, 1.01])))


def swapped(op, draw):
    first, second = draw.sample(range(len(op.operands)), 2)
    op.operands[first], op.operands[second] = op.operands[second], op.operands[first]


def other_operand(op, draw):
    """Such as a stale copy, another layer's weight, or a norm that leaves one gradient out."""
    index, earlier, at = draw.randrange(len(op.operands)), [], op
    while (at := at.prev_op or at.parent_op()) is not None:
        earlier += [x for x in at.results if x.type == op.operands[index].type and not at.is_ancestor(op)]
    op.operands[index] = draw.choice([x for x in earlier if x is not op.operands[index]])


def other_op(op, draw):
    _replace(op, definition=OPS.get(f"pd_op.{SIBLINGS[op.DEFINITION.short_name]}"))


def not_written(op, draw):
    op.detach()
    op.erase()


def _is_collective(op):
    return op.name.startswith("dist.") and "over" in op.call.attributes


def _gives_floats(op):
    tensors = [meta_of_type(result.type) for result in op.results]
    return not op.DEFINITION.effect and all(tensor is None or is_float(tensor.dtype) for tensor in tensors)


EDITS = [
    (lost, _is_collective),
    (doubled, _is_collective),
    (other_group, _is_collective),
    (other_attribute, _is_collective),
    (other_operand, _is_collective),
    (lost, lambda op: op.results),
    (other_attribute, lambda op: not op.DEFINITION.effect),
    (other_attribute, lambda op: op.DEFINITION.in_place),
    (scaled, _gives_floats),
    (swapped, lambda op: len(op.operands) > 1),
    (other_operand, lambda op: op.operands),
    (other_op, lambda op: op.DEFINITION.short_name in SIBLINGS),
    (not_written, lambda op: op.DEFINITION is pd.write_back),
]


def mutants(program, draw):
    """Each is well formed, and has been through its text."""
    while True:
        copy, (edit, applies) = program.clone(), draw.choice(EDITS)
        try:
            op = draw.choice([op for op in copy.walk() if isinstance(op, DefinedOp) and applies(op)])
            name = f"{edit.__name__} {op.name}"
            edit(op, draw)
            yield name, parse(print_mlir(copy), "mutant.mlir")
        except (IndexError, ValueError, PirkitError):
            continue


def runs_differently(case, mutant):
    """The judge: three updates in float64, on the case's own data and at its own large learning rate."""
    times = merged_steps(mutant)
    wanted = run(in_float64(case.program), case.inputs, case.weights, steps=3).outputs
    try:
        got = run(in_float64(mutant), case.inputs, case.weights, steps=3 * times).outputs
    except PirkitError:
        return True
    got["loss"] = got["loss"][::times]
    first = interface(main_function(case.program)).state
    for name, value in wanted.items():
        own = got[name] if name in got else first[name.removeprefix("state/")].value_in(case.weights)
        if own.shape != value.shape or not np.allclose(own, value, rtol=0, atol=1e-5 * np.abs(value).max() + 1e-12):
            return True
    return False


def check_verdict(case, mutant):
    """On seeded inputs, at a learning rate at which the weights barely move."""
    state = interface(main_function(case.program)).state
    rates = {name: np.full(x.meta.shape, LEARNING_RATE, "float32") for name, x in state.items() if "learning" in name}
    try:
        check_programs(case.program, mutant, params=case.weights | rates)
    except CheckFailed:
        return "failed"
    except NotChecked:
        return "not checked"
    return "passed"


class Judged(NamedTuple):
    name: str
    is_wrong: bool
    check: str
    verdict: object


def judged(seed, count, with_check=True):
    case = draw_case(seed)
    verifier = Verifier(case.program, case.inputs, case.weights)
    for _, (name, mutant) in zip(range(count), mutants(apply(case.program, plan=case.plan), random.Random(seed))):
        with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
            checked = check_verdict(case, mutant) if with_check else ""
            yield Judged(name, runs_differently(case, mutant), checked, verifier.verdict(mutant))


if __name__ == "__main__":
    counts = Counter()
    for seed in range(*map(int, sys.argv[1:] or [40])):
        for found in judged(seed, 10):
            kind = "runs differently" if found.is_wrong else "runs the same"
            is_by_run = "a run shows" in found.verdict.reason
            counts.update([(kind, "all"), (kind, f"check {found.check}"), (kind, found.verdict.outcome)])
            counts[kind, "differ, by a sampled run"] += is_by_run
            if found.is_wrong == (found.check == "passed") or found.is_wrong != (found.verdict.outcome == "differ"):
                print(seed, found.name, kind, found.check, found.verdict, sep=" | ", flush=True)
    for key, count in sorted(counts.items()):
        print(*key, count, sep=": ")
