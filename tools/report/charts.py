"""The memory curve and the pipeline's timeline, as SVG."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from .markup import Html, flops, size, tag

Row = Mapping[str, Any]
JOB_KINDS = {"F": "forward", "B": "backward", "W": "weights' gradients"}


def _round_step(top: float) -> float:
    """A step between ticks that is a round number in the unit in which it is shown."""
    unit = 1024 ** int(math.log(top, 1024))
    decade = 10 ** math.floor(math.log10(top / unit / 4))
    return max(next(n * decade * unit for n in (1, 2, 5, 10) if n * decade * unit * 5 >= top), 1)


def _tick(value: float, top: float) -> str:
    power = min(int(math.log(top, 1024)), 6)
    return f"{value / 1024**power:g} {'B' if not power else 'KMGTPE'[power - 1] + 'iB'}" if value else "0"


def memory_chart(ranks: Sequence[Row]) -> Html:
    """The rank with the highest peak is filled in; the one with the lowest is a line."""
    width, height, left, right, top, bottom = 640, 230, 62, 634, 22, 208
    highest = max(ranks, key=lambda rank: rank["peak_bytes"])
    peak, state = highest["peak_bytes"], min(highest["state_bytes"], highest["peak_bytes"])
    ceiling = max(peak, 1)

    def y(count: float) -> float:
        return round(bottom - (bottom - top) * count / ceiling, 1)

    def steps(rank: Row) -> str:
        curve = rank["memory_curve"] or [rank["peak_bytes"]]
        moves = (f"V{y(n):g}H{left + (right - left) * (i + 1) / len(curve):.1f}" for i, n in enumerate(curve))
        return f"M{left},{y(curve[0]):g}{''.join(moves)}"

    def ticks() -> Iterator[Html]:
        step = _round_step(ceiling)
        for value in (i * step for i in range(int(ceiling / step) + 1)):
            yield tag("path.grid", d=f"M{left},{y(value)}H{right}")
            yield tag("text", _tick(value, ceiling), x=left - 8, y=y(value) + 4, text_anchor="end")

    curve = highest["memory_curve"] or [peak]
    x = round(left + (right - left) * (curve.index(max(curve)) + 0.5) / len(curve), 1)
    lowest = min(reversed(ranks), key=lambda rank: rank["peak_bytes"])
    label = [size(peak), highest["peak_at"] and tag("tspan", f" at {highest['peak_at']['op'][:40]}")]
    is_right = x > width / 2
    return tag(
        "svg",
        ticks(),
        tag("path.activations", d=f"{steps(highest)}V{bottom}H{left}Z"),
        tag("path.state", d=f"M{left},{y(state)}H{right}V{bottom}H{left}Z"),
        tag("path.parameters", d=f"M{left},{y(highest['parameter_bytes'])}H{right}V{bottom}H{left}Z"),
        tag("path.other", d=steps(lowest)) if len(ranks) > 1 else None,
        tag("path.curve", d=steps(highest)),
        tag("circle.peak", cx=x, cy=top, r=3.5),
        tag("text.strong", label, x=x + (4 if is_right else -4), y=13, text_anchor="end" if is_right else None),
        tag("text", "start of the step", x=left, y=height - 5),
        tag("text", "end", x=right, y=height - 5, text_anchor="end"),
        viewBox=f"0 0 {width} {height}",
        role="img",
        aria_label=f"Memory over one step; the peak is {size(peak)}",
    )


def timeline_chart(pipeline: Row) -> Html:
    width, left, stages = 1140, 62, pipeline["stages"]
    pitch = min(28, max(12, 200 // len(stages)))
    scale, bottom = (width - left) / pipeline["length"], pitch * len(stages)
    shapes: dict[str, list[str]] = {}
    labels: list[Html] = []
    room = 6.5 * max(len(job["job"]) for job in stages[0])
    for stage, jobs in enumerate(stages):
        top = stage * pitch
        labels.append(tag("text", f"stage {stage}", x=left - 8, y=top + pitch / 2 + 3, text_anchor="end"))
        shapes.setdefault("idle", []).append(f"M{left},{top}H{width}v{pitch - 2}H{left}z")
        for job in jobs:
            x, span, name = left + job["start"] * scale, (job["end"] - job["start"]) * scale, job["job"]
            drawn = span - min(1, span / 5)
            style = name[0] + ".later" * (int(name.partition(".")[2] or 0) % 2)
            shapes.setdefault(style, []).append(f"M{x:.2f},{top}h{drawn:.2f}v{pitch - 2}h{-drawn:.2f}z")
            if span > room - 3 and pitch > 14:
                labels.append(tag("text.job", name[span < room + 6 :], x=f"{x + span / 2:.1f}", y=top + pitch / 2 + 3))
    end = flops(pipeline["length"]) if pipeline["unit"] == "FLOPs" else f"{pipeline['length']} ticks"
    return tag(
        "svg",
        (tag(f"path.{style}", d="".join(parts)) for style, parts in shapes.items()),
        labels,
        tag("text", "0", x=left, y=bottom + 13),
        tag("text", f"the time for {end}", x=width, y=bottom + 13, text_anchor="end"),
        viewBox=f"0 0 {width} {bottom + 18}",
        role="img",
        aria_label=f"When each stage works; the bubble is {pipeline['bubble']:.1%}",
    )
