"""Numbers, strings and lists in the custom syntax."""

import math
import re
from typing import Any

from xdsl.dialects.builtin import BytesAttr, StringAttr
from xdsl.parser import AttrParser

_WORDS: dict[str, Any] = {"true": True, "false": False, "inf": math.inf, "nan": math.nan}
_IDENTIFIER = re.compile(r"[A-Za-z][A-Za-z0-9_]*")


def quote(text: str) -> str:
    """A string literal in which names stay readable, whatever their alphabet."""
    if text.isprintable() and '"' not in text and "\\" not in text:
        return f'"{text}"'
    escaped = (c if c.isprintable() and c not in '"\\' else "".join(f"\\{b:02X}" for b in c.encode()) for c in text)
    return f'"{"".join(escaped)}"'


def show_name(name: str) -> str:
    return name if _IDENTIFIER.fullmatch(name) else quote(name)


def text_of(attribute: StringAttr | BytesAttr) -> str:
    """xDSL reads an escaped non-ASCII string back as bytes."""
    return attribute.data if isinstance(attribute, StringAttr) else attribute.data.decode(errors="replace")


def show_float(value: Any) -> str:
    """The shortest text that gives the value back, with the dot that MLIR's lexer needs."""
    mantissa, marker, exponent = str(value).partition("e")
    return f"{mantissa}.0e{exponent}" if marker and "." not in mantissa else str(value)


def parse_optional_text(parser: AttrParser) -> str | None:
    if (text := parser.parse_optional_str_literal()) is not None:
        return text
    found = parser.parse_optional_bytes_literal()
    return None if found is None else found.decode(errors="replace")


def parse_name(parser: AttrParser) -> str:
    text = parse_optional_text(parser)
    return parser.parse_identifier() if text is None else text


def parse_literal(parser: AttrParser) -> Any:
    if (text := parse_optional_text(parser)) is not None:
        return text
    negative = parser.parse_optional_punctuation("-") is not None
    if (word := parser.parse_optional_identifier()) is not None:
        value = _WORDS.get(word, word)
    else:
        value = parser.parse_number()
    if negative and isinstance(value, str):
        parser.raise_error("expected a number")
    return -value if negative else value
