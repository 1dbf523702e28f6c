"""What the exact verifier believes of each op, against the op's kernel."""

import math
from fractions import Fraction

import numpy as np
import pytest
from pirkit.dialects.define.definition import OPS, map_tensors
from pirkit.dialects.define.dims import flatten
from pirkit.dialects.types import is_float, meta_of_type
from pirkit.verify.exact.algebra.numbers import exact, is_unknown
from pirkit.verify.exact.meanings.evaluation import Meanings
from pirkit.verify.exact.meanings.restated import restatement_of
from pirkit.verify.exact.meanings.table import ARITHMETIC, MOVES
from sample_programs import sample_program
from samples import all_samples
from support import assert_close

SAMPLES = all_samples()
POINTWISE = {"sqrt": np.sqrt, "exp": np.exp, "log": np.log, "where": np.where}
EXTREMES = {"max": np.max, "min": np.min, "any": np.max, "all": np.min}


class Opaque(Exception):
    pass


class Evaluator:
    """Terms as numbers, from their structure alone."""

    def __init__(self):
        self.meanings = Meanings()
        self.arrays = []

    def term(self, array):
        terms = self.meanings.terms
        if array.size == 1:
            return terms.constant(Fraction(float(array.item())), array.shape)
        self.arrays.append(array.astype(float).ravel())
        return terms.atom(("given", len(self.arrays) - 1), [], array.shape)

    def tensor(self, term):
        return np.broadcast_to(self.scaled(term).reshape(term.stored), term.shape)

    def scaled(self, term):
        if is_unknown(term[0]):
            raise Opaque
        return float(term[0]) * self.flat(term[1])

    def flat(self, node):
        if node.terms:
            return sum(map(self.scaled, node.terms))
        if node.product is None:
            return np.asarray(self.atom(node.head, node.operands, node.size), float).ravel()
        free, sizes, factors = node.product
        operands = [np.ones(sizes), list(range(len(sizes)))]
        for number, power, labels in factors:
            array = self.flat(self.meanings.terms.nodes.all[number]) ** power
            operands += [array.reshape([sizes[label] for label in labels]), list(labels)]
        return np.einsum(*operands, list(range(free))).ravel()

    def atom(self, head, operands, size):
        name = head[0]
        if name in POINTWISE:
            return POINTWISE[name](*map(self.scaled, operands))
        if name in EXTREMES:
            free, sizes, ((_, _, labels),) = head[1]
            array = self.scaled(operands[0]).reshape([sizes[label] for label in labels]).transpose(np.argsort(labels))
            return EXTREMES[name](array.reshape(math.prod(sizes[:free]), -1), 1)
        if name == "selection":
            return np.eye(head[2], head[4], -head[3])
        if name == "later":
            return np.triu(np.ones(head[1:3]), head[3] + 1)
        if name == "gather_nd":
            x, index = map(self.tensor, operands)
            return x[tuple(index.astype(int).T)]
        if name in ("given", "positions"):
            return self.arrays[head[1]] if name == "given" else np.arange(size)
        raise Opaque


def calls_of(name):
    """Each op of the samples' forward and backward passes, with its operands and its kernel's results."""
    for sample in SAMPLES[name]:
        built = sample_program(name, sample)
        values = {}
        for op in built.program.walk():
            if op.name == "pd_op.data":
                values[op.results[0]] = built.inputs[op["name"]]
            elif op.name.startswith("pd_op.") and op.results:
                operands = [values[value] for value in op.operands]
                with np.errstate(all="ignore"):
                    results = list(flatten(op.DEFINITION.run(op.call.nest(operands), op.call.attributes)))
                values.update(zip(op.results, results))
                yield op, operands, results


def is_known(name):
    op = OPS[name]
    has_rule = op.short_name in MOVES or op.short_name in ARITHMETIC or restatement_of(op)
    return has_rule or op.short_name in ("softmax", "mean", "layer_norm", "rms_norm", "flash_attn", "logsumexp")


@pytest.mark.parametrize("name", sorted(filter(is_known, SAMPLES)))
def test_a_term_has_the_kernels_value(name):
    for op, operands, results in calls_of(name):
        if any(x.dtype.kind == "c" or not np.isfinite(x).all() for x in operands):
            continue
        if restated := restatement_of(op.DEFINITION):
            with np.errstate(all="ignore"):
                again = restated(*op.call.nest(operands), **op.call.attributes)
            again = map_tensors(np.asarray, again if len(op.DEFINITION.results) > 1 else [again])
            for got, want in zip(flatten(again), results, strict=True):
                if want is not None and np.isfinite(want).all():
                    assert_close(got.astype(want.dtype), want, name=op.name)
        evaluator = Evaluator()
        terms = [evaluator.term(x) for x in operands]
        made = evaluator.meanings.apply(op.call, terms, [meta_of_type(result.type) for result in op.results])
        for term, want in zip(made, results, strict=True):
            if want is not None and np.isfinite(want).all():
                assert term.shape == want.shape or any(map(is_unknown, term.shape)), op.name
                try:
                    with np.errstate(all="ignore"):
                        got = evaluator.tensor(term)
                except Opaque:
                    continue
                assert_close(got.astype(float), want.astype(float), 1e-2 if want.itemsize == 2 else 1e-4, op.name)


@pytest.mark.parametrize("start", [0, *(pytest.param(start, marks=pytest.mark.sweep) for start in range(1, 8))])
def test_a_factor_passes_through_the_operands_in_which_an_op_is_linear(start):
    checked = 0
    for name in sorted(name for name in SAMPLES if name.startswith("pd_op."))[start::8]:
        for op, operands, results in calls_of(name):
            for group in Meanings().function(op.call).linear_groups:
                scaled = [x * x.dtype.type(-2) if index in group else x for index, x in enumerate(operands)]
                with np.errstate(all="ignore"):
                    again = flatten(op.DEFINITION.run(op.call.nest(scaled), op.call.attributes))
                for got, want in zip(again, results):
                    if want is not None and is_float(want.dtype):
                        assert_close(got, want * want.dtype.type(-2), 1e-3, op.name)
                        checked += 1
    assert checked > 30


@pytest.mark.parametrize(
    ("value", "meant"),
    [(1e-5, Fraction(1, 10**5)), (1 / 24, Fraction(1, 24)), (-1.0001, Fraction(-10001, 10000)), (3.0, 3)],
)
def test_a_constant_is_the_number_that_was_meant(value, meant):
    assert exact(value) == exact(float(np.float32(value))) == meant


def test_dividing_by_a_root_is_multiplying_by_its_inverse():
    assert exact(8**-0.5) * exact(8**0.5) == 1


def test_float64_keeps_all_its_digits():
    assert exact(0.1 + 1e-12) == exact(0.1) != exact(0.1 + 1e-12, is_double=True)
