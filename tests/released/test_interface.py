"""Promise 1: every name, parameter, flag, pass option and op of a release still takes the calls that it took."""

import itertools
import json
from pathlib import Path

import pytest
from store_release import public_interface

STORED = sorted(Path(__file__).parent.glob("*/interface.json"))


def positional(parameters):
    return [text.partition("=")[0] for text in itertools.takewhile(lambda text: text[0] != "*", parameters)]


def defaults(parameters):
    """By name; "" for a parameter that must be given."""
    return dict(text.partition("=")[::2] for text in parameters if text != "*")


def breaks(old, new):
    """Why a call that fits the parameters `old` may not fit `new`, or may mean something else."""
    if positional(new)[: len(positional(old))] != positional(old):
        yield f"its positional parameters were {positional(old)}"
    before, now = defaults(old), defaults(new)
    for name, default in before.items():
        if name not in now:
            yield f"{name} is gone"
        elif default not in ("", now[name]):
            yield f"the default of {name} was {default}"
    for name, default in now.items():
        if name not in before and not default and name[0] != "*":
            yield f"{name} is new, and has no default"


@pytest.mark.parametrize("stored", STORED, ids=lambda path: path.parent.name)
def test_the_released_interface_is_kept(stored):
    released, current = json.loads(stored.read_text()), public_interface()
    assert sorted(released.keys() - current.keys()) == []
    assert [f"{name}: {why}" for name, old in released.items() for why in breaks(old, current[name])] == []


@pytest.mark.parametrize(
    ("new", "is_kept"),
    [
        (["x", "y=1", "z=2", "*", "k=0", "j=1"], True),
        (["x=0", "y=1", "k=0"], True),
        (["y=1", "x=0", "*", "k=0"], False),
        (["x", "*", "y=1", "k=0"], False),
        (["x", "y=2", "*", "k=0"], False),
        (["x", "y=1"], False),
        (["x", "y=1", "*", "k=0", "j"], False),
    ],
)
def test_what_counts_as_a_break(new, is_kept):
    assert (not list(breaks(["x", "y=1", "*", "k=0"], new))) == is_kept
