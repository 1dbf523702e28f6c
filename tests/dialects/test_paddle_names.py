"""Every name that Paddle exports is used by a row of `differential/`, or has a reason here for having none."""

import ast
import functools

import paddle
import pytest
from expressions import modules, rows_of

LISTS = ["paddle", "paddle.linalg", "paddle.fft", "paddle.signal", "nn", "F", "init", "optim"]
REASONS = {
    "a dtype, a constant or a device": """
        paddle.bfloat16 paddle.bool paddle.complex64 paddle.complex128 paddle.dtype paddle.float16 paddle.float32
        paddle.float64 paddle.float8_e4m3fn paddle.float8_e5m2 paddle.int8 paddle.int16 paddle.int32 paddle.int64
        paddle.pstring paddle.raw paddle.uint8 paddle.uint16 paddle.uint32 paddle.uint64 paddle.e paddle.inf paddle.nan
        paddle.newaxis paddle.pi paddle.CPUPlace paddle.CUDAPinnedPlace paddle.CUDAPlace paddle.XPUPinnedPlace""",
    "a setting of the Python process": """
        paddle.disable_compat paddle.enable_compat paddle.disable_signal_handler paddle.disable_static
        paddle.enable_static paddle.in_dynamic_mode paddle.get_flags paddle.set_flags paddle.set_printoptions
        paddle.get_default_dtype paddle.set_default_dtype paddle.seed paddle.Generator paddle.get_rng_state
        paddle.set_rng_state paddle.get_cuda_rng_state paddle.set_cuda_rng_state paddle.enable_grad paddle.no_grad
        paddle.is_grad_enabled paddle.set_grad_enabled paddle.autocast paddle.get_autocast_dtype
        paddle.is_autocast_enabled paddle.LazyGuard init.set_global_initializer""",
    "answers in Python, and adds no op": """
        paddle.broadcast_shape paddle.broadcast_shapes paddle.check_shape paddle.finfo paddle.iinfo paddle.is_complex
        paddle.is_floating_point paddle.is_integer paddle.is_tensor paddle.Size paddle.flops paddle.summary""",
    "for eager tensors and their files": """
        paddle.Tensor paddle.BFloat16Tensor paddle.BoolTensor paddle.ByteTensor paddle.CharTensor paddle.DoubleTensor
        paddle.FloatTensor paddle.HalfTensor paddle.IntTensor paddle.LongTensor paddle.ShortTensor paddle.MmapStorage
        paddle.from_dlpack paddle.to_dlpack paddle.tolist paddle.load paddle.save paddle.batch paddle.grad
        paddle.DataParallel paddle.Model""",
    "holds eager parameters; a traced model has them as any others": "nn.Parameter nn.ParameterList",
    "a base class": "nn.Layer nn.RNNCellBase optim.Optimizer",
}


def resolved(dotted):
    module, *path = dotted.split(".")
    return functools.reduce(getattr, path, modules(paddle)[module])


@functools.cache
def used_names():
    trees = (ast.parse(row) for row in rows_of("**/*.txt").values())
    chains = {ast.unparse(node) for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
    return [chain for chain in chains if chain.rpartition(".")[0] in LISTS]


def identities(names):
    """Paddle exports many things under several names, and one row serves them all."""
    return {id(resolved(name)) for name in names}


EXCUSED = " ".join(REASONS.values()).split()


@pytest.mark.parametrize("module", LISTS)
def test_every_name_has_a_row_or_a_reason(module):
    covered, names = identities([*used_names(), *EXCUSED]), resolved(module).__all__
    missing = sorted({name for name in names if id(resolved(f"{module}.{name}")) not in covered})
    assert names and not missing, f"add a row to tests/differential, or a reason, for these of {module}: {missing}"


def test_no_reason_outlives_its_need():
    used = identities(used_names())
    assert [name for name in EXCUSED if id(resolved(name)) in used] == []
