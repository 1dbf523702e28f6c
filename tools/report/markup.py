"""Build HTML in which every string is text, unless it was made here."""

import html
from collections.abc import Iterable
from typing import Any


class Html(str):
    """Markup, which is not escaped again."""

    __slots__ = ()


def joined(children: Any) -> Html:
    """Text, markup, or any nesting of them. None is left out."""
    if isinstance(children, Html):
        return children
    if isinstance(children, str) or not isinstance(children, Iterable):
        return Html("" if children is None else html.escape(str(children)))
    return Html("".join(map(joined, children)))


def tag(name: str, /, *children: Any, **attributes: Any) -> Html:
    """`name` may end in classes, as `td.number`. In an attribute's name, `_` stands for `-`."""
    name, *classes = name.split(".")
    given = ({"class": " ".join(classes)} if classes else {}) | attributes
    shown = (f' {key.replace("_", "-")}="{html.escape(str(v))}"' for key, v in given.items() if v is not None)
    return Html(f"<{name}{''.join(shown)}>{joined(children)}</{name}>")


def _scaled(value: float, base: int, units: list[str]) -> tuple[str, str]:
    power = 0
    while value >= 999.5 and power < len(units) - 1:
        value, power = value / base, power + 1
    return f"{value:.3g}" if value < 999.5 else f"{value:,.0f}", units[power]


def in_bytes(count: float) -> tuple[str, str]:
    return _scaled(count, 1024, ["B", *(f"{prefix}iB" for prefix in "KMGTPE")])


def in_flops(count: float) -> tuple[str, str]:
    return _scaled(count, 1000, ["FLOP", *(f"{prefix}FLOP" for prefix in "kMGTPEZ")])


def in_seconds(time: float) -> tuple[str, str]:
    return _scaled(time * 1e6, 1000, ["\N{MICRO SIGN}s", "ms", "s"])


def seconds(time: float) -> str:
    return "\N{NO-BREAK SPACE}".join(in_seconds(time))


def size(count: float | None) -> str:
    return "unknown" if count is None else "\N{NO-BREAK SPACE}".join(in_bytes(count))


def flops(count: float) -> str:
    return "\N{NO-BREAK SPACE}".join(in_flops(count))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "es" if noun.endswith(("ch", "ss")) else "s")
