"""The report as one page, which loads nothing else."""

import base64
import hashlib
import json
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import count
from pathlib import Path
from typing import Any

from . import prediction, tables
from .charts import JOB_KINDS, memory_chart, timeline_chart
from .markup import Html, counted, flops, in_bytes, in_flops, joined, size, tag
from .tables import AT_LEAST, section, tile

Data = Mapping[str, Any]


def _legend(*entries: tuple[str, str] | None) -> Html:
    return tag("span.legend", (tag("span", tag(f"i.{entry[0]}"), entry[1]) for entry in entries if entry))


def _tiles(data: Data) -> Html:
    totals, pipeline, ranks = data["totals"], data["pipeline"], data["ranks"]
    at_least = AT_LEAST if data["unknown"] else ""
    fullest, highest = (max(ranks, key=lambda rank, key=key: rank[key]) for key in ("state_bytes", "peak_bytes"))
    top, peak = next(iter(totals["traffic"]), None), highest["peak_at"]
    most = f"most by {top['kind']} over {', '.join(top['axes'])}" if top else "no collectives are counted"
    where = f"in {peak['layer']}" if peak and peak["layer"] else f"at {peak['op']}" if peak else "state alone"
    parameters = f"{size(fullest['parameter_bytes'])} of parameters"
    if pipeline:
        even = f"{pipeline['bubble_if_balanced']:.1%} with even stages"
        bubble = tile("Pipeline bubble", (f"{pipeline['bubble'] * 100:.1f}", "%"), even)
    else:
        bubble = tile("Pipeline bubble", ("\N{EN DASH}", ""), "no pipeline")
    return tag(
        "div.tiles",
        tile("Sent per rank", in_bytes(totals["sent"]), most, at_least),
        tile("State per rank", in_bytes(totals["state_bytes"]), parameters, at_least),
        tile("Peak memory per rank", in_bytes(totals["peak_bytes"]), where, at_least),
        tile("FLOPs per rank", in_flops(totals["flops"]), "in products and convolutions", at_least),
        bubble,
    )


def _overview(data: Data) -> Iterator[Html]:
    mesh, ranks, traffic = data["mesh"], data["ranks"], data["totals"]["traffic"]
    sent = tables.traffic_table(traffic, mesh) if traffic else tag("p.quiet", "No collectives are counted.")
    others = ("other", "lightest stage" if data["pipeline"] else "lightest rank") if len(ranks) > 1 else None
    legend = _legend(("parameters", "parameters"), ("state", "other state"), ("activations", "temporaries"), others)
    yield tag(
        "div.pair",
        section("traffic", "Bytes sent", "by the busiest rank in one step, over rings", sent),
        section("memory", "Memory", legend, memory_chart(ranks)),
    )
    if surprises := [row for row in data["collectives"] if row["surprise"]]:
        hint = "gathers that the plan did not ask for"
        yield section("surprises", "Look here first", hint, tables.collectives_table(surprises, mesh, 4))
    if pipeline := data["pipeline"]:
        kinds = {job["job"][0] for jobs in pipeline["stages"] for job in jobs}
        legend = _legend(*(entry for entry in JOB_KINDS.items() if entry[0] in kinds), ("idle", "idle"))
        hint = [f"{counted(pipeline['micro_batches'], 'micro-batch')}; a job takes as long as its FLOPs", legend]
        yield section("pipeline", "Pipeline", hint, timeline_chart(pipeline))


def _details(data: Data) -> Iterator[Html]:
    mesh, ranks, has_stages = data["mesh"], data["ranks"], bool(data["pipeline"])
    if rows := [row for row in data["collectives"] if row["kind"] != "recv"]:
        hint = "bytes are what a rank hands to one run; sent is the row's total on its busiest rank"
        yield section("collectives", "Collectives", hint, tables.collectives_table(rows, mesh))
    if len(ranks) > 1:
        hint = "the rank of each that holds the largest shards"
        yield section("ranks", "Stages" if has_stages else "Sub-meshes", hint, tables.ranks_table(ranks, mesh))
    if loops := [[r["rank"], x["place"], size(x["sent"]), flops(x["flops"])] for r in ranks for x in r["loops"]]:
        yield section("loops", "Loops", "for each iteration", tables.table(["Rank", "Loop", ">Sent", ">FLOPs"], loops))
    for name, title, hint, is_wanted in (
        ("parameters", "Parameters", "an entry for each dimension: the axes that split it, or _", True),
        ("state", "Inputs and other state", None, False),
    ):
        if variables := [variable for variable in data["parameters"] if (variable["role"] == "parameter") == is_wanted]:
            yield section(name, title, hint, tables.parameters_table(variables, has_stages))
    if data["values"]:
        search = Html('<input type="search" aria-label="Find a value" placeholder="Name, op, layer or placement">')
        finder = tag("div.finder", tag("div", search, tag("div", id="found")), tag("div", id="chain"))
        hint = "pick a value, here or in any table, for the chain of ops that gave it its sharding"
        yield section("values", "Why is it split so?", hint, finder, tag("noscript", "This part needs JavaScript."))


def _export_notes(notes: Sequence[Data]) -> Html | None:
    if not notes:
        return None
    rows = [[note["op"], note["times"], note["change"], note["reason"]] for note in notes]
    hint = "the figures above are for the program before these changes"
    return section("export", "Changed on export", hint, tables.table(["Op", ">Count", "It is", "Why"], rows))


def _packed_values(values: Sequence[Data]) -> Html:
    """Each text once, and a row of numbers for each value. `page.js` unpacks it."""
    texts: dict[str, str] = defaultdict(map(str, count()).__next__)

    def row(value: Data) -> str:
        file = value["place"].rstrip("0123456789:")
        found = f"[{texts[value['op']]},{texts[value['name']]},{texts[value['layer']]},{texts[value['shape']]}"
        found += f',{texts[value["placement"]]},{texts[file]},"{value["place"][len(file) :]}"'
        for axis, origin in value["from"].items():
            distance = value["id"] - origin.get("value", value["id"])
            found += f",{texts[axis]},{texts[origin.get('as') or origin['by']]},{distance}"
        return found + "]"

    rows = ",".join(map(row, values))
    packed = f'{{"texts":{json.dumps(list(texts), separators=(",", ":"))},"rows":[{rows}]}}'
    return tag("script", Html(packed.replace("<", "\\u003c")), type="application/json", id="data")


def page(data: Data) -> str:
    style, script = (Path(__file__).with_suffix(suffix).read_text("utf-8") for suffix in (".css", ".js"))
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = f"default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{digest}'"
    mesh, passes = data["mesh"], data["passes"]
    facts = [data["program"], data["ops"] is not None and counted(data["ops"], "op")]
    head = [
        Html(f'<meta charset="utf-8"><meta http-equiv="Content-Security-Policy" content="{policy}">'),
        Html('<meta name="viewport" content="width=device-width, initial-scale=1">'),
        tag("title", ": ".join(filter(None, ["What the plan costs", data["program"]]))),
        tag("style", Html(style)),
    ]
    total = f"{sum(step['seconds'] for step in passes):.2f} s in all"
    body = [
        tag(
            "header.top",
            tag("div", tag("h1", "What the plan costs"), tag("p.quiet", " \N{MIDDLE DOT} ".join(filter(None, facts)))),
            tag("p", tables.axis_chips(mesh, mesh, True), tag("b", counted(math.prod(mesh.values()), "rank"))),
        ),
        prediction.sections(data) if "prediction" in data else None,
        data["totals"] and _tiles(data),
        [tag("p.note.warning", text) for text in data["unknown"]],
        [tag("p.note", text) for text in data["notes"]],
        data["totals"] and [_overview(data), _details(data)],
        _export_notes(data.get("export_notes", ())),
        section("passes", "Passes", total, tables.passes_table(passes)) if passes else None,
        tag("footer.quiet", "Worked out by pirkit from shapes alone. Nothing was run for these figures."),
    ]
    scripts = [_packed_values(data["values"]), tag("script", Html(script))]
    return "<!DOCTYPE html>" + tag(
        "html", tag("head", head), tag("body", tag("main", joined(body)), scripts), lang="en"
    )
