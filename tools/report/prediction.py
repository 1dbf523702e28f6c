"""What the report says of a cluster: its data, one line for the terminal, and its part of the page."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict
from typing import Any

from ...analysis.cost.clock import IDLE
from ...analysis.cost.prediction import Prediction
from ...dialects.dist.placement import Mesh
from . import tables
from .markup import Html, counted, in_bytes, in_seconds, seconds, size, tag

Data = Mapping[str, Any]


def totals_of(prediction: Prediction) -> dict[str, Any]:
    rate = prediction.tokens_per_second
    return {
        "step_seconds": prediction.step_seconds,
        **({} if rate is None else {"tokens_per_second": rate}),
        "utilisation": prediction.utilisation,
        "device_bytes": prediction.device_bytes,
        "fits": prediction.fits,
    }


def details_of(prediction: Prediction, mesh: Mesh) -> dict[str, Any]:
    cluster = {key: value for key, value in asdict(prediction.cluster).items() if key != "file"}
    ranks = [{"rank": mesh.rank(rank.coordinates), **asdict(rank)} for rank in prediction.ranks]
    return {"cluster": cluster, "devices_used": mesh.size, "ranks": ranks}


def _unknown(data: Data) -> list[str]:
    return data["prediction"]["unknown"]


def _verdict(data: Data) -> str:
    """Where sizes are not known, a lower bound can show only that a plan does not fit."""
    held, cluster = data["totals"]["device_bytes"], data["prediction"]["cluster"]
    limit = cluster["memory_gib"] * 2**30
    if not data["totals"]["fits"]:
        return f"does not fit in {size(limit)}: {size(held - limit)} short"
    return f"{'may fit' if _unknown(data) else 'fits'} in {size(limit)}"


def _devices(data: Data) -> str:
    cluster, used = data["prediction"]["cluster"], data["prediction"]["devices_used"]
    present = cluster["nodes"] * cluster["devices_per_node"]
    count = f"{used:,} of {counted(present, 'device')}" if used < present else counted(used, "device")
    return f"{count} ({cluster['device']})" if cluster["device"] else count


def _assumptions(data: Data) -> str:
    scale = data["prediction"]["cluster"]["time_scale"]
    scaling = "" if scale == 1 else f", times {scale:.3g} to match the step that you timed"
    return scaling + ", with as many tokens for each expert" * data["prediction"]["balanced_routing"]


def summary_line(data: Data) -> str:
    totals, at_least = data["totals"], "at least " * bool(_unknown(data))
    figures = [f"{at_least}{seconds(totals['step_seconds'])} a step"]
    if not _unknown(data):
        if "tokens_per_second" in totals:
            figures.append(f"{totals['tokens_per_second']:,.0f} tokens/s")
        figures.append(f"{totals['utilisation']:.0%} of the peak FLOP/s")
    memory = f"{at_least}{size(totals['device_bytes'])} a device with the reserve, which {_verdict(data)}"
    line = f"predicted for {_devices(data)}{_assumptions(data)}: {', '.join(figures)}; {memory}"
    return "\n".join([line.replace("\N{NO-BREAK SPACE}", " "), *_unknown(data)])


def _tiles(data: Data) -> Html:
    totals, prefix = data["totals"], tables.AT_LEAST if _unknown(data) else tables.ABOUT
    rate = totals.get("tokens_per_second")
    rates = [
        rate and tables.tile("Predicted tokens a second", (f"{rate:,.0f}", ""), "on all devices", tables.ABOUT),
        tables.tile(
            "Predicted utilisation",
            (f"{totals['utilisation'] * 100:.0f}", "%"),
            "of peak FLOP/s, less recompute",
            tables.ABOUT,
        ),
    ]
    return tag(
        "div.tiles",
        tables.tile("Predicted step", in_seconds(totals["step_seconds"]), f"on {_devices(data)}", prefix),
        None if _unknown(data) else rates,
        tables.tile("Predicted memory per device", in_bytes(totals["device_bytes"]), _verdict(data), prefix),
    )


def _position(rank: Data, ranks: list[Data]) -> str:
    axes = [axis for axis in rank["coordinates"] if len({other["coordinates"][axis] for other in ranks}) > 1]
    return ", ".join(f"{axis} = {rank['coordinates'][axis]}" for axis in axes)


def _where(rank: Data, ranks: list[Data]) -> str:
    return f" ({_position(rank, ranks)})" if len(ranks) > 1 else ""


def _ranks_table(data: Data) -> Html:
    ranks, step = data["prediction"]["ranks"], data["totals"]["step_seconds"]
    limit = data["prediction"]["cluster"]["memory_gib"] * 2**30
    rows: list[list[Any]] = []
    for rank in ranks:
        idle, held = rank["seconds"][IDLE], sum(rank["memory"].values())
        time = [seconds(max(step - idle, 0)), seconds(idle), tables.bar(1 - idle / step if step else 0)]
        rows.append([_position(rank, ranks), *time, size(held), tables.bar(min(held / limit, 1))])
    return tables.table(["Position", ">Busy", ">Idle", "", ">Memory", ""], rows, 8)


def sections(data: Data) -> Iterator[Html]:
    ranks, cluster = data["prediction"]["ranks"], data["prediction"]["cluster"]
    yield _tiles(data)
    yield tag(
        "p.note" + ("" if data["totals"]["fits"] else ".warning"),
        f"The plan {_verdict(data)}. These figures are predicted from shapes and data sheets{_assumptions(data)}. "
        "This program was not run for them.",
    )
    busiest = min(ranks, key=lambda rank: rank["seconds"][IDLE])
    fullest = max(ranks, key=lambda rank: sum(rank["memory"].values()))
    time = tables.parts_table(busiest["seconds"], data["totals"]["step_seconds"], seconds)
    memory = tables.parts_table(fullest["memory"], cluster["memory_gib"] * 2**30, size)
    time_hint = f"on the busiest device{_where(busiest, ranks)}; a collective counts while it holds up work"
    memory_hint = f"on the fullest device{_where(fullest, ranks)}, as shares of its memory"
    yield tag(
        "div.pair",
        tables.section("predicted-time", "Where the time would go", time_hint, time),
        tables.section("predicted-memory", "Where the memory would go", memory_hint, memory),
    )
    if len(ranks) > 1:
        hint = "the bars are shares of the step, and of a device's memory"
        yield tables.section("predicted-ranks", "Predicted for each stage or sub-mesh", hint, _ranks_table(data))
