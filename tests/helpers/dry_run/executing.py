"""`python -m dry_run.executing LIBRARY FILE...` prints a list of faults for each file."""

import ctypes
import json
import multiprocessing
import sys

import numpy as np
import paddle
from paddle.base import core

from .demands import COLLECTIVES, GPU_ONLY, HALF, NCCL, TRANSFERS, dtype_name, every_op, kernel_name, unmet

OPEN_SIZE = 4
"""Stands for a dynamic size."""


def code_of(dtype):
    return int(getattr(core.DataType, dtype.upper()))


def add_kernels(library, program):
    for name, op in {kernel_name(op): op for op in every_op(program.global_block())}.items():
        key, family = name.encode(), name.removesuffix("_grad")
        if family in GPU_ONLY or name in COLLECTIVES + TRANSFERS:
            library.remove_kernels(key)
        for dtype in NCCL if name in TRANSFERS else ():
            library.add_idle(key, code_of(dtype))
        for dtype in [*NCCL, "bool", "uint8"] if name in COLLECTIVES else GPU_ONLY.get(family, ()):
            library.add_stand_in(key, code_of(dtype), op.num_operands(), op.num_results(), name in COLLECTIVES)


def filled(value):
    dtype, shape = dtype_name(value), [OPEN_SIZE if size < 0 else size for size in value.shape]
    return np.zeros(shape, np.uint16) if dtype == "bfloat16" else np.ones(shape, dtype)


def receive_ones(program):
    """The stand-in for `recv_v2` gives its result no memory."""
    for op in list(program.global_block().ops):
        if op.name() == "pd_op.recv_v2":
            paddle.pir.set_insertion_point_after(op)
            received = op.result(0)
            ones = paddle._C_ops.full(filled(received).shape, 1, received.dtype, core.Place())
            received.replace_all_uses_with(ones)


def execute(program):
    scope, feed, fetches = paddle.static.Scope(), {}, []
    for op in program.global_block().ops:
        if op.name() == "pd_op.fetch":
            fetches.append(op.operand_source(0))
        elif op.name() == "pd_op.data" and not op.result(0).persistable:
            feed[op.attrs()["name"]] = filled(op.result(0))
        elif op.name() in ("pd_op.data", "builtin.parameter"):
            name = op.attrs().get("parameter_name") or op.attrs()["name"]
            scope.var(name).get_tensor().set(filled(op.result(0)), paddle.CPUPlace())
    paddle.static.Executor(paddle.CPUPlace()).run(program, feed, fetches, scope=scope)


def examine(library, path, answer):
    faults = []
    try:
        program = paddle.static.Program()
        core.deserialize_pir_program(path, program)
        faults += unmet(program)
        add_kernels(library, program)
        receive_ones(program)
        execute(program)
    except Exception as error:
        faults.append(f"Paddle: {' '.join(str(error).split())[-400:]}")
    answer.send(faults)


def in_own_process(library, path):
    """Some faults are crashes."""
    receiver, sender = multiprocessing.Pipe(duplex=False)
    child = multiprocessing.get_context("fork").Process(target=examine, args=(library, path, sender))
    child.start()
    sender.close()
    try:
        return receiver.recv()
    except EOFError:
        return ["Paddle crashes"]
    finally:
        child.join()


if __name__ == "__main__":
    paddle.enable_static()
    stand_ins = ctypes.CDLL(sys.argv[1])
    for kernel in core._get_registered_phi_kernels("function"):
        for half in HALF:
            stand_ins.add_narrow(kernel.encode(), code_of(half))
    print(json.dumps([in_own_process(stand_ins, path) for path in sys.argv[2:]]))
