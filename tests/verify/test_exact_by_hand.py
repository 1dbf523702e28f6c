"""Programs as a person or a faulty pass might write them. Each verdict is held against a run."""

import numpy as np
import pytest
from pirkit.dialects import PirkitError
from pirkit.dialects.interface import interface
from pirkit.dialects.ir.program import main_function
from pirkit.formats import parse
from pirkit.runtime import run
from pirkit.verify import verify_programs
from pirkit.verify.exact import verifier

ON_MESH = "mesh = #dist.mesh<a = 2, b = 2>, local"
IN_STAGES = 'mesh = #dist.mesh<a = 2>, local, pipeline = {axis = "a"}, micro_batches = 1 : i64, schedule = ["F0", "F0"]'
V2, V4, M24, M44 = (f"tensor<{shape}xf32>" for shape in ("2", "4", "2x4", "4x4"))
F, I, B = "tensor<f32>", "tensor<i64>", "tensor<i1>"  # noqa: E741


@pytest.fixture(autouse=True)
def without_sampling(monkeypatch):
    monkeypatch.setattr(verifier, "_MOST_SAMPLED_RANKS", 0)


def program(*lines, attributes="", fetch=""):
    """It fetches %y."""
    header = f"attributes {{{attributes}}}" if attributes else ""
    body = "\n".join(lines)
    return parse(f'func.func @main() {header} {{\n{body}\npd_op.fetch(%y, name = "y") {fetch}\nfunc.return\n}}')


def local(*lines, fetch=""):
    return program(*lines, attributes=ON_MESH, fetch=fetch)


def split(shape, placement):
    return f"{{sharded = #dist.sharded<{shape}, {placement}>}}"


def data(name, shape, attributes="", dtype="float32", extra=""):
    sizes = "".join("?x" if size < 0 else f"{size}x" for size in shape)
    tensor = f"tensor<{sizes}{dict(float32='f32', int32='i32', int64='i64', bool='i1')[dtype]}>"
    return f'%{name} = pd_op.data(name = "{name}", shape = {shape}, dtype = {dtype}{extra}) {attributes} : {tensor}'


def runs_alike(before, after, size=3):
    variables, draw = interface(main_function(before)), np.random.default_rng(0)

    def drawn(table):
        shapes = {name: [size if n < 0 else n for n in x.meta.shape] for name, x in table.items() if not x.is_added}
        return {name: draw.uniform(1, 4, shape).astype(table[name].meta.dtype) for name, shape in shapes.items()}

    inputs, weights = drawn(variables.inputs), drawn(variables.state)
    wanted = run(before, inputs, weights, steps=2).outputs["y"]
    try:
        got = run(after, inputs, weights, steps=2).outputs["y"]
    except PirkitError:
        return False
    return got.shape == wanted.shape and np.allclose(got, wanted, rtol=1e-4)


X, W = data("x", [4]), f'%w = pd_op.parameter(name = "w", shape = [4], dtype = float32) : {V4}'
COPY = f"%y = pd_op.assign(%x) : {V4}"
WRONG, RIGHT, UNUSUAL = {}, {}, {}


def case(table):
    return lambda function: table.setdefault(function.__name__, function)


@case(WRONG)
def any_of_numbers():
    return program(X, COPY), local(X, f'%y = dist.all_reduce(%x, over = <a = 2>, kind = "any") : {V4}')


@case(WRONG)
def fetched_as_any_of_numbers():
    return program(X, COPY), local(X, COPY, fetch="{sharded = #dist.sharded<[4], [_] any(a)>}")


@case(WRONG)
def copy_in_integers():
    copy = data("c", [4], dtype="int32", extra=', persistable = true, initial_from = "w"')
    cast = f"%y = pd_op.cast(%c, dtype = float32) : {V4}"
    return program(W, f"%y = pd_op.assign(%w) : {V4}"), program(W, copy, cast)


@case(WRONG)
def first_value_in_booleans():
    flags = data("c", [4], dtype="bool", extra=", persistable = true, initial = [2.0]")
    twos = f"%y = pd_op.full(shape = [4], value = 2.0) : {V4}"
    return program(twos), program(flags, f"%y = pd_op.cast(%c, dtype = float32) : {V4}")


@case(WRONG)
def size_from_the_position():
    """Each rank counts another number of ones, so the mean of the counts is not its own."""
    return program(f"%y = pd_op.full(shape = [], value = 2.0) : {F}"), local(
        f"%rank = dist.axis_index(over = <a = 2>) : {I}",
        f"%count = pd_op.scale(%rank, bias = 1.0) : {I}",
        "%range = pd_op.arange(start = 0.0, end = %count, step = 1.0, dtype = float32) : tensor<?xf32>",
        "%ones = pd_op.scale(%range, scale = 0.0, bias = 1.0) : tensor<?xf32>",
        f"%own = pd_op.sum(%ones) : {F}",
        f"%all = dist.all_reduce(%own, over = <a = 2>) : {F}",
        f"%y = pd_op.divide(%all, %own) : {F}",
    )


@case(WRONG)
def any_of_nothing():
    rows = (
        data("x", [4]),
        "%none = pd_op.less_than(%x, %x) : tensor<4xi1>",
        "%rows = pd_op.nonzero(%none) : tensor<?x1xi64>",
    )
    marks = "%marks = pd_op.full_like(%rows, value = 1.0, dtype = bool) : tensor<?x1xi1>"
    true = f"%y = pd_op.full(shape = [], value = 1.0, dtype = bool) : {B}"
    return program(*rows, marks, f"%y = pd_op.any(%marks) : {B}"), program(*rows, true)


@case(WRONG)
def range_of_integers_from_a_fraction():
    def spelled(dtype, tensor):
        return program(
            data("x", []),
            f"%end = pd_op.scale(%x, bias = 4.0) : {F}",
            f"%range = pd_op.arange(start = %x, end = %end, step = 1.0, dtype = {dtype}) : tensor<?x{tensor}>",
            "%y = pd_op.cast(%range, dtype = float32) : tensor<?xf32>",
        )

    return spelled("float32", "f32"), spelled("int64", "i64")


def test_a_fetch_from_one_rank_cannot_be_partial():
    with pytest.raises(PirkitError, match="cannot be split or partial along that axis"):
        local(X, COPY, fetch="{on = #dist.on<a = 0>, sharded = #dist.sharded<[4], [_] sum(a)>}")


def in_stages(first, second, tensor, *inputs, fetch=""):
    jobs = [
        f"%{name} = dist.job F(stage = {stage}, chunk = 0) {{\n{lines}\npd_op.yield(%made)\n}} : {tensor}"
        for stage, (name, lines) in enumerate([("sent", first), ("last", second)])
    ]
    total = f"%y = dist.all_reduce(%last, over = <micro = 1>) : {tensor}"
    return program(*inputs, *jobs, total, attributes=IN_STAGES, fetch=fetch)


@case(WRONG)
def split_over_the_stages():
    halves = split([4], "[a]")
    jobs = f"%made = pd_op.assign(%x) : {V2}", f"%made = pd_op.assign(%sent) : {V2}"
    return program(X, COPY), in_stages(*jobs, V2, data("x", [2], halves), fetch=halves)


@case(WRONG)
def bucket_over_the_stages():
    bucket = f"""
        %packed = pd_op.concat([%sent, %sent]) : tensor<8xf32>
        %sum = dist.all_reduce(%packed, over = <a = 2>) : tensor<8xf32>
        %made, %other = pd_op.split(%sum, sections = [4, 4], axis = 0) : [{V4}, {V4}]"""
    return program(X, COPY), in_stages(f"%made = pd_op.scale(%x, scale = 0.5) : {V4}", bucket, V4, X)


def scattered_bucket(*lines):
    """Of four rows that each rank along a has half of. It goes on from %part, and ends in %done."""
    return local(
        data("x", [4, 4]),
        f"%half = pd_op.scale(%x, scale = 0.5) : {M44}",
        "%rows = pd_op.reshape(%half, shape = [2, 8]) : tensor<2x8xf32>",
        "%more = pd_op.reshape(%half, shape = [2, 8]) : tensor<2x8xf32>",
        "%packed = pd_op.concat([%rows, %more], axis = 1) : tensor<2x16xf32>",
        "%part = dist.reduce_scatter(%packed, over = <a = 2>, dim = 0) : tensor<1x16xf32>",
        *lines,
        "%flat, %other = pd_op.split(%done, sections = [8, 8], axis = 1) : [tensor<1x8xf32>, tensor<1x8xf32>]",
        f"%own = pd_op.reshape(%flat, shape = [2, 4]) : {M24}",
        f"%y = dist.all_gather(%own, over = <a = 2>, dim = 0) : {M44}",
    )


@case(WRONG)
def axis_of_a_bucket():
    return program(data("x", [4, 4]), f"%y = pd_op.softmax(%x, axis = 0) : {M44}"), local(
        data("x", [4, 4]),
        "%row = pd_op.reshape(%x, shape = [1, 16]) : tensor<1x16xf32>",
        "%more = pd_op.reshape(%x, shape = [1, 16]) : tensor<1x16xf32>",
        "%packed = pd_op.concat([%row, %more], axis = 1) : tensor<1x32xf32>",
        "%sent = dist.all_gather(%packed, over = <>, dim = 0) : tensor<1x32xf32>",
        "%done = pd_op.softmax(%sent, axis = 0) : tensor<1x32xf32>",
        "%flat, %other = pd_op.split(%done, sections = [16, 16], axis = 1) : [tensor<1x16xf32>, tensor<1x16xf32>]",
        f"%y = pd_op.reshape(%flat, shape = [4, 4]) : {M44}",
    )


@case(RIGHT)
def pointwise_op_on_a_bucket():
    before = program(data("x", [4, 4]), f"%y = pd_op.tanh(%x) : {M44}")
    return before, scattered_bucket("%done = pd_op.tanh(%part) : tensor<1x16xf32>")


@case(WRONG)
def shard_cut_short_in_a_bucket():
    return program(data("x", [3]), "%y = pd_op.assign(%x) : tensor<3xf32>"), local(
        data("x", [-1], split([3], "[a]")),
        f"%zeros = pd_op.full(shape = [2], value = 0.0) : {V2}",
        "%padded = pd_op.concat([%x, %zeros]) : tensor<?xf32>",
        "%flat = pd_op.slice(%padded, axes = [0], starts = [0], ends = [1]) : tensor<1xf32>",
        f"%packed = pd_op.concat([%flat, %flat]) : {V2}",
        f'%sent = dist.all_reduce(%packed, over = <b = 2>, kind = "max") : {V2}',
        "%own, %other = pd_op.split(%sent, sections = [1, 1], axis = 0) : [tensor<1xf32>, tensor<1xf32>]",
        f"%start, %size = dist.span(over = <a = 2>, size = 3) : {I}, {I}",
        "%back = pd_op.slice(%own, axes = [0], starts = [0], ends = [%size]) : tensor<?xf32>",
        "%y = pd_op.maximum(%back, %x) : tensor<?xf32>",
        fetch=split([3], "[a]"),
    )


@case(WRONG)
def fetch_cut_elsewhere():
    return program(data("x", [3, 2]), "%y = pd_op.flatten(%x, start_axis = 0, stop_axis = 1) : tensor<6xf32>"), local(
        data("x", [-1, 2], split([3, 2], "[a, _]")),
        "%y = pd_op.flatten(%x, start_axis = 0, stop_axis = 1) : tensor<?xf32>",
        fetch=split([6], "[a]"),
    )


@case(WRONG)
def division_by_zero():
    one = f"%one = pd_op.full(shape = [], value = 1.0, dtype = int64) : {I}"
    zero = f"%zero = pd_op.full(shape = [], value = 0.0, dtype = int64) : {I}"
    return program(one, f"%y = pd_op.assign(%one) : {I}"), program(
        one, zero, f"%y = pd_op.floor_divide(%one, %zero) : {I}"
    )


@case(UNUSUAL)
def gathered_along_the_first_dimension_and_joined():
    return program(data("x", [4, 4]), f"%y = pd_op.tanh(%x) : {M44}"), local(
        data("x", [4, 2], split([4, 4], "[_, a]")),
        "%rows = dist.all_gather(%x, over = <a = 2>, dim = 0) : tensor<8x2xf32>",
        "%left, %right = pd_op.split_with_num(%rows, num = 2, axis = 0) : [tensor<4x2xf32>, tensor<4x2xf32>]",
        f"%whole = pd_op.concat([%left, %right], axis = 1) : {M44}",
        f"%y = pd_op.tanh(%whole) : {M44}",
    )


@case(UNUSUAL)
def stacked_and_added():
    product = data("x", [4, 4]), f"%y = pd_op.sum(%x, axis = [1]) : {V4}"
    return program(*product), local(
        data("x", [4, 2], split([4, 4], "[_, a]")),
        f"%part = pd_op.sum(%x, axis = [1]) : {V4}",
        "%row = pd_op.unsqueeze(%part, axis = [0]) : tensor<1x4xf32>",
        f"%rows = dist.all_gather(%row, over = <a = 2>, dim = 0) : {M24}",
        f"%y = pd_op.sum(%rows, axis = [0]) : {V4}",
    )


@case(RIGHT)
def mean_of_local_means():
    return program(data("x", [4, 4]), f"%y = pd_op.mean(%x) : {F}"), local(
        data("x", [2, 4], split([4, 4], "[a, _]")),
        f"%own = pd_op.mean(%x) : {F}",
        f"%sum = dist.all_reduce(%own, over = <a = 2>) : {F}",
        f"%y = pd_op.scale(%sum, scale = 0.5) : {F}",
    )


@case(RIGHT)
def reduced_in_halves_after_linear_ops(bias=0.5):
    return program(
        data("x", [4, 4]),
        f"%s = pd_op.sum(%x, axis = [1]) : {V4}",
        f"%y = pd_op.scale(%s, scale = 3.0, bias = 1.0) : {V4}",
    ), local(
        data("x", [4, 2], split([4, 4], "[_, a]")),
        f"%part = pd_op.sum(%x, axis = [1]) : {V4}",
        f"%scaled = pd_op.scale(%part, scale = 3.0, bias = {bias}) : {V4}",
        f"%own = dist.reduce_scatter(%scaled, over = <a = 2>, dim = 0) : {V2}",
        f"%y = dist.all_gather(%own, over = <a = 2>, dim = 0) : {V4}",
    )


@case(UNUSUAL)
def gathered_major_axis_first():
    return program(X, COPY), local(
        data("x", [1], split([4], "[[a, b]]")),
        "%rows = dist.all_gather(%x, over = <b = 2, a = 2>, dim = 0) : tensor<4xf32>",
        "%grid = pd_op.reshape(%rows, shape = [2, 2]) : tensor<2x2xf32>",
        "%turned = pd_op.transpose(%grid, perm = [1, 0]) : tensor<2x2xf32>",
        f"%y = pd_op.reshape(%turned, shape = [4]) : {V4}",
    )


@pytest.mark.parametrize("name", WRONG)
def test_what_runs_differently_is_not_equal(name):
    before, after = WRONG[name]()
    assert not runs_alike(before, after)
    assert not verify_programs(before, after)


@pytest.mark.parametrize("name", RIGHT)
def test_what_is_right_is_equal(name):
    before, after = RIGHT[name]()
    assert runs_alike(before, after)
    verdict = verify_programs(before, after)
    assert verdict, verdict


@pytest.mark.parametrize("name", UNUSUAL)
def test_what_is_right_never_differs(name):
    before, after = UNUSUAL[name]()
    assert runs_alike(before, after)
    assert verify_programs(before, after).outcome != "differ"


def test_a_bias_that_each_rank_adds_is_named():
    before, after = reduced_in_halves_after_linear_ops(bias=1.0)
    verdict = verify_programs(before, after)
    assert not runs_alike(before, after)
    assert verdict.outcome == "differ" and "the bias counts 2 times" in verdict.reason


def logging_loop(limit):
    return program(
        data("x", []),
        f"%limit = pd_op.full(shape = [], value = {limit}) : {F}",
        f"%first = pd_op.less_than(%x, %limit) : {B}",
        f"%last = pd_op.while(%first, %x) {{ ^bb0(%i: {F}):",
        f'"pd_op.opaque"(%i) <{{op_name = "my.log", operand_layout = "t", result_layout = ""}}> : ({F}) -> ()',
        f"%next = pd_op.scale(%i, bias = 1.0) : {F}",
        f"%again = pd_op.less_than(%next, %limit) : {B}",
        f"pd_op.yield(%again, %next) }} : {F}",
        f"%y = pd_op.assign(%x) : {F}",
    )


def test_an_unknown_op_in_a_loop_must_run_as_often():
    assert verify_programs(logging_loop(5.0), logging_loop(5.0))
    assert verify_programs(logging_loop(5.0), logging_loop(6.0)).outcome == "not decided"
