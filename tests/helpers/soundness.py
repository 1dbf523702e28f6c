"""Run a sample's program split at random, and compare it with the whole."""

import random

import numpy as np
from pirkit.dialects import DefinedOp, Mesh, PirkitError, Placement, pd, verify
from pirkit.dialects.define.definition import map_tensors
from pirkit.dialects.define.dims import flatten
from pirkit.dialects.dist.attributes import OpPlacementAttr
from pirkit.dialects.dist.ops import identity_of
from pirkit.dialects.dist.placement import OpPlacement
from pirkit.dialects.dist.program import DIST_ATTR
from pirkit.dialects.ir.program import main_function
from pirkit.formats import Plan
from pirkit.formats.mlir.text import print_mlir
from pirkit.runtime import run
from pirkit.spmd import TensorSpec, annotate, get_rule
from pirkit.spmd.lowering.program import lower
from pirkit.spmd.propagation.rule import rule_for
from pirkit.spmd.propagation.solver import propagate
from sample_programs import sample_program
from support import apply, assert_close

MESHES = [(2,), (3,), (4,), (2, 2), (2, 2), (2, 3), (3, 2)]


def _kinds(dtype):
    return ("any", "all") if dtype.kind == "b" else ("sum", "max", "min", "prod")


def _terms(x, kind, count, draw):
    """Terms that reduce to exactly x, none of which is x throughout."""
    if kind == "sum":
        pair = [x + x, -x]
    elif kind == "prod":
        pair = [-x, np.full_like(x, -1)]
    elif kind in ("max", "min"):
        pair = [x, x - 1 if kind == "max" else x + 1]
    else:
        pair = [x, np.full_like(x, identity_of(kind, x.dtype))]
    rest = [np.full_like(x, identity_of(kind, x.dtype)) if kind in ("sum", "prod") else pair[1]] * (count - 2)
    return np.random.default_rng(draw.getrandbits(32)).permuted(np.stack(pair + rest).astype(x.dtype), axis=0)


def _random_dims(ndim, axes, draw):
    dims = [[] for _ in range(ndim)]
    for axis in draw.sample(axes, len(axes)):
        if dims and draw.random() < 0.75:
            draw.choice(dims).append(axis)
    return tuple(map(tuple, dims))


class Inputs:
    """Makes inputs that are split at random. A partial one is a reduction of terms that lie on different ranks."""

    def __init__(self, mesh, draw, partial, dynamic_size):
        self.mesh, self.draw, self.partial, self.dynamic_size = mesh, draw, partial, dynamic_size
        self.shard = {}

    def __call__(self, name, array):
        can_be_partial = self.partial and array.dtype.kind in "fb" and self.partial[1] in _kinds(array.dtype)
        kind = self.partial[1] if can_be_partial else None
        dims = _random_dims(array.ndim, [a for a in self.mesh.names if not kind or a != self.partial[0]], self.draw)
        shape = [-1 if size == self.dynamic_size else size for size in array.shape]
        if not kind:
            self.shard[name] = Placement(dims)
            return pd.data(name=name, shape=shape, dtype=array.dtype), {name: array}
        terms = _terms(array, kind, self.mesh.ways(self.partial[:1]), self.draw)
        self.shard[name] = Placement((self.partial[:1], *dims))
        data = pd.data(name=name, shape=[len(terms), *shape], dtype=array.dtype)
        return getattr(pd, kind)(data, axis=[0]), {name: terms}


def permitted_placement(op, mesh, draw, partial):
    """Any placement that the op's relation permits, whether or not propagation would choose it."""
    rule = rule_for(op.call)
    if rule is None:
        return None
    relation, assignment, kept, group = rule.relation, {}, (), ()
    if partial and partial[1] in relation.commutes and relation.linear:
        chosen = draw.choice(relation.linear)
        if all(partial[1] in _kinds(relation.operand_metas[i].dtype) for i in chosen):
            kept, group = (partial,), chosen
    for axis in draw.sample(mesh.names, len(mesh.names)):
        factors = range(len(relation.factors))
        open_ = [f for f in factors if rule.allows(mesh, f, (*assignment.get(f, ()), axis))]
        if open_ and not (kept and axis == partial[0]):
            factor = draw.choice(open_)
            assignment[factor] = (*assignment.get(factor, ()), axis)
    placement = rule.placement(assignment, kept, group)
    is_one_kind = all(len({kind for _, kind in result.partial}) < 2 for result in placement.results if result)
    return placement if is_one_kind else rule.placement(assignment)


def _ask(op, mesh, draw):
    """`get_rule`'s answer to a random question, forward or reverse."""

    def spec(tensor):
        dims = [[mesh.names.index(axis) for axis in axes] for axes in _random_dims(tensor.ndim, mesh.names, draw)]
        return TensorSpec(tensor.shape, mesh.sizes, dims, dtype=tensor.dtype.name)

    call, rule = op.call, get_rule(op.DEFINITION)
    inputs = call.nest([spec(tensor) for tensor in call.metas])
    if draw.random() < 0.6:
        return rule.infer_forward(inputs, **call.attributes)
    return rule.infer_reverse(inputs, map_tensors(spec, call.relation.result_metas), **call.attributes)


def _placement_of(answer, mesh):
    def named(spec):
        dims = [[d] * (d >= 0) if isinstance(d, int) else d for d in spec.dims_mapping]
        partial = tuple((mesh.names[axis], spec.reduction) for axis in spec.partial)
        return Placement(tuple(tuple(mesh.names[axis] for axis in axes) for axes in dims), partial)

    operands = [named(spec) for spec in flatten(answer.inputs) if spec]
    return OpPlacement(tuple(operands), tuple(map_tensors(named, answer.outputs)))


def _can_ask(op):
    return op.call.relation and op.call.metas and op.call.operand_count == len(op.call.metas)


def answered_placement(op, mesh, draw, partial):
    return _placement_of(_ask(op, mesh, draw), mesh) if _can_ask(op) else None


def propagated_placement(op, mesh, draw, partial):
    return None


def _trial(name, sample, draw, want, place, is_partial=False, is_dynamic=False):
    mesh, plain = Mesh.of(dict(zip("ab", draw.choice(MESHES)))), sample_program(name, sample)
    relations = [op.call.relation for op in plain.ops if op.call.relation and op.call.relation.linear]
    kinds = [kind for r in relations for kind in r.commutes if kind in _kinds(r.operand_metas[r.linear[0][0]].dtype)]
    partial = (draw.choice(mesh.names), draw.choice(kinds or ["sum"])) if is_partial else None
    sizes = sorted({size for x in plain.inputs.values() for size in x.shape if size > 1})
    inputs = Inputs(mesh, draw, partial, draw.choice(sizes) if is_dynamic and sizes else None)
    try:
        built = sample_program(name, sample, inputs)
        if is_dynamic:
            run(built.program, built.inputs)
    except PirkitError:
        if is_dynamic:  # The op needs to know this size.
            return
        raise
    function = main_function(built.program)
    annotate(function, Plan(mesh, inputs.shard))
    propagate(function)
    for op in built.ops:
        if placement := place(op, mesh, draw, partial):
            op.attributes[DIST_ATTR] = OpPlacementAttr(placement)
    placed = built.program.clone()
    try:
        lower(function)
        verify(built.program)
        is_fused = any(isinstance(op, DefinedOp) and op.DEFINITION.is_fused for op in function.walk())
        for program in [built.program] + [apply(built.program, "unfuse") for _ in range(is_fused)]:
            got = run(program, built.inputs).outputs
            assert got.keys() == want.keys() and want
            for key, value in want.items():
                assert_close(got[key], value, 2e-2 if value.dtype.itemsize == 2 else 1e-4, key)
    except Exception as error:
        error.add_note(print_mlir(placed))
        raise


def _check_silence(name, sample, draw):
    """An answer that claims no communication, and leaves nothing to reduce, lowers to no collective."""
    mesh, built = Mesh.of(dict(zip("ab", draw.choice(MESHES)))), sample_program(name, sample, backward=False)
    if not _can_ask(built.ops[0]):
        return
    answer = _ask(built.ops[0], mesh, draw)
    placement, function = _placement_of(answer, mesh), main_function(built.program)
    if not answer.communicates and not any(result.partial for result in placement.results if result):
        annotate(function, Plan(mesh, dict(zip(built.inputs, placement.operands))))
        propagate(function)
        lower(function)
        assert not any(rank["collectives"] for rank in run(built.program, built.inputs).ranks), placement


def check_sample(name, sample, seed, half):
    """`half`, 0 or 1, chooses among the trials."""
    draw, whole = random.Random(f"{name}/{seed}/{half}"), sample_program(name, sample)
    want = run(whole.program, whole.inputs).outputs
    if half == 0:
        _trial(name, sample, draw, want, permitted_placement, is_partial=True)
        _trial(name, sample, draw, want, permitted_placement, is_dynamic=True)
        _check_silence(name, sample, draw)
    else:
        _trial(name, sample, draw, want, propagated_placement, is_partial=draw.random() < 0.5)
        _trial(name, sample, draw, want, permitted_placement)
        _trial(name, sample, draw, want, answered_placement)
