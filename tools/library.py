"""The main job as one call."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar, overload

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from ..dialects.collector import collector_paused
from ..dialects.errors import PirkitError
from ..dialects.ir.program import copy_of
from ..dialects.verification import verify as verify_form
from ..formats.cluster import ClusterLike, load_cluster
from ..formats.plan import Plan, load_plan
from ..formats.programs import StoredProgram, module_of, open_program
from ..formats.weights.tensors import read_tensors, read_weights
from ..passes.registry import parse_passes
from .compiling import Compilation, report_on
from .report.document import CostReport

if TYPE_CHECKING:
    from ..pir import Program

PathLike = str | os.PathLike[str]
_P = TypeVar("_P")
_Plan = Plan | Mapping[str, Any] | PathLike | None
_Passes = str | Sequence[ModulePass] | None
_Inputs = Mapping[str, np.ndarray | tuple[int, ...]] | PathLike | None
_Params = Mapping[str, np.ndarray] | PathLike | None


class Compiled(NamedTuple, Generic[_P]):
    """What `compile_program` gives: the new `program`, and its `report`."""

    program: _P
    report: CostReport


def _plan(plan: _Plan) -> Plan:
    if isinstance(plan, str | os.PathLike):
        return load_plan(plan)
    if not isinstance(plan, Plan | Mapping | None):
        raise PirkitError(f"a plan is a Plan, a dict of its sections or a path, not a {type(plan).__name__}")
    return plan if isinstance(plan, Plan) else Plan.of(plan or {})


def _passes(passes: _Passes) -> Sequence[ModulePass] | None:
    if isinstance(passes, str):
        return parse_passes(passes)
    if not (passes is None or (isinstance(passes, Sequence) and all(isinstance(p, ModulePass) for p in passes))):
        raise PirkitError('passes are a pipeline such as "fuse,dce", or a list of pass objects')
    return passes


def _shape(name: str, given: Any) -> tuple[int, ...]:
    if not isinstance(given, tuple):
        return np.shape(given)
    if not all(isinstance(size, int | np.integer) and size >= 0 for size in given):
        raise PirkitError(f"inputs: {given!r}, for {name!r}, is not a shape")
    return tuple(map(int, given))


def _copy(opened: Any, is_callers: bool) -> Any:
    """What the passes may rewrite: a `Program` for a `Program`, and otherwise a module."""
    if isinstance(opened, StoredProgram):
        return copy_of(opened.module) if is_callers else opened.module
    return copy_of(opened) if isinstance(opened, ModuleOp) else opened.clone()


@overload
def compile_program(
    program: ModuleOp | PathLike,
    plan: _Plan = None,
    *,
    passes: _Passes = None,
    inputs: _Inputs = None,
    params: _Params = None,
    check: bool = False,
    verify: bool = False,
    cluster: ClusterLike | None = None,
) -> Compiled[ModuleOp]: ...
@overload
def compile_program(
    program: Program,
    plan: _Plan = None,
    *,
    passes: _Passes = None,
    inputs: _Inputs = None,
    params: _Params = None,
    check: bool = False,
    verify: bool = False,
    cluster: ClusterLike | None = None,
) -> Compiled[Program]: ...
@collector_paused()
def compile_program(
    program: Any,
    plan: _Plan = None,
    *,
    passes: _Passes = None,
    inputs: _Inputs = None,
    params: _Params = None,
    check: bool = False,
    verify: bool = False,
    cluster: ClusterLike | None = None,
) -> Compiled[Any]:
    """Do to a copy of a program what `pirkit-opt` does, and give it with a report of what it costs.

    program  a `pir.Program`, which gives a `Program`; or an xDSL module or a path, which give a module
    plan     a `Plan`, a dict of its sections, or its file
    passes   run these in place of the plan's, which then only annotates
    inputs   arrays by name, or an `.npz`, for dynamic sizes and the check; the report needs only shapes, as tuples
    params   weights for the check, or their file; by default the program's own, or else seeded ones
    check    run the program after each pass, and raise `CheckFailed` or `NotChecked` unless its results are equal
    verify   show after each pass, without running, that the program is equal; or raise `NotEqual`
    cluster  a cluster's file, or a dict of its table; the report then predicts the step's time, and whether it fits
    """
    plan, passes = _plan(plan), _passes(passes)
    cluster = None if cluster is None else load_cluster(cluster)
    if cluster:
        cluster.expect_room_for(plan.mesh)
    source = os.fspath(inputs) if isinstance(inputs, str | os.PathLike) else "inputs"
    given: Any = read_tensors(Path(inputs)) if isinstance(inputs, str | os.PathLike) else inputs
    if not isinstance(given, Mapping | None) or not isinstance(params, Mapping | str | os.PathLike | None):
        raise PirkitError("params and inputs are a dict of arrays by name, or a file")
    shapes = None if given is None else {name: _shape(name, value) for name, value in given.items()}
    if check and given and any(isinstance(value, tuple) for value in given.values()):
        raise PirkitError("inputs: the check needs arrays, not only their shapes")
    opened = open_program(program)
    copy = _copy(opened, is_callers=opened is program)
    module = module_of(copy)
    if isinstance(params, str | os.PathLike):
        params = read_weights(Path(params), module)
    elif check and params is None and isinstance(opened, StoredProgram):
        params = opened.weights or None
    compilation = Compilation(copy, plan, passes, is_reported=True)
    verify_form(module)  # only now: its annotations may name axes of the plan's mesh
    if check:
        compilation.check_with(given, params)
    if verify:
        compilation.verify_each()
    compilation.run()
    return Compiled(copy, report_on([compilation], shapes, source, cluster=cluster))
