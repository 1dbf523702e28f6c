"""When a table makes a row for a new id. A plan takes an entry, or its text, in `[ps.tables]`."""

from ...dialects.errors import PirkitError


class EntryError(PirkitError, ValueError):
    """Paddle raises ValueError for an entry's bad argument."""


class EntryAttr:
    def __init__(self, *words: object) -> None:
        self._words = words

    def _to_attr(self) -> str:
        """Paddle's name for the text form."""
        return ":".join(map(str, self._words))

    __str__ = _to_attr

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(map(repr, self._words[1:]))})"


class ProbabilityEntry(EntryAttr):
    """An id without a row gets one with this probability, at each update that it takes part in."""

    def __init__(self, probability: float) -> None:
        if not isinstance(probability, float) or not 0 < probability < 1:
            raise EntryError(f"probability must be a float above 0 and below 1, not {probability!r}")
        super().__init__("probability_entry", probability)


class CountFilterEntry(EntryAttr):
    """An id gets a row once it has been seen this many times."""

    def __init__(self, count_filter: int) -> None:
        if isinstance(count_filter, bool) or not isinstance(count_filter, int) or count_filter < 0:
            raise EntryError(f"count_filter must be a whole number, 0 or more, not {count_filter!r}")
        super().__init__("count_filter_entry", count_filter)


class ShowClickEntry(EntryAttr):
    """Every id gets a row, which adds up two inputs of the program over the samples that hold the id."""

    def __init__(self, show_name: str, click_name: str) -> None:
        for name in (show_name, click_name):
            if not isinstance(name, str) or not name or ":" in name:
                raise EntryError(f"show_name and click_name must be names of inputs, without a colon, not {name!r}")
        super().__init__("show_click_entry", show_name, click_name)
