"""One op of a rank's program. Most run unchanged on shards; the others know their local sizes or their position."""

from collections.abc import Callable, Sequence
from typing import Any

from ....dialects.define.call import Call
from ....dialects.define.definition import pd
from ....dialects.define.dims import flatten
from ....dialects.errors import ShapeError
from ....dialects.types import Meta, is_float, meta, meta_of_type
from ..algebra.numbers import Number, is_unknown
from ..algebra.terms import Shape, Term
from ..meanings.evaluation import Meanings, without_fed
from ..meanings.movement import positions
from . import routing
from .collectives import COLLECTIVES, collective, listed_sizes, position
from .mesh import Ranks
from .reshapes import expanded, hides_split, reshaped
from .shards import NeedsBody, on_shards
from .values import Fault, Held, Ids, Local, listed

Known = Held | Local | Ids
Results = Sequence[Known | Fault | None]
_PASSING = {"dist.wait", "dist.shard_tensor", "dist.reshard", "pd_op.depend", "pd_op.assign"}
_RESHAPES = [
    "reshape",
    "flatten",
    "squeeze",
    "unsqueeze",
    "reshape_grad",
    "flatten_grad",
    "squeeze_grad",
    "unsqueeze_grad",
]
_CONVOLUTIONS = ("conv2d", "conv3d", "depthwise_conv2d", "conv2d_transpose")


class LocalOps:
    def __init__(self, meanings: Meanings, ranks: Ranks) -> None:
        self.meanings, self.ranks, self.terms = meanings, ranks, meanings.terms
        self._routing = routing.Routing(meanings, ranks)
        self.has_guessed = False
        """A reading of a reshape is always true, but after the wrong one a right program may seem faulty."""
        self._rules: dict[str, Callable[[Call, Sequence[Known], Sequence[Meta | None]], Results | None]] = {
            **dict.fromkeys(_RESHAPES, self._reshape),
            **dict.fromkeys([*_CONVOLUTIONS, *(f"{name}_grad" for name in _CONVOLUTIONS)], self._convolution),
            **dict.fromkeys(["expand", "expand_as"], self._expand),
            **dict.fromkeys(["expand_grad", "expand_as_grad"], self._expand_grad),
            **dict.fromkeys(["shape", "shape64"], self._shape),
            **dict.fromkeys(["dropout", "bernoulli", "poisson"], self._draw),
            **dict.fromkeys(["flash_attn", "flash_attn_grad"], self._attend),
            **dict.fromkeys(["c_embedding", "c_embedding_grad"], self._lookup),
            **dict.fromkeys(routing.MOVES, self._move),
            **{name + suffix: self._index for name in (*routing.READS, *routing.WRITES) for suffix in ("", "_grad")},
            "nonzero": self._nonzero,
            "full_with_tensor": self._full,
            "scale": self._scale,
            "subtract": self._subtract,
            "where": self._where,
        }

    def apply(self, call: Call, operands: Sequence[Known], declared: Sequence[Meta | None]) -> Results:
        name = call.op.name
        if name in _PASSING:
            return operands[:1]
        if name.startswith("dist."):
            return self._on_mesh(call, operands)
        if shape_only := call.shape_only:
            operands = [self._outline(x) if index in shape_only else x for index, x in enumerate(operands)]
        is_plain = all(type(x) is Held and x.is_whole for x in operands)
        rule = None if is_plain and not self.ranks.ways else self._rules.get(call.op.short_name)
        try:
            found = rule and rule(call, operands, declared)
            return found if found is not None else self._by_relation(call, operands, declared)
        except ShapeError as error:
            raise Fault(f"the verifier cannot follow its shapes: {listed([str(error)])}") from None

    def _outline(self, x: Known) -> Held:
        """Of a value whose data is not read. If it is split, that stays as a hint for reshapes."""
        if isinstance(x, Local):
            if any(map(is_unknown, x.term.shape)):
                raise Fault("the verifier cannot follow a shape that depends on the rank's position")
            return Held.whole(x.term)
        held = x.held if isinstance(x, Ids) else x
        return held._replace(partial=frozenset(), kind="sum") if held.partial else held

    def _blank(self, x: Held) -> Held:
        return self.ranks.settled(Held.whole(self.terms.constant(0, x.local)))

    def _by_relation(
        self, call: Call, operands: Sequence[Known], declared: Sequence[Meta | None], unsplit: Call | None = None
    ) -> Results:
        if call.op.has_list_result and call.op.is_fused and call.body:
            return self._by_body(call, operands)
        if not all(type(x) is Held for x in operands):
            return self._formula(call, operands, declared)
        held: list[Any] = list(operands)
        if call.operand_count < len(held) and all(x.is_whole for x in held[call.operand_count :]):
            call, _ = self.meanings.with_constants(call, [x.term for x in held])
            held = held[: len(call.metas)]
        try:
            return on_shards(self.meanings, self.ranks, call, held, declared, unsplit)
        except Fault as fault:
            if unsplit is None and any(any(held[index].axes) for index in call.shape_only):
                # Any value of the right local shape serves as an operand whose data is not read.
                blank = [self._blank(x) if index in call.shape_only else x for index, x in enumerate(held)]
                if blank != held:
                    return self._by_relation(call, blank, declared)
            if call.body is None or not (call.op.is_fused or isinstance(fault, NeedsBody)):
                raise
            found = self._by_body(call, held)
            if all(isinstance(x, Fault) or x is None for x in found):
                fault.is_certain = any(isinstance(x, Fault) and x.is_certain for x in found)
                raise
            if isinstance(fault, NeedsBody):
                self.ranks.note = fault.text
            return found

    def _by_body(self, call: Call, operands: Sequence[Known]) -> Results:
        body = call.body
        assert body is not None
        values: dict[Any, Any] = dict(zip(body.block.args, operands))
        for op in body.ops:
            inputs = [values[value] for value in op.operands]
            fault = next((x for x in inputs if isinstance(x, Fault)), None)
            if fault is None:
                try:
                    made = self.apply(op.call, inputs, [meta_of_type(result.type) for result in op.results])
                    values.update(zip(op.results, made))
                    continue
                except Fault as error:
                    arguments: dict[object, str] = {x: f"{{{x.index}}}" for x in body.block.args}
                    names = [arguments.get(x, "a value inside") for x in op.operands]
                    fault = Fault(error.text.format(*names), error.is_certain)
            values.update(dict.fromkeys(op.results, fault))
        return [None if value is None else values[value] for value in flatten(body.results)]

    def _formula(self, call: Call, operands: Sequence[Known], declared: Sequence[Meta | None]) -> Results:
        terms = [x.term for x in operands if isinstance(x, Local) or (isinstance(x, Held) and x.is_whole)]
        if len(terms) < len(operands):
            index = next(index for index, x in enumerate(operands) if not isinstance(x, Held))
            raise Fault(f"the verifier cannot follow this use of {{{index}}}, which depends on the rank's position")
        results = self.meanings.apply(call, terms, declared)
        if any(is_unknown(size) for x in results if x for size in x.shape):
            raise Fault("the verifier cannot follow a shape that depends on the rank's position")
        return [x and self.ranks.from_formula(x) for x in results]

    def _on_mesh(self, call: Call, operands: Sequence[Known]) -> Results:
        name, ranks = call.op.name, self.ranks
        if name in COLLECTIVES and not isinstance(operands[0], Ids):
            return [collective(ranks, call, operands[0])]
        if name == "dist.axis_index":
            return [ranks.from_formula(position(ranks, ranks.real(call.attributes["over"].names)))]
        if name == "dist.span":
            axes, size = ranks.real(call.attributes["over"].names), call.attributes["size"]
            numbers = ranks.start(size, axes), ranks.part(size, axes)
            return [ranks.from_formula(self.terms.constant(number)) for number in numbers]
        raise Fault("the verifier does not know this op")

    def _fed(self, call: Call, operands: Sequence[Known]) -> list[Term]:
        """The operands that supply attributes."""
        fed = operands[call.operand_count :]
        terms = [x.term for x in fed if isinstance(x, Local) or (isinstance(x, Held) and x.is_whole)]
        if len(terms) < len(fed):
            raise Fault("the verifier cannot follow an attribute that is split or partial")
        return terms

    def _local_shape(self, call: Call, operands: Sequence[Known], declared: Sequence[Meta | None]) -> Shape | None:
        """Of the result of an op that only its operands' shapes decide. None if all ranks do just the same."""
        tensors = [x for x in operands[: call.operand_count] if isinstance(x, Held)]
        if len(tensors) < call.operand_count or all(isinstance(x, Held) and x.is_whole for x in operands):
            return None
        fed = self._fed(call, operands)
        for x, term in zip(operands[call.operand_count :], fed):
            if isinstance(x, Local) and not all(map(self.ranks.is_size, self.meanings.elements(term))):
                raise Fault("the verifier cannot follow a shape that depends on the rank's position")
        (found,) = self.meanings.apply(call, [*(self.terms.constant(0, x.local) for x in tensors), *fed], declared)
        if found is None or not found.is_uniform:
            raise Fault(f"{{0}} is {tensors[0]}, and the verifier cannot follow its shards into this shape")
        return found.shape

    def _reshape(self, call: Call, operands: Sequence[Known], declared: Sequence[Meta | None]) -> Results | None:
        if isinstance(ids := operands[0], Ids):
            (found,) = self._reshape(call, [ids.held, *operands[1:]], declared) or [None]
            if not isinstance(found, Held):
                return None
            return [routing.with_start(found, self.terms.reshape(ids.start, found.term.shape))]
        local = self._local_shape(call, operands, declared)
        x, like = operands[call.operand_count - 1], operands[0]
        if not isinstance(x, Held) or not isinstance(like, Held):
            return None
        if local is None:
            (found,) = self._by_relation(call, operands, declared)
            if isinstance(found, Held) and found.term.shape not in self.meanings.sizes.seen.get(found.term.node, ()):
                self.has_guessed |= hides_split(x.term, found.term.shape)
            return [found]
        hints: dict[int, int] = {}
        if call.op.forward is not None:
            hints = {dim: like.axes.index(axes) for dim, axes in enumerate(x.axes) if axes and axes in like.axes}
        elif call.op is not pd.reshape and (relation := call.relation) and (out := relation.results[0]):
            hints = {dim: out.index(factor) for dim, factor in enumerate(relation.operands[0]) if factor in out}
        found, is_guess = reshaped(self.meanings.sizes, self.ranks, x, local, hints)
        self.has_guessed |= is_guess
        return [found]

    def _expand(self, call: Call, operands: Sequence[Known], declared: Sequence[Meta | None]) -> Results | None:
        local, x = self._local_shape(call, operands, declared), operands[0]
        return [expanded(self.ranks, x, local)] if local is not None and isinstance(x, Held) else None

    def _full(self, call: Call, operands: Sequence[Known], declared: Sequence[Meta | None]) -> Results | None:
        local, value = self._local_shape(call, operands, declared), operands[0]
        if local is None or not isinstance(value, Held):
            return None
        (scalar,) = self._by_relation(without_fed(call, {"shape": ()}), [value], declared)
        return [expanded(self.ranks, scalar, local)] if isinstance(scalar, Held) else None

    def _expand_grad(self, call: Call, operands: Sequence[Known], declared: Sequence[Meta | None]) -> Results:
        """It sums as the gradient of an addition does, which has no sizes among its attributes."""
        x, incoming = operands[:2]
        summing = Call.of(pd.add_grad, [meta(call.metas[0].shape, call.metas[1].dtype), *[call.metas[1]] * 2], {})
        return self._by_relation(summing, [x, self._outline(incoming), incoming], declared)[:1]

    def _shape(self, call: Call, operands: Sequence[Known], declared: Sequence[Meta | None]) -> Results | None:
        (x,) = operands
        assert isinstance(x, Held)
        (found,) = self.meanings.apply(call, [self.terms.constant(0, x.local)], declared)
        assert found is not None
        return [Local(found) if any(map(self.ranks.varying, x.local)) else Held.whole(found)]

    def _draw(self, call: Call, operands: Sequence[Known], declared: Sequence[Meta | None]) -> Results | None:
        """Each rank must draw at its shard's positions in the whole tensor."""
        x, count = operands[0], call.operand_count
        fed = self.meanings.fed(call, [*[self.terms.constant(0)] * count, *self._fed(call, operands)])
        if not isinstance(x, Held) or fed is None or set(fed) - {"offset"}:
            return None
        offset = fed.get("offset", call.attributes["offset"]) or (0,) * len(x.local)
        unsplit = without_fed(call, {"offset": ()})
        if call.attributes.get("is_test") or call.attributes.get("p") == 0:
            return self._by_relation(unsplit, operands[:count], declared, unsplit)
        if x.is_whole and not any(map(is_unknown, offset)):
            return None
        for dim, start in enumerate(offset):
            x = self._starting_at(x, dim, start, "so it draws other numbers than the whole tensor does")
        return self._by_relation(unsplit, [x, *operands[1:count]], declared, unsplit)

    def _attend(self, call: Call, operands: Sequence[Known], declared: Sequence[Meta | None]) -> Results | None:
        """With dropout on a shard, the seed ends in where the rank's samples and heads start."""
        index = call.named(range(len(operands)))["seed_offset" if call.op.forward else "fixed_seed_offset"]
        if index is None:
            return None
        q, k, given = *operands[:2], operands[index]
        if not (isinstance(given, Local) and given.term.shape == (4,) and isinstance(q, Held) and isinstance(k, Held)):
            return None
        if q.axes[1] or k.axes[1]:
            return None
        for dim, start in zip((0, 2), self.meanings.elements(given.term)[2:]):
            q = self._starting_at(q, dim, start, "so it draws other numbers than the whole tensor does")
        seed = Held.whole(self.terms.take(given.term, 0, 0, 2))
        metas = (*call.metas[:index], meta([2], call.metas[index].dtype), *call.metas[index + 1 :])
        unsplit = call.with_metas(metas)
        held: list[Any] = [q, *operands[1:index], seed, *operands[index + 1 :]]
        for unread in unsplit.shape_only:
            held[unread] = Held.whole(self.terms.constant(0, q.term.shape))
        return self._by_relation(unsplit, held, declared, unsplit)

    def _starting_at(self, x: Held, dim: int, start: Number, consequence: str) -> Held:
        """The shards of one dimension must start there. If it repeats, that tells how it is split."""
        ranks = self.ranks
        size, axes = ranks.starts.get(start, (x.term.shape[dim], ()))
        if axes and x.term.stored[dim] == 1 and ranks.part(size, axes) == x.local[dim]:
            x = x.with_dim(dim, x.local[dim], axes, size)
        size, axes, local = x.term.shape[dim], x.axes[dim], x.local[dim]
        if start == ranks.start(size, axes) and local == ranks.part(size, axes):
            return x
        ranks.expect_in_order(local)
        if axes and start == self._start_from_sizes(local, axes):
            return x
        text = f"dimension {dim} is {Held(x.term, x.local, x.axes)} but its start is not that of the rank's shard"
        raise Fault(f"{text}, {consequence}", is_certain=not start or start in ranks.starts)

    def _start_from_sizes(self, local: int, axes: tuple[str, ...]) -> Number:
        """The sum of the sizes on earlier ranks."""
        count = self.ranks.count(axes)
        comparison = Call.of(pd.less_than, [meta([count], "int64"), meta([], "int64")], {})
        (is_before,) = self.meanings.apply(comparison, [positions(self.terms, count), position(self.ranks, axes)])
        assert is_before is not None
        return self.terms.sum(self.terms.multiply(listed_sizes(self.ranks, local, axes), is_before), [0]).scale

    def _scale(self, call: Call, operands: Sequence[Known], declared: Sequence[Meta | None]) -> Results | None:
        """Each rank adds the bias to its part of a sum."""
        x, bias = operands[0], call.attributes["bias"]
        if not (isinstance(x, Held) and x.partial and x.kind == "sum" and bias and is_float(call.metas[0].dtype)):
            return None
        (scaled,) = self._by_relation(call.with_attributes(bias=0.0), operands, declared)
        (added,) = self.meanings.apply(call, [self.terms.constant(0, x.term.shape), *self._fed(call, operands)])
        assert isinstance(scaled, Held) and added is not None
        count = self.ranks.count(list(x.partial))
        self.ranks.note = f"{{0}} is {x}, so the bias counts {count} times"
        return [scaled._replace(term=self.terms.add(scaled.term, added.times(count)))]

    def _subtract(self, call: Call, operands: Sequence[Known], declared: Sequence[Meta | None]) -> Results | None:
        x, y = operands
        is_start = isinstance(y, Local) and not y.term.shape and y.term.scale in self.ranks.starts
        if is_start and isinstance(x, Held) and isinstance(y, Local) and call.metas[0].dtype.kind == "i":
            return [routing.with_start(x, y.term.stretched(x.term.shape))]
        return None

    def _where(self, call: Call, operands: Sequence[Known], declared: Sequence[Meta | None]) -> Results | None:
        """A negative index is outside each rank's shard, wherever that starts."""
        condition, x, y = operands
        is_outside = isinstance(x, Held) and x.term.is_uniform and x.term.scale == -1 and not x.partial
        if is_outside and isinstance(y, Ids) and y.start.is_uniform and y.start.scale in self.ranks.starts:
            (found,) = self._by_relation(call, [condition, x, y.held], declared)
            return [routing.with_start(found, y.start.stretched(found.term.shape))] if isinstance(found, Held) else None
        return None

    def _lookup(self, call: Call, operands: Sequence[Known], declared: Sequence[Meta | None]) -> Results | None:
        table, ids, *others = operands
        if not isinstance(table, Held) or isinstance(ids, Local) or call.attributes["start_index"]:
            return None
        if isinstance(ids, Ids) and not ids.start.is_uniform:
            return None
        start = ids.start.scale if isinstance(ids, Ids) else 0
        if call.op.forward is not None and table.term.is_uniform and not start:
            return None
        table = self._starting_at(table, 0, start, "so it looks up the wrong rows")
        operands = [table, ids.held if isinstance(ids, Ids) else ids, *others]
        return self._by_relation(call, operands, declared, unsplit=call)

    def _nonzero(self, call: Call, operands: Sequence[Known], declared: Sequence[Meta | None]) -> Results | None:
        found = isinstance(operands[0], Held) and self._routing.nonzero(call, operands[0], declared)
        return [found] if found else None

    def _move(self, call: Call, operands: Sequence[Known], declared: Sequence[Meta | None]) -> Results | None:
        tensors = _with_ids(operands)
        if tensors is None:
            return None
        whole = [x.held if isinstance(x, Ids) else x for x in tensors]
        return self._routing.moved(call, tensors, self._by_relation(call, whole, declared))

    def _index(self, call: Call, operands: Sequence[Known], declared: Sequence[Meta | None]) -> Results | None:
        tensors = _with_ids(operands)
        return tensors and self._routing.indexed(call, tensors, lambda whole: self._by_relation(call, whole, declared))

    def _convolution(self, call: Call, operands: Sequence[Known], declared: Sequence[Meta | None]) -> Results | None:
        """Where the channels of the images are split as the filters are, each rank has its share of the groups."""
        images, filter = operands[:2]
        if not isinstance(images, Held) or not isinstance(filter, Held):
            return None
        axes, groups = images.axes[1 if call.attributes["data_format"][1] == "C" else -1], call.attributes["groups"]
        if not axes or axes != filter.axes[0] or (groups == 1 and "transpose" in call.op.name):
            return None
        return self._by_relation(call, operands, declared, call.with_attributes(groups=groups * self.ranks.count(axes)))


def _with_ids(operands: Sequence[Known]) -> list[Held | Ids] | None:
    tensors = [x for x in operands if not isinstance(x, Local)]
    return tensors if len(tensors) == len(operands) and any(isinstance(x, Ids) for x in tensors) else None
