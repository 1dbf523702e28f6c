"""Build HTML in which every string is text, unless it was made here."""

import html
from collections.abc import Iterable
from typing import Any


class Html(str):
    """Markup, which is not escaped again."""

    __slots__ = ()


def joined(children: Any) -> Html:
    """Text, markup, or any nesting of them. None is left out."""
    return Html(_markup(children))


def _markup(child: Any) -> str:
    if child is None or isinstance(child, Html):
        return child or ""
    if isinstance(child, str) or not isinstance(child, (tuple, list, Iterable)):
        return html.escape(str(child))
    markup = ""
    for item in child:
        markup += _markup(item)
    return markup


def tag(name: str, /, *children: Any, **attributes: Any) -> Html:
    """`name` may end in classes, as `td.number`. In an attribute's name, `_` stands for `-`."""
    name, _, classes = name.partition(".")
    shown = f' class="{html.escape(classes.replace(".", " "))}"' if classes else ""
    for key, value in attributes.items():
        if value is not None:
            shown += f' {key.replace("_", "-")}="{html.escape(str(value))}"'
    return Html(f"<{name}{shown}>{_markup(children)}</{name}>")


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
