"""Small calls of every op. The soundness test shards each one at random, forward and backward.

Every module in this folder is picked up. It has `SAMPLES`, from an op's name to a list of samples, and may have
`EXEMPT`, from an op's name to the reason why it has none:

    from samples import ints, sample
    from support import floats

    SAMPLES = {"gather": [sample(floats(5, 4), ints(6, below=5), axis=0)]}

An op is covered if any sample's program holds it, so a grad op needs no sample of its own. Sizes from 2 to 7 that
differ from each other serve best: they give uneven and empty pieces, and show a mixed-up dimension.
"""

import importlib
import pkgutil
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
from support import floats


@dataclass(frozen=True)
class Sample:
    operands: tuple
    attributes: dict
    has_backward: bool = True

    def forward_only(self):
        """For a call at which the gradient is undefined or not finite."""
        return replace(self, has_backward=False)


def sample(*operands, **attributes):
    """The arguments of the op: an array, a list of arrays or None for each operand, then the attributes."""
    return Sample(operands, attributes)


def ints(*shape, below, seed=0, dtype="int64"):
    return np.asarray(np.random.default_rng([seed, *shape]).integers(below, size=shape)).astype(dtype)


def between(low, high, *shape, seed=0):
    return np.asarray(np.random.default_rng([seed, *shape]).uniform(low, high, shape)).astype("float32")


def bools(*shape, seed=0):
    return np.asarray(floats(*shape, seed=seed) > 0)


def _full_name(name):
    return name if "." in name else f"pd_op.{name}"


@cache
def families():
    return {info.name: importlib.import_module(f"{__name__}.{info.name}") for info in pkgutil.iter_modules(__path__)}


def all_samples(*chosen):
    """By the op's full name, from the chosen modules or else from all."""
    found = {}
    for family in chosen or families():
        for name, calls in getattr(families()[family], "SAMPLES", {}).items():
            found.setdefault(_full_name(name), []).extend(calls)
    return found


def exemptions():
    tables = (getattr(module, "EXEMPT", {}) for module in families().values())
    return {_full_name(name): reason for table in tables for name, reason in table.items()}
