"""The option `--params`."""

import os
from collections.abc import Sequence

from xdsl.dialects.builtin import ModuleOp

from ..formats.claims import note_inputs
from ..formats.locating import weights_beside
from ..formats.weights.checkpoint import Checkpoint, expect_fit, is_results, read_checkpoint, warn_of_notes


def read_params(files: Sequence[str], module: ModuleOp, program: str | os.PathLike[str] | None) -> Checkpoint:
    """With no `files`, the weights beside the `program`. What the module does not take gets a warning."""
    beside = weights_beside(program)
    note_inputs(beside)
    checkpoint = read_checkpoint(module, files, None if files else beside)
    # Results hold only what a step writes, so the rest comes from the weights beside the program.
    if beside and files and all(map(is_results, checkpoint.files.values())):
        checkpoint = read_checkpoint(module, files, beside)
    expect_fit(checkpoint, module)
    warn_of_notes(checkpoint)
    return checkpoint
