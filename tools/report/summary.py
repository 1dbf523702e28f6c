"""The report's data: what the JSON holds, and the page shows."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue

from ...analysis.cost.cluster import Cluster
from ...analysis.cost.pipeline import CURVE_POINTS, thinned
from ...analysis.cost.prediction import Workload
from ...analysis.cost.program import ProgramCost, RankCost
from ...analysis.cost.sizes import bytes_of
from ...analysis.cost.timeline import balanced_durations, play
from ...analysis.shapes.shards import Shape
from ...dialects.define.definition import pd
from ...dialects.dist.jobs import JobOp, holders
from ...dialects.dist.pipeline import Pipeline
from ...dialects.dist.program import is_local, mesh_of
from ...dialects.errors import PirkitError, suggest
from ...dialects.interface import Variable, interface
from ...dialects.ir.control_flow import GroupOp, IfOp, WhileOp, YieldOp
from ...dialects.ir.dataflow import data_uses
from ...dialects.ir.operation import DefinedOp, is_op
from ...dialects.ir.places import describe, place
from ...dialects.ir.program import ops_in
from ...dialects.pd_op.collectives import RING_OPS
from ...dialects.ps.settings import PS
from ...dialects.types import show_shape
from ...passes.base import Report
from .collectives import Explainer
from .lineage import Lineage
from .names import Names, op_name
from .prediction import details_of, totals_of
from .recorder import Recorder, main_of

VERSION = 1
_UNDERSTOOD = DefinedOp | IfOp | WhileOp | GroupOp | JobOp | YieldOp | func.ReturnOp
Kinds = Mapping[type[Operation], Sequence[Operation]]


def _ops_by_kind(function: func.FuncOp) -> Kinds:
    kinds: dict[type[Operation], list[Operation]] = defaultdict(list)
    for op in ops_in(function.body.block):
        kinds[type(op)].append(op)
    return kinds


def _dynamic_shapes(variables: Mapping[str, Variable], given: Mapping[str, Shape], source: str) -> dict[str, Shape]:
    """The given shapes of the inputs that need one, checked against their types."""
    for name, variable in variables.items():
        if name not in given and not variable.meta.is_static:
            near = suggest(name, set(given) - set(variables)).replace("did you mean", "is it")
            raise PirkitError(f"{source}: input {name!r} ({variable.meta}) is missing{near}")
        if name in given and not variable.meta.admits(given[name], variable.meta.dtype):
            raise PirkitError(
                f"{source}: input {name!r} is {show_shape(given[name])}, but the program needs {variable.meta}"
            )
    return {name: given[name] for name, variable in variables.items() if not variable.meta.is_static}


def _listed(names: Sequence[str]) -> str:
    return ", ".join(names[:5]) + f" and {len(names) - 5} more" * (len(names) > 5)


def _matters(value: SSAValue) -> bool:
    """Batch norm's scratch space has a dynamic size in Paddle's files, and is empty."""
    op = value.owner
    is_scratch = (
        isinstance(op, DefinedOp) and value is op.results[-1] and op.DEFINITION.results[-1].name == "reserve_space"
    )
    return not is_scratch and data_uses(value) > 0


def _unknowns(
    function: func.FuncOp, kinds: Kinds, costs: Sequence[RankCost], open_inputs: Sequence[str]
) -> Iterator[str]:
    """What the figures leave out, which makes them lower bounds."""
    if open_inputs:
        yield f"The size of {_listed(open_inputs)} is dynamic and counts as 1. Give --inputs for the true figures."
    elif unsized := list(dict.fromkeys(value for cost in costs for value in cost.unsized if _matters(value))):
        first = describe(unsized[0].owner if isinstance(unsized[0].owner, Operation) else function)
        yield f"Sizes that depend on data count as 1. There are {len(unsized)} such values; the first is at {first}."
    unknown = [op for kind, ops in kinds.items() if not issubclass(kind, _UNDERSTOOD) for op in ops]
    if names := sorted(set(map(op_name, unknown))):
        yield f"What these ops compute and send is not known, and only their results are counted: {_listed(names)}."
    if count := sum(len(ops) for ops in kinds.values() if is_op(ops[0], *RING_OPS)):
        yield f"This is one rank's program. Its {count} collectives name no mesh axis, so their bytes are not counted."


def _open_inputs(costs: ProgramCost, given: Mapping[str, Shape] | None) -> list[str]:
    return [name for name, variable in costs.variables.inputs.items() if not variable.meta.is_static and given is None]


def _notes(function: func.FuncOp, kinds: Kinds, lineage: Lineage | None) -> Iterator[str]:
    """How to read the figures."""
    if not is_local(function) and mesh_of(function).size > 1:
        yield "The program is not lowered, so the figures are for all of it on one rank."
    if is_local(function) and lineage is None and PS not in function.attributes:
        yield "The program came already lowered, so the reasons for its collectives and placements are not known."
    if WhileOp in kinds:
        yield "A loop counts as one iteration; how many it runs depends on the data."
    if IfOp in kinds:
        yield "An if counts as its costlier branch. With gradient merge, that is the step that updates."


def _rank(costs: ProgramCost, cost: RankCost, names: Names) -> dict[str, Any]:
    trace = cost.trace
    state = costs.variables.state
    parameters = [name for name in cost.state if name in state and is_op(state[name].op, pd.parameter)]
    sent, handed, count = defaultdict[Any, float](float), Counter[Any](), Counter[Any]()
    for message in (message for message in trace.messages if message.times and message.kind != "recv"):
        key = (message.axes, message.kind)
        sent[key] += message.sent * message.times
        handed[key] += bytes_of(message.tensor) * message.times
        count[key] += message.times
    peak = trace.peak_op
    return {
        "rank": costs.mesh.rank(cost.coordinates),
        "coordinates": cost.coordinates,
        "state_bytes": cost.state_bytes,
        "parameter_bytes": sum(cost.state[name] for name in parameters),
        "peak_bytes": cost.peak_bytes,
        "peak_at": peak and {"op": op_name(peak), "layer": names.layers.get(peak, ""), "place": place(peak)},
        "flops": trace.flops,
        "sent": round(sum(sent.values())),
        "traffic": [
            {"axes": list(key[0]), "kind": key[1], "messages": count[key], "bytes": handed[key], "sent": round(size)}
            for key, size in sorted(sent.items(), key=lambda item: -item[1])
        ],
        "loops": [{"place": place(loop.op), "flops": loop.flops, "sent": round(loop.sent)} for loop in trace.loops],
        "memory_curve": [cost.resident_bytes + live for live in thinned(trace.curve, CURVE_POINTS)],
    }


def _pipeline(pipeline: Pipeline, job_flops: Mapping[Operation, int]) -> dict[str, Any]:
    """A job takes as long as its FLOPs, if any job has some."""
    ticks = balanced_durations(pipeline)
    is_timed = any(job_flops[job] for job in ticks)
    balanced = play(pipeline, ticks)
    timeline = play(pipeline, job_flops) if is_timed else balanced
    return {
        "axis": pipeline.axis,
        "micro_batches": pipeline.micro_batches,
        "bubble": timeline.bubble,
        "bubble_if_balanced": balanced.bubble,
        "unit": "FLOPs" if is_timed else "ticks",
        "length": timeline.length,
        "stages": [
            [{"job": str(action), "start": start, "end": end} for action, start, end in stage]
            for stage in timeline.stages
        ],
    }


def _variable(costs: ProgramCost, variable: Variable, lineage: Lineage | None) -> dict[str, Any]:
    index = lineage.variables.get(variable.name) if lineage else None
    stages = holders(variable.op)
    shape, dtype = variable.meta.spelling
    shard = costs.shapes.of(variable.value, {}).tensor
    role = "parameter" if variable.op.DEFINITION is pd.parameter else "state"
    row = lineage.values[index] if lineage and index is not None else None
    return {
        "name": variable.name,
        "role": "input" if variable.name in costs.variables.inputs else role,
        "shape": shape,
        "dtype": dtype,
        "placement": row["placement"] if row and not costs.mesh.names else str(variable.placement),
        "local_shape": shard and shard.spelling[0],
        "bytes": bytes_of(shard) if shard and shard.is_static else None,
        "stages": stages and list(stages),
        "set_by": row and sorted({origin.get("by", "propagation") for origin in row["from"].values()}),
        "value": index,
    }


def _costs(costs: ProgramCost, recorder: Recorder, inputs: Mapping[str, Shape] | None) -> dict[str, Any]:
    function = costs.function
    kinds = _ops_by_kind(function)
    names, lineage = Names(function.body.block), recorder.lineage
    each = [costs.of(coordinates) for coordinates in costs.representatives()]
    ranks, explainer = [_rank(costs, cost, names) for cost in each], Explainer(names, lineage, recorder.makers)
    collectives = [
        {"rank": rank["rank"], **explainer.row(message, cost.coordinates)}
        for rank, cost in zip(ranks, each)
        for message in cost.trace.messages
    ]
    flops = {job: count for cost in reversed(each) for job, count in cost.job_flops.items()}
    pipeline = costs.pipeline and _pipeline(costs.pipeline, flops)
    traffic = sorted((entry for rank in ranks for entry in rank["traffic"]), key=lambda entry: -entry["sent"])
    busiest: dict[object, Any] = {}
    for entry in traffic:
        busiest.setdefault((*entry["axes"], entry["kind"]), entry)
    return {
        "mesh": dict(zip(*mesh_of(function))),
        "ops": sum(map(len, kinds.values())) - 1,
        "unknown": list(_unknowns(function, kinds, each, _open_inputs(costs, inputs))),
        "notes": list(_notes(function, kinds, lineage)),
        "totals": {
            **{key: max(rank[key] for rank in ranks) for key in ("sent", "state_bytes", "peak_bytes", "flops")},
            "bubble": pipeline and pipeline["bubble"],
            "traffic": list(busiest.values()),
        },
        "ranks": ranks,
        "pipeline": pipeline,
        "collectives": sorted(collectives, key=lambda row: (row["surprise"] is None, -row["sent"])),
        "parameters": [
            _variable(costs, variable, lineage)
            for variable in (costs.variables.inputs | costs.variables.state).values()
        ],
        "values": lineage.values if lineage else [],
    }


def _add_prediction(
    data: dict[str, Any], costs: ProgramCost, cluster: Cluster, inputs: Mapping[str, Shape] | None
) -> None:
    workload = Workload(costs)
    prediction = workload.on(cluster)
    is_routed = bool(workload.costs.shares)
    unknown = data["unknown"]
    if is_routed:
        kinds = _ops_by_kind(costs.function)
        unknown = list(_unknowns(costs.function, kinds, workload.ranks, _open_inputs(costs, inputs)))
    data["totals"] |= totals_of(prediction)
    data["prediction"] = details_of(prediction, costs.mesh) | {
        "balanced_routing": is_routed,
        "unknown": unknown,
    }


def _add_servers(data: dict[str, Any], function: func.FuncOp, module: ModuleOp) -> None:
    from ...dialects.ps.job import PsJob

    data["unknown"].append(
        "This is a parameter-server job, and the figures are for one trainer's own ops. What it exchanges with the "
        "servers depends on the ids in each batch and is not counted; nor is the work of the other roles."
    )
    if (server := PsJob(module).server) is not None and server is not function:
        costs = ProgramCost(server, {})
        variables = [_variable(costs, variable, None) for variable in costs.variables.state.values()]
        data["parameters"] += variables
        held = sum(variable["bytes"] or 0 for variable in variables)
        data["notes"].append(f"A server holds up to {held:,} bytes of state, which the tables below list.")


def summarise(
    recorder: Recorder | None,
    reports: Sequence[Report],
    inputs: Mapping[str, Shape] | None,
    source: str,
    cluster: Cluster | None = None,
) -> dict[str, Any]:
    """Without a program that is one function, there are only the passes."""
    function = recorder and main_of(recorder.module)
    file = place(function or recorder.module) if recorder else ""
    data: dict[str, Any] = {"version": VERSION, "program": "" if file == "<program>" else file}
    data |= {"mesh": {}, "ops": None, "unknown": [], "notes": [], "totals": None, "ranks": [], "pipeline": None}
    data |= {"collectives": [], "parameters": [], "values": []}
    if recorder and function:
        sizes = None if inputs is None else _dynamic_shapes(interface(function).inputs, inputs, source)
        costs = ProgramCost(function, sizes or {})
        data |= _costs(costs, recorder, sizes)
        if PS in function.attributes:
            _add_servers(data, function, recorder.module)
        if cluster:
            _add_prediction(data, costs, cluster, inputs)
    elif cluster:
        raise PirkitError(f"{cluster.file}: a prediction is for one program of one function")
    else:
        data["unknown"].append("Costs are worked out for one program of one function, so only the passes are reported.")
    if recorder:
        recorder.forget()
    passes = [{k: v for k, v in vars(report).items() if k not in ("explain", "parts")} for report in reports]
    return data | {"passes": passes}
