"""Checkpoints: a folder with a file for each server, and a manifest that names the folder.

The manifest is replaced last, in one rename, so a job that dies while it saves leaves the earlier checkpoint whole.
"""

import contextlib
import json
import os
import re
import secrets
import shutil
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ...dialects.errors import PirkitError
from ...formats.files import decode, read_bytes, write_files
from ...formats.weights.tensors import read_tensors, write_npz
from ..rank import Tensors
from .shares import Contents, joined, joined_rows, own_rows

MANIFEST, VERSION = "checkpoint.json", 1
_FOLDER = re.compile(r"step-\d+-[0-9a-f]{8}")


@contextlib.contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise PirkitError(f"{path}: cannot write the checkpoint: {error.strerror}") from None


def prepare(root: Path) -> None:
    """Fail now rather than after the training."""
    with _writing(root):
        root.mkdir(parents=True, exist_ok=True)
    if not os.access(root, os.W_OK):
        raise PirkitError(f"{root}: cannot write the checkpoint: the folder is read-only")


def new_folder(step: int) -> str:
    return f"step-{step}-{secrets.token_hex(4)}"


def save_share(root: Path, folder: str, server: int, share: Mapping[str, np.ndarray]) -> None:
    with _writing(root):
        (root / folder).mkdir(exist_ok=True)
    write_files({root / folder / f"server-{server}.npz": write_npz(share)}, durable=True)


def commit(root: Path, folder: str, step: int, servers: int, contents: Contents, spared: Collection[str]) -> None:
    """Make a folder whose shares are all written the checkpoint, and remove the others but the `spared`."""
    manifest = {"version": VERSION, "step": step, "folder": folder, "servers": servers, **contents._asdict()}
    write_files({root / MANIFEST: json.dumps(manifest, indent=1).encode()}, durable=True)
    with _writing(root):
        for old in root.iterdir():
            if _FOLDER.fullmatch(old.name) and old.name != folder and old.name not in spared:
                shutil.rmtree(old, ignore_errors=True)


def _is_names(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(name, str) for name in value)


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    step: int
    servers: int
    contents: Contents

    @staticmethod
    def open(root: Path) -> "Checkpoint":
        path = root / MANIFEST
        if not path.is_file():
            raise PirkitError(f"{root}: there is no checkpoint here: it has no {MANIFEST}")
        try:
            found = json.loads(decode(read_bytes(path), str(path)))
            if found["version"] != VERSION:
                raise PirkitError(f"{path}: it has version {found['version']!r}, but this pirkit reads {VERSION}")
            contents, step, servers = (
                Contents(*(found[key] for key in Contents._fields)),
                found["step"],
                found["servers"],
            )
            is_sound = all(map(_is_names, (contents.split, contents.growing, *contents.tables.values())))
            if is_sound and _FOLDER.fullmatch(found["folder"]) and type(step) is type(servers) is int:
                if step >= 0 and servers > 0:
                    return Checkpoint(root / found["folder"], step, servers, contents)
            cause = "a field has a wrong value"
        except KeyError as error:
            cause = f"it has no field {error}"
        except (ValueError, TypeError, AttributeError, RecursionError) as error:
            cause = str(error)
        raise PirkitError(f"{path}: this is not a checkpoint's manifest: {cause}")

    def _shares(self) -> Iterator[Tensors]:
        for server in range(self.servers):
            share = read_tensors(path := self.folder / f"server-{server}.npz")
            needed = [*self.contents.split, *(x for state in self.contents.tables.values() for x in state)]
            if missing := [
                name for name in (*needed, *(f"{x}@IDS" for x in self.contents.tables)) if name not in share
            ]:
                raise PirkitError(f"{path}: it has no tensor {missing[0]!r}")
            yield share

    def whole(self) -> Tensors:
        return joined(list(self._shares()), self.contents)

    def dense(self) -> Tensors:
        rows = self.contents.row_names
        shares = [{name: x for name, x in share.items() if name not in rows} for share in self._shares()]
        return joined(shares, self.contents)

    def rows(self, server: int, servers: int) -> Tensors:
        """One server's rows, whatever the number of servers that saved them. It holds one file at a time."""
        return joined_rows((own_rows(x, self.contents, server, servers) for x in self._shares()), self.contents)
