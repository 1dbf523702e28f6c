"""`--view-op-graph`: the dataflow as Graphviz text, with layers and regions as clusters."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, SSAValue

from ...analysis.training_step import Role, is_grad_op, roles_of
from ...dialects.define.definition import AT_RUN_TIME, pd
from ...dialects.define.signature import REQUIRED
from ...dialects.dist.jobs import JobOp, is_pipelined
from ...dialects.errors import PirkitError, suggest
from ...dialects.interface import is_state
from ...dialects.ir.control_flow import GroupOp, YieldOp
from ...dialects.ir.operation import DefinedOp, is_op
from ...dialects.ir.program import functions
from ...dialects.types import is_absent, meta_of_type, show_shape
from ..report.names import Names, op_name

MOST_NODES = 300
"""Beyond this a picture is slow to lay out and too large to read, so layers are closed unless the user says not."""
_MOST_LINES, _MOST_CHARACTERS = 10, 60
_LAYER, _ENDS, _COMMUNICATION, _PLAIN = "#dbe7f5", "#dff0d8", "#fde3c3", "white"


class _Group(NamedTuple):
    """A layer, or a region; two regions of one label differ in `key`."""

    label: str
    key: object = None


_Path = tuple[_Group, ...]
_Node = Operation | _Path
"""An op, or a closed group."""
_PHASES = {role: _Group(label, role) for role, label in zip(Role, ("forward", "backward", "update"))}


def _quoted(lines: Sequence[str]) -> str:
    """Graphviz reads backslashes and HTML entities even in quotes."""
    shown: list[str] = []
    for line in lines:
        line = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in line)
        line = line if len(line) <= _MOST_CHARACTERS else f"{line[: _MOST_CHARACTERS - 3]}..."
        shown.append(line.replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;"))
    return '"' + "\\n".join(shown) + '"'


def _type_of(value: SSAValue) -> str:
    tensor = meta_of_type(value.type)
    return f"{show_shape(tensor.shape)} {tensor.dtype.name}" if tensor else str(value.type)


def _settings(op: DefinedOp) -> Iterator[str]:
    if is_op(op, pd.data, pd.parameter, pd.fetch, pd.write_back):
        yield op["name"]
        return
    for spec in op.DEFINITION.attributes:
        value = op[spec.name]
        if value is not AT_RUN_TIME and (spec.default is REQUIRED or repr(value) != repr(spec.default)):
            yield f"{spec.name} = {spec.kind.show(value)}"


def _label(op: Operation) -> list[str]:
    """State is a line in each op that reads it: as nodes, weights would be most of the picture."""
    lines = list(_settings(op)) if isinstance(op, DefinedOp) else []
    for value in op.operands:
        if isinstance(state := value.owner, DefinedOp) and is_state(state):
            lines.append(f"{state['name']}: {show_shape(state['shape'])}")
    if len(lines) > _MOST_LINES:
        lines[_MOST_LINES:] = [f"and {len(lines) - _MOST_LINES} more"]
    results = [value for value in op.results if value.first_use] or [v for v in op.results[:1] if not is_absent(v)]
    types = dict.fromkeys(f"→ {_type_of(value)}" for value in results)
    return [op_name(op), *lines, *list(types)[:_MOST_LINES]]


def _colour(op: Operation) -> str:
    if is_op(op, pd.data, pd.fetch, pd.write_back):
        return _ENDS
    return _COMMUNICATION if op.name.startswith(("dist.", "ps.")) else _PLAIN


def _layers_in(path: str) -> list[str]:
    return [layer for layer in path.split("/") if layer]


def _phases(function: func.FuncOp) -> dict[Operation, _Path]:
    """Of a training step. A layer drawn with its own gradient would make every edge a cycle."""
    if len(function.body.blocks) > 1 or is_pipelined(function) or not is_grad_op(function):
        return {}
    return {op: (_PHASES[role],) for op, role in roles_of(function).items()}


class _Graph:
    """Where each op belongs, and what it reads."""

    def __init__(self, module: ModuleOp) -> None:
        self.paths: dict[Operation, _Path] = {}
        self.layers: dict[Operation, list[str]] = {}
        self.edges: list[tuple[Operation, Operation]] = []
        self._phases: dict[Operation, _Path] = {}
        found = functions(module)
        for function in found:
            self._phases = _phases(function)
            outer = (_Group(f"@{function.sym_name.data}", function),) if len(found) > 1 else ()
            for block in function.body.blocks:
                self._add_block(block, Names(block), outer, [])

    def _add_block(self, block: Block, names: Names, outer: _Path, outer_layers: list[str]) -> None:
        owner = block.parent_op()
        for op in block.ops:
            is_silent_end = isinstance(op, YieldOp) and isinstance(owner, JobOp | GroupOp)
            if is_silent_end or isinstance(op, func.ReturnOp) or (is_state(op) and op.results[0].first_use):
                continue
            layer = names.layer_of(op.operands[0]) if is_op(op, pd.write_back) else names.layers.get(op, "")
            layers = _layers_in(layer) or outer_layers
            inner = layers[len(outer_layers) :] if layers[: len(outer_layers)] == outer_layers else layers
            path = (*outer, *self._phases.get(op, ()), *map(_Group, inner))
            if not isinstance(op, JobOp | GroupOp):
                self._add_op(op, names, path, layers)
            if isinstance(op, YieldOp) and owner is not None:
                self.edges.append((op, owner))
            for index, region in enumerate(op.regions):
                label = f"job {op.kind}, stage {op.stage}" if isinstance(op, JobOp) else op_name(op)
                for each in region.blocks:
                    self._add_block(each, names, (*path, _Group("else" if index else label, region)), layers)

    def _add_op(self, op: Operation, names: Names, path: _Path, layers: list[str]) -> None:
        self.paths[op], self.layers[op] = path, layers
        for value in op.operands:
            source = names.inner(value).owner
            maker = source.parent_op() if isinstance(source, Block) else source
            if maker is not None and maker in self.paths:
                self.edges.append((maker, op))

    def within(self, layer: str) -> dict[Operation, _Path]:
        """The ops of a layer, with their paths."""
        wanted = _layers_in(layer)
        ops = [op for op, layers in self.layers.items() if layers[: len(wanted)] == wanted]
        if not ops:
            known = {"/" + "".join(f"{name}/" for name in layers) for layers in self.layers.values()}
            raise PirkitError(f"--graph-layer: there is no layer {layer!r}{suggest(layer, known)}")
        return {op: self.paths[op] for op in ops}


def _closed(paths: dict[Operation, _Path], depth: int) -> dict[Operation, _Node]:
    """Each op's node. A group of one op is drawn as that op."""
    sizes = Counter(path[:depth] for path in paths.values() if len(path) >= depth)
    return {op: path[:depth] if sizes[path[:depth]] > 1 else op for op, path in paths.items()}


def _closed_to_fit(paths: dict[Operation, _Path]) -> dict[Operation, _Node]:
    """First the update is closed, and then the layers from the innermost, but never so that the model is one box."""
    nodes: dict[Operation, _Node] = {op: op for op in paths}
    if len(nodes) <= MOST_NODES:
        return nodes
    update = _PHASES[Role.OPTIMIZE]
    in_update = {op: path[: path.index(update) + 1] for op, path in paths.items() if update in path}
    rest = {op: path for op, path in paths.items() if op not in in_update}
    for depth in range(max(map(len, rest.values()), default=0) + 1, 0, -1):
        closed = _closed(rest, depth)
        if len(set(closed.values())) == 1:
            break
        nodes = closed | in_update
        if len(set(nodes.values())) <= MOST_NODES:
            break
    return nodes


class _Drawing:
    def __init__(self, paths: dict[Operation, _Path], nodes: dict[Operation, _Node]) -> None:
        self.nodes, self.paths = nodes, paths
        self.ids: dict[_Node, str] = {}
        self._clusters = itertools.count()
        self._members: dict[_Path, list[str]] = defaultdict(list)
        self._children: dict[_Path, dict[_Path, None]] = defaultdict(dict)
        contents: dict[_Node, list[Operation]] = defaultdict(list)
        for op, node in self.nodes.items():
            contents[node].append(op)
        for node, ops in contents.items():
            if isinstance(node, Operation):
                self._add(node, paths[node], _label(node), f'fillcolor="{_colour(node)}"')
            else:
                commonest = Counter(map(op_name, ops)).most_common(3)
                lines = [node[-1].label, f"{len(ops)} ops", *(f"{count} {name}" for name, count in commonest)]
                self._add(node, node[:-1], lines, f'shape=box3d, fillcolor="{_LAYER}"')

    def _add(self, node: _Node, path: _Path, lines: Sequence[str], style: str) -> None:
        self.ids[node] = f"n{len(self.ids)}"
        self._members[path].append(f"{self.ids[node]} [label={_quoted(lines)}, {style}];")
        for length in range(len(path)):
            self._children[path[:length]][path[: length + 1]] = None

    def _id_of(self, op: Operation) -> str:
        node = self.nodes.get(op, op)
        if node not in self.ids:
            self._add(op, (), _label(op), "style=dashed")  # outside the layer that is drawn
        return self.ids[node]

    def edges(self, edges: Sequence[tuple[Operation, Operation]]) -> list[str]:
        shown = [(maker, reader) for maker, reader in edges if maker in self.nodes or reader in self.nodes]
        styles = {(self._id_of(maker), self._id_of(reader)): self._style(maker, reader) for maker, reader in shown}
        return [f"{tail} -> {head}{style};" for (tail, head), style in styles.items() if tail != head]

    def _style(self, maker: Operation, reader: Operation) -> str:
        """What one phase keeps for another is pale: those edges are long, and would hide the rest."""
        phases = {group for op in (maker, reader) for group in self.paths.get(op, ()) if isinstance(group.key, Role)}
        return " [color=gray80]" if len(phases) > 1 else ""

    def cluster(self, path: _Path) -> Iterator[str]:
        yield from self._members[path]
        for child in self._children[path]:
            yield f"subgraph cluster_{next(self._clusters)} {{"
            yield f"  label={_quoted([child[-1].label])};"
            yield from (f"  {line}" for line in self.cluster(child))
            yield "}"


def draw(module: ModuleOp, layer: str | None = None, depth: int | None = None) -> str:
    """Groups that are `depth` deep are closed: each is one box."""
    if depth is not None and depth < 1:
        raise PirkitError(f"--graph-depth is at least 1, not {depth}")
    graph = _Graph(module)
    paths = graph.paths if layer is None else graph.within(layer)
    drawing = _Drawing(paths, _closed(paths, depth) if depth else _closed_to_fit(paths))
    title = [f"{len(paths)} ops"]
    if depths := [len(node) for node in drawing.ids if isinstance(node, tuple)]:
        title.append(f"boxes are closed at --graph-depth {max(depths)}")
    edges = drawing.edges(graph.edges)
    lines = [
        f'graph [label={_quoted(title)}, labelloc=t, fontname=Helvetica, color="#8899aa", newrank=true, ranksep=0.3];',
        "node [shape=box, style=filled, fontname=Helvetica, fontsize=10];",
        *drawing.cluster(()),
        *edges,
    ]
    return "digraph program {\n" + "".join(f"  {line}\n" for line in lines) + "}\n"
