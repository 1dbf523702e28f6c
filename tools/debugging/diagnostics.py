"""`--verify-diagnostics`: hold errors and warnings against the comments that expect them, as MLIR does."""

import contextlib
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from ...dialects.errors import PirkitError, PirkitWarning

_COMMENT = re.compile(r"//[\s/]*(?=expected-\w+(-re)?\s*[@{])")
_EXPECTATION = re.compile(
    r"""expected-(?P<kind>error|warning|remark|note)(?P<is_regex>-re)?
    \s*(?:@(?P<where>[+-]\d{1,9}|above|below|unknown))?
    \s*\{\{(?P<text>.*)\}\}\s*$""",
    re.VERBOSE,
)
_HOLE = re.compile(r"\{\{(.*?\}*)\}\}")


class Diagnostic(NamedTuple):
    kind: str
    line: int | None
    """None if it names no line of the file."""
    text: str


@dataclass(frozen=True)
class Expectation:
    kind: str
    line: int | None
    text: str
    pattern: re.Pattern[str]
    written_at: int

    def is_met_by(self, found: Diagnostic) -> bool:
        return (self.kind, self.line) == (found.kind, found.line) and bool(self.pattern.search(found.text))


def _pattern(text: str, is_regex: bool) -> re.Pattern[str]:
    """In the `-re` form, only what stands in double braces is a regular expression."""
    parts = _HOLE.split(text) if is_regex else [text]
    return re.compile("".join(f"(?:{part})" if index % 2 else re.escape(part) for index, part in enumerate(parts)))


def _line_meant(where: str | None, line: int, commented: set[int]) -> int | None:
    """`@above` and `@below` pass over other lines that expect something."""
    if where == "unknown":
        return None
    if where not in ("above", "below"):
        return line + int(where or 0)
    while line in commented:
        line += 1 if where == "below" else -1
    return line


class Expectations:
    """Those of one file. It is false if the file has none."""

    def __init__(self, text: str, file: str) -> None:
        self.file = file
        self.mismatches: list[str] = []
        lines = text.split("\n") if "expected-" in text else []
        comments = {number: _COMMENT.search(line) for number, line in enumerate(lines, 1)}
        commented = {number for number, comment in comments.items() if comment}
        self.expected = [self._read(comment, number, commented) for number, comment in comments.items() if comment]

    def __bool__(self) -> bool:
        return bool(self.expected)

    def _read(self, comment: re.Match[str], line: int, commented: set[int]) -> Expectation:
        found = _EXPECTATION.match(comment.string, comment.end())
        if found is None:
            raise PirkitError(f"{self.file}:{line}: an expectation has the form `expected-error @+1 {{{{text}}}}`")
        try:
            pattern = _pattern(found["text"], bool(found["is_regex"]))
        except re.error as error:
            raise PirkitError(f"{self.file}:{line}: this is no regular expression: {error.msg}") from None
        return Expectation(found["kind"], _line_meant(found["where"], line, commented), found["text"], pattern, line)

    @contextlib.contextmanager
    def checking(self, lines: range) -> Iterator[None]:
        """Around the work on one part of the file. An error ends that work, and goes no further."""
        found: list[Diagnostic] = []
        with warnings.catch_warnings(record=True, action="always", category=PirkitWarning) as caught:
            try:
                yield
            except PirkitError as error:
                found.append(self._placed("error", str(error)))
        for warning in caught:
            if issubclass(warning.category, PirkitWarning):
                found.append(self._placed("warning", str(warning.message)))
            else:
                warnings.showwarning(warning.message, warning.category, warning.filename, warning.lineno)
        self._compare([each for each in self.expected if each.written_at in lines], found)

    def _placed(self, kind: str, message: str) -> Diagnostic:
        """A message belongs to the first line that it names. The file's name is no part of its text."""
        place = re.compile(rf"(?<!\S){re.escape(self.file)}(?::(\d+))?(?::\d+)?: ")
        line = next((int(number) for number in place.findall(message) if number), None)
        return Diagnostic(kind, line, place.sub("", message))

    def _compare(self, expected: list[Expectation], found: list[Diagnostic]) -> None:
        for diagnostic in found:
            if not any(each.is_met_by(diagnostic) for each in expected):
                place = f"{self.file}:{diagnostic.line}" if diagnostic.line else f"{self.file}: @unknown"
                self.mismatches.append(f"{place}: unexpected {diagnostic.kind}: {diagnostic.text}")
        for each in expected:
            if not any(map(each.is_met_by, found)):
                self.mismatches.append(
                    f'{self.file}:{each.written_at}: expected {each.kind} "{each.text}" was not produced'
                )

    def expect_all_met(self) -> None:
        if self.mismatches:
            raise PirkitError("\n".join(["the diagnostics are not as expected", *self.mismatches]))
