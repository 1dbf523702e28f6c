"""Parse the text that Paddle prints into the structure of its JSON. The text keeps six digits of each float."""

import json
import re
import warnings
from typing import Any, NoReturn

from ....dialects.errors import PirkitError, PirkitWarning, ShapeError
from ...limits import MAX_NESTING
from ...locating import OP_LINE
from ..codec import DISTRIBUTED, ELEMENTS, NULL, VERSION, Json, op_tag
from .stacks import LIST, replace_stacks

# A log may have lines of its own between those of a program.
_SPACE = re.compile(r"(?:\s+|(?m:^)[IWEF]\d{4} \d\d:\d\d:.*)*+")
_STRING = re.compile(r'"((?:[^"\\\n]|\\.)*)"')
_VALUE = re.compile(r"%\w+|<<NULL VALUE>>")
_WORD = re.compile(r"[\w.@]+")
_NUMBER = re.compile(r"[-+]?(?:\d+\.?\d*(?:e[-+]?\d+)?|inf|nan)(?![\w.])")
_TENSOR = re.compile(r"(?:builtin\.|pd_op\.)?tensor<((?:-?\d{1,19}x)*)(\w+)>")
_LIST = re.compile(r"(?:pd_op\.)?tensor_array<(\w+)>")
_STACK = re.compile(r"cf\.(?:stack|inlet|outlet)\b")
_SIZES = r"\[([-\d,\s]*)\]"
_DISTRIBUTED = re.compile(
    rf"pd_dist\.tensor<((?:-?\d{{1,19}}x)*)(\w+),\s*mesh_shape:{_SIZES},\s*process_ids:{_SIZES},"
    r"\s*dims_mappings:(\[(?:[-\d,\s]|\[[-\d,\s]*\])*\])[^>\n]*>"
)
_BRACE = re.compile(r"[{}]")
_MARK = re.compile(r"\[id:\d+\]")
_CAST = re.compile(r"\([\w.]+\)")
_PLACE = re.compile(r"Place\((\w+)(?::(\d+))?\)")
_LABEL = re.compile(r"(?:cond|inputs)\s*=")
_NO_INPUTS = re.compile(r"(%\w+)\s*,\s*inputs\s*=\s*(?=\))")
_ELEMENTS = {**{tag: tag for tag in ELEMENTS}, "b": "bool", "u8": "ui8"}
_PLACES = {"undefined": 0, "cpu": 1, "gpu": 2, "gpu_pinned": 3, "xpu": 4}
_ESCAPES = {"n": "\n", "t": "\t", "r": "\r"}
_DIGITS = 6
# The text does not say an attribute's kind. Defined ops know theirs; these run without a definition.
_KINDS = {("pd_op.create_array_like", "val"): "0.a_f32", ("pd_op.assert", "summarize"): "0.a_i64"}


class _TextParser:
    def __init__(self, text: str, file: str, start: int) -> None:
        self.text, self.file, self.position = text, file, start
        self.line, self.counted = 1, 0
        self.ids: dict[str, int] = {"<<NULL VALUE>>": 0}
        self.types: dict[int, Json] = {}
        self.untyped: list[tuple[Json, int, int]] = []
        self.depth, self.rounded = 0, ""

    def fail(self, cause: str) -> NoReturn:
        line, column = (
            self.text.count("\n", 0, self.position) + 1,
            self.position - self.text.rfind("\n", 0, self.position),
        )
        found = self.text[self.position : self.position + 30].partition("\n")[0]
        raise PirkitError(f"{self.file}:{line}:{column}: {cause}, but found {repr(found) if found else 'the end'}")

    def skip_space(self) -> None:
        self.position = _SPACE.match(self.text, self.position).end()  # pyright: ignore[reportOptionalMemberAccess]

    def match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        self.skip_space()
        if found := pattern.match(self.text, self.position):
            self.position = found.end()
        return found

    def peek(self, literal: str) -> bool:
        self.skip_space()
        return self.text.startswith(literal, self.position)

    def accept(self, literal: str) -> bool:
        found = self.peek(literal)
        self.position += len(literal) * found
        return found

    def expect(self, literal: str) -> None:
        if not self.accept(literal):
            self.fail(f"expected {literal!r}")

    def listed(self, closing: str, item: Any) -> list[Any]:
        self.depth += 1
        if self.depth > MAX_NESTING:
            self.fail(f"expected at most {MAX_NESTING} levels of nesting")
        items: list[Any] = []
        while not self.accept(closing):
            if items:
                self.expect(",")
            items.append(item())
        self.depth -= 1
        return items

    def value(self) -> int:
        self.match(_LABEL)
        last = self.match(_NO_INPUTS)
        name = last[1] if last else (self.match(_VALUE) or self.fail("expected a value"))[0]
        return self.ids.setdefault(name, len(self.ids))

    def string(self) -> str:
        found = self.match(_STRING) or self.fail("expected a string")
        return re.sub(r"\\(.)", lambda escape: _ESCAPES.get(escape[1], escape[1]), found[1])

    def type(self) -> Json:
        if found := self.match(_TENSOR) or self.match(_DISTRIBUTED):
            if found[2] not in _ELEMENTS:
                self.position = found.start(2)
                self.fail("expected a dtype")
            shape = [int(size) for size in found[1].split("x")[:-1]]
            dense = {"#": "0.t_dtensor", "D": [{"#": f"0.t_{_ELEMENTS[found[2]]}"}, shape, "NCHW", [], 0]}
            return dense if found.re is _TENSOR else self.distributed(dense, found)
        if found := self.match(_LIST):
            if found[1] not in _ELEMENTS:
                self.position = found.start(1)
                self.fail("expected a dtype")
            return {"#": LIST, "D": [{"#": f"0.t_{_ELEMENTS[found[1]]}"}, [], "NCHW"]}
        if found := self.match(_STACK):
            return {"#": found[0]}
        if self.accept("vec["):
            return {"#": "0.t_vec", "D": self.listed("]", self.type)}
        return NULL if self.accept("<<NULL TYPE>>") else self.fail("expected a dense tensor type")

    def distributed(self, dense: Json, found: re.Match[str]) -> Json:
        try:
            sizes, processes, mapping = json.loads(f"[[{found[3]}], [{found[4]}], {found[5]}]")
        except ValueError:
            self.position = found.start(3)
            self.fail("expected a mesh and a dims_mapping")
        return {"#": DISTRIBUTED, "D": [dense, {"D": [{"D": [sizes, processes, []]}, mapping]}]}

    def skip_braces(self) -> None:
        depth = 0
        for brace in _BRACE.finditer(self.text, self.position):
            if not (depth := depth + (1 if brace[0] == "{" else -1)):
                self.position = brace.end()
                return
        self.fail("expected braces that close")

    def attribute(self) -> Json:
        self.match(_CAST)
        if self.peek('"'):
            return {"#": "0.a_str", "D": self.string()}
        if self.accept("["):
            return {"#": "0.a_array", "D": self.listed("]", self.attribute)}
        if found := self.match(_NUMBER):
            if found[0].lstrip("+-").isdigit() and found[0] != "-0" and len(found[0]) < 21:
                return {"#": "0.a_i32" if abs(int(found[0])) < 2**31 else "0.a_i64", "D": int(found[0])}
            if len(found[0].partition("e")[0].replace(".", "").lstrip("+-0")) == _DIGITS:
                self.rounded = self.rounded or f"{self.file}:{self.line}: {found[0]}"
            return {"#": "0.a_f32", "D": float(found[0])}
        if found := self.match(_PLACE):
            return {"#": "1.a_place", "D": [_PLACES.get(found[1], 0), int(found[2] or 0), ""]}
        word = (self.match(_WORD) or self.fail("expected an attribute's value"))[0]
        return {"#": "0.a_bool", "D": word == "true"} if word in ("true", "false") else {"#": "1.a_dtype", "D": word}

    def entry(self) -> Json:
        name = (self.match(_WORD) or self.fail("expected an attribute's name"))[0]
        self.expect(":")
        if name == "op_dist_attr" and self.peek("{"):
            self.skip_braces()  # the types say it again
            return {"N": name, "AT": NULL}
        return {"N": name, "AT": self.attribute()}

    def block(self) -> Json:
        """After the opening brace."""
        arguments: list[Json] = []
        while self.accept("^" if not arguments else ","):
            if self.peek("%"):
                arguments.append({"#": self.value()})
                if self.accept("{"):
                    self.listed("}", self.entry)
        self.depth += 1
        if self.depth > MAX_NESTING:
            self.fail(f"expected at most {MAX_NESTING} levels of nesting")
        ops: list[Json] = []
        while not self.accept("}"):
            ops.append(self.op())
        self.depth -= 1
        return {"args": arguments, "ops": ops}

    def op(self) -> Json:
        self.skip_space()
        self.line += self.text.count("\n", self.counted, self.position)
        self.counted, start = self.position, (self.line, self.position - self.text.rfind("\n", 0, self.position))
        self.expect("(")
        results = self.listed(")", self.value)
        self.expect("=")
        name = self.string()
        self.match(_MARK)
        self.expect("(")
        operands = self.listed(")", self.value)
        raw: Json = {"#": op_tag(name), "line": start, "I": [{"%": id} for id in operands], "A": []}
        self.expect("{")
        if name == "pd_op.while":
            return self.loop(raw, operands, results)
        raw["A"] = self.listed("}", self.entry)
        for entry in (entry for entry in raw["A"] if (name, entry["N"]) in _KINDS):
            entry["AT"] = {**entry["AT"], "#": _KINDS[name, entry["N"]]}
        if self.accept(":"):
            self.expect("(")
            self.types.update(zip(operands, self.listed(")", self.type)))
        self.expect("->")
        raw["O"] = []
        for id in results:
            self.accept(",")
            raw["O"].append({"%": id, "TT": self.types.setdefault(id, self.type())})
        if name in ("pd_op.if", "pd_op.pylayer"):
            raw["regions"] = []
            while (not raw["regions"] or self.accept("else")) and self.accept("{"):
                raw["regions"].append({"blocks": [self.block()]})
        return self.parameter(raw) if name == "builtin.parameter" else raw

    def loop(self, raw: Json, operands: list[int], results: list[int]) -> Json:
        """The text gives a loop no types. They show where its values are used, or else they are its inputs'."""
        body = self.block()
        raw["regions"], raw["O"] = [{"blocks": [body]}], [{"%": id} for id in results]
        if not len(body["args"]) == len(results) == len(operands) - 1:
            self.fail("expected a loop with as many arguments and results as inputs")
        for argument, result, initial in zip(body["args"], raw["O"], operands[1:]):
            self.untyped += [(result, result["%"], argument["#"]), (argument, argument["#"], initial)]
        return raw

    def parameter(self, raw: Json) -> Json:
        values = {entry["N"]: entry["AT"].get("D") for entry in raw["A"]}
        if len(raw["O"]) != 1 or "parameter_name" not in values:
            self.fail("expected a parameter with one result and a parameter_name before this")

        def flag(name: str, default: bool) -> bool:
            return values[name] != [{"#": "0.a_bool", "D": False}] if name in values else default

        flags = [flag("is_distributed", False), flag("is_parameter", True), flag("need_clip", True)]
        more = [flag("persistable", True), flag("stop_gradient", False), flag("trainable", True)]
        return {"#": "p", "line": raw["line"], "A": [*flags, values["parameter_name"]], "O": raw["O"][0], "OA": more}

    def program(self) -> Json:
        block = self.block()
        fallback = {id: other for _, id, other in self.untyped}
        for holder, id, _ in self.untyped:
            for _ in range(len(fallback)):
                id = id if id in self.types else fallback.get(id, id)
                if id in self.types:
                    break
            holder["TT"] = self.types.get(id, NULL)
        if '"cf.stack_create"' in self.text:
            try:
                replace_stacks(block, len(self.ids))
            except ShapeError as error:
                raise PirkitError(f"{self.file}:{error}") from None
        return {"base_code": {"magic": "pir", "version": VERSION}, "program": {"regions": [{"blocks": [block]}]}}


def parse_paddle_text(text: str, file: str) -> Json:
    """The first program in the text, which may be a log."""
    first = OP_LINE.search(text)
    parser = _TextParser(text, file, first.start() if first else 0)
    if not text[: parser.position].rstrip().endswith("{"):
        parser.fail("expected a program that opens with '{'")
    document = parser.program()
    if parser.rounded:
        message = f"{parser.rounded} may be rounded: Paddle prints {_DIGITS} digits of a number; its JSON is exact"
        warnings.warn(message, PirkitWarning, stacklevel=2)
    return document
