"""Run a sample's program split at random, and compare it with the whole."""

import random

import numpy as np
from pirkit.dialects import Mesh, Placement, ShapeError, pd, verify
from pirkit.dialects.dist.attributes import OpPlacementAttr
from pirkit.dialects.dist.ops import identity_of
from pirkit.dialects.program import DIST_ATTR, main_function
from pirkit.dialects.types import is_float
from pirkit.formats import Plan
from pirkit.formats.mlir import print_mlir
from pirkit.runtime import run
from pirkit.spmd import annotate
from pirkit.spmd.choice import rule_for
from pirkit.spmd.lowering import lower
from pirkit.spmd.propagation import propagate
from sample_programs import sample_program
from support import assert_close

MESHES = [(2,), (3,), (4,), (2, 2), (2, 2), (2, 3), (3, 2)]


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


class Inputs:
    """Makes inputs that are split at random. A partial one is a reduction of terms that lie on different ranks."""

    def __init__(self, mesh, draw, partial, dynamic_size):
        self.mesh, self.draw, self.partial, self.dynamic_size = mesh, draw, partial, dynamic_size
        self.shard = {}

    def kind_for(self, dtype):
        kind = self.partial and self.partial[1]
        fits = dtype.kind == "b" if kind in ("any", "all") else is_float(dtype) and dtype.kind != "c"
        return kind if fits else None

    def __call__(self, name, array):
        kind, dims = self.kind_for(array.dtype), [[] for _ in array.shape]
        for axis in self.draw.sample(self.mesh.names, len(self.mesh.names)):
            if dims and not (kind and axis == self.partial[0]) and self.draw.random() < 0.75:
                self.draw.choice(dims).append(axis)
        shape = [-1 if size == self.dynamic_size else size for size in array.shape]
        if not kind:
            self.shard[name] = Placement(tuple(map(tuple, dims)))
            return pd.data(name=name, shape=shape, dtype=array.dtype), {name: array}
        terms = _terms(array, kind, self.mesh.ways(self.partial[:1]), self.draw)
        self.shard[name] = Placement((self.partial[:1], *map(tuple, dims)))
        data = pd.data(name=name, shape=[len(terms), *shape], dtype=array.dtype)
        return getattr(pd, kind)(data, axis=[0]), {name: terms}


def permitted_placement(op, mesh, draw, partial):
    """Any placement that the op's relation permits, whether or not propagation would choose it."""
    rule = rule_for(op.call)
    if rule is None:
        return None
    relation, assignment, kept, group = rule.relation, {}, (), ()
    if partial and partial[1] in relation.commutes and relation.linear:
        kept, group = (partial,), draw.choice(relation.linear)
    for axis in draw.sample(mesh.names, len(mesh.names)):
        factors = range(len(relation.factors))
        open_ = [f for f in factors if rule.allows(mesh, f, (*assignment.get(f, ()), axis))]
        if open_ and not (kept and axis == partial[0]):
            factor = draw.choice(open_)
            assignment[factor] = (*assignment.get(factor, ()), axis)
    placement = rule.placement(assignment, kept, group)
    is_one_kind = all(len({kind for _, kind in result.partial}) < 2 for result in placement.results if result)
    return placement if is_one_kind else rule.placement(assignment)


def propagated_placement(op, mesh, draw, partial):
    return None


def _trial(name, sample, draw, want, place, is_partial=False, is_dynamic=False):
    mesh, plain = Mesh.of(dict(zip("ab", draw.choice(MESHES)))), sample_program(name, sample)
    relations = [op.call.relation for op in plain.ops if op.call.relation and op.call.relation.linear]
    kinds = sorted({kind for relation in relations for kind in relation.commutes}) or ["sum"]
    partial = (draw.choice(mesh.names), draw.choice(kinds)) if is_partial else None
    sizes = sorted({size for x in plain.inputs.values() for size in x.shape if size > 1})
    inputs = Inputs(mesh, draw, partial, draw.choice(sizes) if is_dynamic and sizes else None)
    try:
        built = sample_program(name, sample, inputs)
    except ShapeError:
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
        got = run(built.program, built.inputs).outputs
        assert got.keys() == want.keys() and want
        for key, value in want.items():
            assert_close(got[key], value, 2e-2 if value.dtype.itemsize == 2 else 1e-4, key)
    except Exception as error:
        error.add_note(print_mlir(placed))
        raise


def check_sample(name, sample, seed=0):
    draw, whole = random.Random(f"{name}/{seed}"), sample_program(name, sample)
    want = run(whole.program, whole.inputs).outputs
    _trial(name, sample, draw, want, propagated_placement, is_partial=draw.random() < 0.5)
    _trial(name, sample, draw, want, permitted_placement)
    _trial(name, sample, draw, want, permitted_placement, is_partial=True)
    _trial(name, sample, draw, want, permitted_placement, is_dynamic=True)
