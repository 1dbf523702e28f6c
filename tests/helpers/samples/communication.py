"""Ops that order and overlap collectives."""

from support import floats

from samples import sample

SAMPLES = {"depend": [sample(floats(5, 3), [floats(4), floats(2, 6)])]}

EXEMPT = dict.fromkeys(["dist.all_reduce_start", "dist.wait"], "made after lowering, so never split again")
