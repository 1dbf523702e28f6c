"""The servers' state as whole tensors, and as each server's share."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ..rank import Tensors
from .tables import CLICK, IDS, SHOW, WAITING_IDS, WAITING_SEEN


class Contents(NamedTuple):
    """How shares fit together. What is not named here is the same on every server."""

    split: Sequence[str]
    """Dense state, cut along its first dimension."""
    tables: Mapping[str, Sequence[str]]
    """Each table's state, which its ids order."""
    growing: Sequence[str]

    def keyed(self) -> Iterator[tuple[str, list[str]]]:
        """Each tensor of ids, and the tensors that have a row for each."""
        for table, state in self.tables.items():
            yield table + IDS, [table + IDS, *state, table + SHOW, table + CLICK]
            yield table + WAITING_IDS, [table + WAITING_IDS, table + WAITING_SEEN]

    @property
    def row_names(self) -> set[str]:
        return {name for _, names in self.keyed() for name in names}


def own_rows(state: Mapping[str, np.ndarray], contents: Contents, server: int, servers: int) -> Tensors:
    """A server's rows of the tables. Without ids, a table is whole."""
    found: Tensors = {}
    for key, names in contents.keyed():
        chosen = state[key] % servers == server if key in state else slice(server, None, servers)
        found |= {name: state[name][chosen] for name in names if name in state}
    return found


def joined_rows(shares: Iterable[Mapping[str, np.ndarray]], contents: Contents) -> Tensors:
    """In rising order of id."""
    found, shares = Tensors(), list(shares)
    for key, names in contents.keyed():
        if key in shares[0]:
            order = np.argsort(np.concatenate([share[key] for share in shares]), kind="stable")
            found |= {x: np.concatenate([share[x] for share in shares])[order] for x in names if x in shares[0]}
    return found


def joined(shares: Sequence[Mapping[str, np.ndarray]], contents: Contents) -> Tensors:
    """Whole tensors. Only a table that grows keeps its ids."""
    whole = {**shares[0], **joined_rows(shares, contents)}
    whole |= {name: np.concatenate([share[name] for share in shares]) for name in contents.split}
    fixed = {table + IDS for table in contents.tables if table not in contents.growing}
    return {name: value for name, value in whole.items() if name not in fixed}
