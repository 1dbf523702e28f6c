"""The page's tables. Rows that differ only in a layer's number are shown as one, which opens."""

import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any, TypeVar

from .markup import Html, counted, flops, joined, size, tag

Row = Mapping[str, Any]
_T = TypeVar("_T")
_NUMBER, _LAYER_NUMBER = re.compile(r"(\d+)"), re.compile(r"_\d+")
AT_LEAST, ABOUT = "\N{GREATER-THAN OR EQUAL TO}\N{THIN SPACE}", "\N{ALMOST EQUAL TO}\N{THIN SPACE}"
_IDLE = "nothing to do"
_SHOWN, _MOST_MISSES, _COLOURS = 12, 100, 6


@lru_cache(maxsize=1 << 14)
def _parts(text: str) -> tuple[str, ...]:
    """Words and numbers, in turn."""
    return tuple(_NUMBER.split(text))


def _pattern(text: str) -> tuple[str, ...]:
    return _parts(text)[::2]


def _merged(names: Iterable[str]) -> str:
    """Names of one pattern, with a `*` for each number in which they differ."""
    columns = zip(*map(_parts, set(names)))
    return "".join(parts[0] if len(set(parts)) == 1 else "*" for parts in columns)


def _merged_layers(layers: Sequence[str]) -> str:
    """Paddle numbers all but the first of like layers: `Block`, `Block_1`."""
    if len(set(map(_pattern, layers))) == 1:
        return _merged(layers)
    if len({_LAYER_NUMBER.sub("", layer) for layer in layers}) > 1:
        most = max(_grouped(layers, lambda layer: _pattern(_LAYER_NUMBER.sub("", layer))), key=len)
        shown = _merged(most) if len(set(map(_pattern, most))) == 1 else most[0]
        return f"{shown} \N{HORIZONTAL ELLIPSIS}"
    columns = zip(*(layer.split("/") for layer in layers))
    return "/".join(parts[0] if len(set(parts)) == 1 else f"{_LAYER_NUMBER.sub('', parts[0])}*" for parts in columns)


def _grouped(rows: Iterable[_T], key: Callable[[_T], Hashable]) -> list[list[_T]]:
    groups: dict[Hashable, list[_T]] = {}
    for row in rows:
        groups.setdefault(key(row), []).append(row)
    return list(groups.values())


def table(headings: Sequence[str], rows: Sequence[Sequence[Any]], shown: int = _SHOWN) -> Html:
    """A heading that starts with `>` is over numbers."""
    styles = [".number" * heading.startswith(">") for heading in headings]
    shown = len(rows) if len(rows) <= shown + 3 else shown
    body = (
        tag("tr.more" if index >= shown else "tr", (tag(f"td{style}", cell) for style, cell in zip(styles, row)))
        for index, row in enumerate(rows)
    )
    head = tag("tr", (tag(f"th{style}", heading.lstrip(">")) for style, heading in zip(styles, headings)))
    button = tag("button.all", f"Show all {len(rows):,} rows") if shown < len(rows) else None
    return tag("div.table", tag("table", tag("thead", head), tag("tbody", body)), button)


def section(name: str, title: str, hint: Any, *body: Any) -> Html:
    return tag("section", tag("header", tag("h2", title), tag("p.quiet", hint)), body, id=name)


def tile(title: str, figure: tuple[str, str], detail: str, prefix: str = "") -> Html:
    number = tag("b", prefix, figure[0], tag("small", figure[1]))
    return tag("div.tile", tag("h3", title), number, tag("p", detail, title=detail))


def _colour(axis: str, mesh: Mapping[str, int]) -> str:
    return f"c{list(mesh).index(axis) % _COLOURS}" if axis in mesh else "c"


def axis_chips(axes: Iterable[str], mesh: Mapping[str, int], with_sizes: bool = False) -> Html:
    return joined(tag(f"span.chip.{_colour(a, mesh)}", a, f" = {mesh[a]:,}" if with_sizes else None) for a in axes)


def bar(share: float, style: str = "c") -> Html:
    return tag("div.bar", tag(f"i.{style}", style=f"width:{share:.1%}"))


def _link(text: str, value: int | None) -> Any:
    return text if value is None else tag("a", text, href=f"#value-{value}")


def _opening(summary: Any, lines: Iterable[Any]) -> Html:
    return tag("details", tag("summary", summary), tag("ul", (tag("li", line) for line in lines)))


def traffic_table(traffic: Sequence[Row], mesh: Mapping[str, int]) -> Html:
    most = max(entry["sent"] for entry in traffic) or 1
    rows = [
        [axis_chips(e["axes"], mesh), e["kind"], f"{e['messages']:,}", size(e["sent"])]
        + [bar(e["sent"] / most, _colour(next(iter(e["axes"]), ""), mesh))]
        for e in traffic
    ]
    return table(["Axis", "Kind", ">Messages", ">Sent", ""], rows, 6)


def parts_table(parts: Mapping[str, float], whole: float, show: Callable[[float], str]) -> Html:
    shares = {name: amount / whole for name, amount in parts.items() if amount > whole * 1e-9}
    largest_first = sorted(shares.items(), key=lambda item: -item[1])
    rows = [[name, show(parts[name]), f"{share:.1%}", bar(min(share, 1))] for name, share in largest_first]
    return table(["Part", ">Predicted", ">Share", ""], rows, 8)


def ranks_table(ranks: Sequence[Row], mesh: Mapping[str, int]) -> Html:
    axes = [axis for axis in mesh if len({rank["coordinates"][axis] for rank in ranks}) > 1]
    most_bytes, most_flops = (max(rank[key] for rank in ranks) or 1 for key in ("peak_bytes", "flops"))
    rows = [
        [", ".join(f"{axis} = {rank['coordinates'][axis]}" for axis in axes), rank["rank"], size(rank["sent"])]
        + [size(rank["state_bytes"]), size(rank["peak_bytes"]), bar(rank["peak_bytes"] / most_bytes)]
        + [flops(rank["flops"]), bar(rank["flops"] / most_flops)]
        for rank in ranks
    ]
    return table(["Position", ">Rank", ">Sent", ">State", ">Peak", "", ">FLOPs", ""], rows, 16)


def _reason_key(reason: Row) -> Hashable:
    return _pattern(reason["what"]), reason["from"], reason["to"], _pattern(reason["why"])


def _reason(alike: Sequence[Row]) -> Html:
    first, what, why = alike[0], *(_merged(reason[key] for reason in alike) for key in ("what", "why"))
    change = [" ", tag("code", first["from"]), " \N{RIGHTWARDS ARROW} ", tag("code", first["to"])]
    change = change if first["from"] != first["to"] else None
    return joined([_link(what, first["value"]), change, " ", tag("span.quiet", why)])


def _reasons_cell(group: Sequence[Row]) -> Html:
    first = group[0]
    kinds = _grouped((reason for row in group for reason in row["reasons"]), _reason_key)
    kinds.sort(key=lambda alike: alike[0]["surprise"] is None)
    marks = [
        first["surprise"] and tag("span.mark.warning", first["surprise"]),
        tag("span.mark", "per iteration") if first["within"] == "loop" else None,
        tag("span.mark", "in a branch") if first["within"] == "branch" else None,
        tag("span.mark", "overlapped") if first["overlapped"] else None,
    ]
    if len(first["reasons"]) == 1:
        return joined([marks, _reason(kinds[0])])
    summary = [marks, f"{len(first['reasons']):,} tensors in one message, such as ", _reason(kinds[0])]
    return _opening(summary, map(_reason, kinds))


def _layer_cell(group: Sequence[Row]) -> Html:
    layer = _merged_layers([reason["layer"] for row in group for reason in row["reasons"]])
    if len(group) == 1:
        return tag("span", layer or "\N{EN DASH}", title=group[0]["place"])
    lines = (
        [_link(row["layer"] or row["place"], row["reasons"][0]["value"]), tag("span.quiet", f" rank {row['rank']}")]
        for row in group
    )
    return _opening(layer or counted(len(group), "place"), lines)


def collectives_table(collectives: Sequence[Row], mesh: Mapping[str, int], shown: int = _SHOWN) -> Html:
    def key(row: Row) -> Hashable:
        same = (row[name] for name in ("kind", "shape", "dtype", "times", "within", "overlapped", "surprise"))
        return *same, *row["axes"], *map(_reason_key, row["reasons"])

    def sent(group: Sequence[Row]) -> int:
        by_rank = Counter[int]()
        for row in group:
            by_rank[row["rank"]] += row["sent"]
        return max(by_rank.values())

    def cells(group: Sequence[Row]) -> list[Any]:
        row = group[0]
        each = tag("span", size(row["bytes"]), title=f"{row['shape']} {row['dtype']}")
        total = size(None if row["bytes"] is None else sent(group))
        kind = tag("span.whole", axis_chips(row["axes"], mesh), row["kind"])
        return [kind, f"{len(group):,}", f"{row['times']:,}", each, total, _layer_cell(group), _reasons_cell(group)]

    groups = sorted(_grouped(collectives, key), key=lambda group: (group[0]["surprise"] is None, -sent(group)))
    return table(["Collective", ">Ops", ">Runs", ">Bytes", ">Sent", "Layer", "Reason"], list(map(cells, groups)), shown)


def _stages(group: Sequence[Row]) -> str:
    stages = sorted({stage for row in group for stage in row["stages"] or ()})
    is_run = len(stages) > 2 and stages[-1] - stages[0] == len(stages) - 1
    return f"{stages[0]}\N{EN DASH}{stages[-1]}" if is_run else ", ".join(map(str, stages)) or "all"


def parameters_table(variables: Sequence[Row], has_stages: bool) -> Html:
    def key(row: Row) -> Hashable:
        return _pattern(row["name"]), row["role"], row["shape"], row["dtype"], row["placement"], str(row["set_by"])

    def cells(group: Sequence[Row]) -> list[Any]:
        row, name = group[0], _merged(row["name"] for row in group)
        members = ([_link(r["name"], r["value"]), r["stages"] and f" on stage {_stages([r])}"] for r in group)
        shown = _link(name, row["value"]) if len(group) == 1 else _opening(name, members)
        origin = tag("span.quiet", ", ".join(row["set_by"] or ()))
        sizes = [f"{row['shape']} {row['dtype']}", tag("code", row["placement"]), origin, row["local_shape"]]
        return [shown, f"{len(group):,}", *sizes, size(row["bytes"]), *[_stages(group)] * has_stages]

    groups = sorted(_grouped(variables, key), key=lambda group: -len(group) * (group[0]["bytes"] or 0))
    headings = ["Name", ">Count", "Whole", "Placement", "Set by", "Shard", ">Per rank", *[">Stage"] * has_stages]
    return table(headings, list(map(cells, groups)))


def _remarks(texts: Sequence[str], noun: str) -> Html | None:
    groups = sorted(_grouped(texts, _pattern), key=lambda group: -len(group))
    lines: list[Any] = [
        [group[0][:2000], tag("span.quiet", f" and {len(group) - 1:,} like it") if len(group) > 1 else None]
        for group in groups[:_MOST_MISSES]
    ]
    lines += [f"{len(groups) - _MOST_MISSES:,} more kinds are in the JSON form."] * (len(groups) > _MOST_MISSES)
    return _opening(counted(len(texts), noun), lines) if texts else None


def passes_table(passes: Sequence[Row]) -> Html:
    """Passes that had nothing to do, and missed nothing, share the last row."""

    def is_idle(step: Row) -> bool:
        return step["notes"] == [_IDLE] and not step["near_misses"]

    def cells(name: Any, seconds: float, did: Any) -> list[Any]:
        return [tag("span.whole", name), f"{seconds * 1000:,.1f} ms", bar(seconds / total), did]

    def work(step: Row) -> list[Any]:
        applied = ", ".join(f"{what}: {count:,}" for what, count in step["applied"].items())
        notes = [note for note in step["notes"] if note != _IDLE]
        return [applied, _remarks(notes, "note"), _remarks(step["near_misses"], "near miss")]

    total, idle = sum(step["seconds"] for step in passes) or 1, list(filter(is_idle, passes))
    rows = [cells(step["name"], step["seconds"], work(step)) for step in passes if not is_idle(step)]
    if idle:
        names = tag("span.quiet", f"{_IDLE}: ", ", ".join(dict.fromkeys(step["name"] for step in idle)))
        rows.append(cells(counted(len(idle), "other"), sum(step["seconds"] for step in idle), names))
    return table(["Pass", ">Time", "", "What it did"], rows, len(rows))
