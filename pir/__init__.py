"""Programs as objects, in the spelling of `paddle.pir`."""

from . import core, initializer, ops, optimizer
from .building.calls import apply, builder, setitem, wrap
from .building.interface import constant, data, fetch, parameter, state
from .drr.context import DrrPatternContext
from .errors import EditError, ErasedError, ForeignValueError, NotFoundError
from .files import load, save
from .legacy import check_unregistered_ops, translate_to_pir, translate_to_pir_with_param_map
from .objects.cloning import CloneOptions, IrMapping
from .objects.graph import (
    Block,
    Operation,
    OpOperand,
    Program,
    Value,
    fake_value,
    get_fake_value_name,
    is_fake_value,
    value_is_persistable,
)
from .objects.insertion import (
    InsertionPoint,
    default_main_program,
    get_current_insertion_point,
    program_guard,
    reset_insertion_point_to_end,
    reset_insertion_point_to_start,
    set_insertion_point,
    set_insertion_point_after,
    set_insertion_point_to_block_end,
)
from .objects.marks import get_chunk_id, get_comp_op_name, get_op_role, set_chunk_id, set_comp_op_name, set_op_role
from .objects.types import Type, create_shaped_type
from .pass_manager import PassManager
from .registration import (
    monkey_patch_dtype,
    monkey_patch_program,
    monkey_patch_value,
    register_dist_dialect,
    register_paddle_dialect,
)
from .training.backward import append_backward, gradients

_optimized_guard = Program._optimized_guard

__all__ = [
    "Block",
    "CloneOptions",
    "DrrPatternContext",
    "EditError",
    "ErasedError",
    "ForeignValueError",
    "InsertionPoint",
    "IrMapping",
    "NotFoundError",
    "OpOperand",
    "Operation",
    "PassManager",
    "Program",
    "Type",
    "Value",
    "append_backward",
    "apply",
    "builder",
    "check_unregistered_ops",
    "constant",
    "core",
    "create_shaped_type",
    "data",
    "default_main_program",
    "fake_value",
    "fetch",
    "get_chunk_id",
    "get_comp_op_name",
    "get_current_insertion_point",
    "get_fake_value_name",
    "get_op_role",
    "gradients",
    "initializer",
    "is_fake_value",
    "load",
    "monkey_patch_dtype",
    "monkey_patch_program",
    "monkey_patch_value",
    "ops",
    "optimizer",
    "parameter",
    "program_guard",
    "register_dist_dialect",
    "register_paddle_dialect",
    "reset_insertion_point_to_end",
    "reset_insertion_point_to_start",
    "save",
    "set_chunk_id",
    "set_comp_op_name",
    "set_insertion_point",
    "set_insertion_point_after",
    "set_insertion_point_to_block_end",
    "set_op_role",
    "setitem",
    "state",
    "translate_to_pir",
    "translate_to_pir_with_param_map",
    "value_is_persistable",
    "wrap",
]
