"""The communication passes keep results, and send less or later."""

import random
import threading

import numpy as np
import pytest
from pirkit.analysis.dataflow import producers
from pirkit.dialects import Builder, Mesh, PirkitError, Placement, pd, verify
from pirkit.dialects.define.definition import dist
from pirkit.dialects.dist.attributes import MeshAttr, ShardedAttr
from pirkit.dialects.dist.placement import Sharded
from pirkit.dialects.dist.program import LOCAL, MESH, SHARDED
from pirkit.dialects.ir.program import main_function, new_program
from pirkit.formats.paddle.rank.collectives import typed
from pirkit.passes import PassManager, new_pass
from pirkit.runtime import run
from pirkit.runtime.interpreter import Request
from pirkit.runtime.overlap import Stream
from rank_programs import run_exported
from support import Model, apply, assert_close, assert_same, build, count, floats, megatron, sent
from xdsl.dialects.builtin import UnitAttr
from xdsl.ir import Block

GPT, LLAMA = Model("gpt_adamw"), Model("llama_adamw")
MESH_2X2 = Mesh.of({"dp": 2, "mp": 2})
DP, MP = MESH_2X2.along(["dp"]), MESH_2X2.along(["mp"])
BUCKETS, OVERLAP = "auto_parallel_data_parallel_optimization", "allreduce_matmul_grad_overlapping"
PROMOTION, DEPENDENCIES = "auto_parallel_fused_linear_promotion", "auto_parallel_supplement_explicit_dependencies"
SEQUENCE, CLIP = "auto_parallel_sequence_parallel_optimization", "auto_parallel_grad_clip"
EMBEDDING, LOSS = "auto_parallel_c_embedding_pass", "replace_with_parallel_cross_entropy"
ALL = ["fuse_all_reduce", BUCKETS, OVERLAP, PROMOTION, DEPENDENCIES, SEQUENCE, CLIP, EMBEDDING, LOSS]


def local(function, **inputs):
    """A program with explicit collectives, and its inputs. Each input is an array and an axis or `_` per dimension."""
    block, arrays = Block(), {name: x for name, (x, _) in inputs.items()}
    with Builder(block):
        pieces = {}
        for name, (x, axes) in inputs.items():
            placement = Placement(tuple(() if axis == "_" else (axis,) for axis in axes.split()))
            pieces[name] = pd.data(name=name, shape=placement.local_shape(x.shape, MESH_2X2), dtype=x.dtype)
            pieces[name].value.owner.attributes[SHARDED] = ShardedAttr(Sharded(x.shape, placement))
        for index, result in enumerate(function(**pieces)):
            pd.fetch(result, name=f"out{index}", col=index)
    program = new_program(block)
    main_function(program).attributes.update({MESH: MeshAttr(MESH_2X2), LOCAL: UnitAttr()})
    return program, arrays


def compared(case, pipeline):
    """The runs before and after, which give the same results."""
    program, inputs = case
    before, after = run(program, inputs), run(apply(program, pipeline), inputs)
    assert_same(after.outputs, before.outputs)
    return before, after


def kinds(result):
    return [collective["kind"] for collective in result.ranks[0]["collectives"]]


def joined(piece, dim, over=MP):
    """For fetching. A test tells these gathers from others by counting."""
    return dist.all_gather(piece, over=over, dim=dim)


def plan(*passes, **options):
    return megatron(passes={name: {} for name in passes}, **options)


@pytest.mark.parametrize("name", ["fuse_all_reduce", BUCKETS])
def test_gradients_travel_in_one_bucket(name):
    ranks = LLAMA.verify(apply(LLAMA.load(), plan=plan(name, gated=True, mp=1)))
    assert len(ranks[0]["collectives"]) == 2  # the loss, which the backward pass reads, and the gradients


def test_no_bucket_exceeds_the_limit():
    passes = {"fuse_all_reduce": {"max_memory_size": 40_000}}
    ranks = LLAMA.verify(apply(LLAMA.load(), plan=megatron(gated=True, mp=1, passes=passes)))
    sizes = [collective["bytes"] for collective in ranks[0]["collectives"]]
    assert max(sizes) <= 40_000 and len(sizes) <= 2 + sum(sizes) // 30_000


def test_buckets_keep_dtypes_and_kinds_apart():
    def step(a, b, c, d):
        return [dist.all_reduce(x, over=DP) for x in (a, b, c, d)] + [dist.all_reduce(a, over=DP, kind="max")]

    dtypes = dict(a="float32", b="float32", c="float16", d="float16")
    inputs = {name: (floats(6, seed=ord(name), dtype=dtype), "dp") for name, dtype in dtypes.items()}
    _, after = compared(local(step, **inputs), "fuse_all_reduce")
    assert sorted(c["bytes"] for c in after.ranks[0]["collectives"]) == [12, 12, 24]
    assert_close(after.outputs["out4"], inputs["a"][0].reshape(2, 3).max(0))


@pytest.mark.parametrize("seed", range(25))
def test_buckets_in_any_dataflow(seed):
    def step(x, y):
        draw, values = random.Random(seed), [x, y]
        for _ in range(14):
            value, over = draw.choice(values), draw.choice([DP, MP, MESH_2X2])
            dim, choice = draw.randrange(-3, 3), draw.randrange(5)
            if choice == 0 and value.shape[dim] < 16:
                values.append(dist.all_gather(value, over=over, dim=dim))
            elif choice == 1:
                even = value.shape[dim] % over.size == 0
                values.append(dist.reduce_scatter(value, over=over, dim=dim) if even else pd.tanh(value))
            elif choice == 2:
                values.append(pd.tanh_grad(pd.tanh(value), pd.tanh(value + pd.mean(draw.choice(values)))))
            else:
                total = dist.all_reduce(value, over=over, kind=draw.choice(["sum", "sum", "max"]))
                values.append(total * 0.5 if choice == 3 else total)
        return [joined(pd.tanh(value), 0, MESH_2X2) for value in values]

    case = local(step, x=(floats(8, 4, 4), "dp _ mp"), y=(floats(4, 8, 2), "mp dp _"))
    before, after = compared(case, f"{BUCKETS},{DEPENDENCIES}")
    assert len(kinds(after)) < len(kinds(before))
    assert sent(after.ranks[0]) == sent(before.ranks[0])


@pytest.mark.parametrize("over", [MP, MESH_2X2], ids=["two", "four"])
def test_uneven_pieces_share_messages(over, tmp_path):
    def step(a, b, c):
        pieces = [(dist.reduce_scatter(x, over=over, dim=dim), x.shape, dim) for x, dim in ((a, 0), (b, -1), (c, 0))]
        return [typed(dist.all_gather, [x], shape, x.dtype, over=over, dim=dim) for x, shape, dim in pieces]

    program, inputs = local(step, a=(floats(5, 4), "_ mp"), b=(floats(4, 3), "mp _"), c=(floats(8), "mp"))
    before, after = compared((program, inputs), BUCKETS)
    assert kinds(after) == ["reduce_scatter", "all_gather"]
    assert_same(run_exported(apply(program, BUCKETS), tmp_path, inputs)[-1], before.outputs)
    assert len(kinds(compared((program, inputs), BUCKETS + "{use_sharding=true}")[1])) == 6


def test_dynamic_sizes_are_reported():
    program, _ = local(lambda a: [joined(dist.all_reduce(a, over=DP), 0) for _ in range(2)], a=(floats(5), "mp"))
    (report,) = PassManager([new_pass("fuse_all_reduce")]).apply(program).reports
    assert "2 collectives travel alone" in report.notes[0]


@pytest.mark.parametrize(("model", "fusions"), [(LLAMA, []), (GPT, ["fuse_gemm_epilogue"])], ids=["llama", "gpt"])
def test_every_input_gradient_is_overlapped(model, fusions):
    program = apply(model.load(), plan=plan(OVERLAP, *fusions, gated=model is LLAMA))
    assert sum("overlapped" in c for c in model.verify(program)[0]["collectives"]) == 8
    names = " ".join(op.name for op in main_function(program).body.block.ops)
    assert all("pd_op.matmul" in after.partition("dist.wait")[0] for after in names.split("all_reduce_start")[1:])


def layer_gradients(transposed=False):
    def step(x, w, out_grad):
        x_grad, w_grad = pd.matmul_grad(x, w, out_grad, transpose_y=transposed)
        w_grad = dist.all_reduce(w_grad, over=DP)
        return joined(dist.all_reduce(x_grad, over=MP), 0, DP), joined(w_grad, int(not transposed))

    weight = (floats(6, 5), "mp _") if transposed else (floats(5, 6), "_ mp")
    return local(step, x=(floats(4, 3, 5), "dp _ _"), w=weight, out_grad=(floats(4, 3, 6), "dp _ mp"))


@pytest.mark.parametrize("transposed", [False, True])
def test_overlap_keeps_gradients(transposed):
    _, after = compared(layer_gradients(transposed), OVERLAP)
    assert after.ranks[0]["collectives"][0] == dict(
        kind="all_reduce", axes=["mp"], group_size=2, bytes=120, overlapped=True
    )


def test_overlap_under_mpi():
    pytest.importorskip("mpi4py")
    program, inputs = layer_gradients()
    program = apply(program, f"{OVERLAP},{BUCKETS},{DEPENDENCIES}")
    simulated, real = (run(program, inputs, steps=3, engine=engine) for engine in ("sim", "mpi"))
    assert_same(real.outputs, simulated.outputs, tolerance=0)
    assert real.ranks == simulated.ranks and count(program, "dist.all_reduce_start")


@pytest.mark.parametrize("target", ["cpu", "gpu"])
def test_overlap_and_dependencies_are_exported(target, tmp_path):
    program, inputs = layer_gradients()
    changed = apply(program, f"{OVERLAP},{BUCKETS},{DEPENDENCIES}")
    assert count(changed, "depend") and count(changed, "dist.wait")
    for outputs in run_exported(changed, tmp_path, inputs, target=target):
        assert_same(outputs, run(program, inputs).outputs)
    assert "depend" not in (tmp_path / "0.json").read_text()


def test_a_start_returns_before_the_others_have_come():
    program, _ = local(lambda x: [dist.wait(dist.all_reduce_start(x, over=DP))], x=(floats(2), "_"))
    start, wait = (op for op in program.walk() if op.name.startswith("dist."))
    others = threading.Event()
    stream = Stream(lambda request: request.tensor * (2 if others.wait(60) else 0))
    started = stream.answer(Request(start, np.ones(2)))
    others.set()
    assert stream.answer(Request(wait, started)).tolist() == [2, 2]


def test_reading_before_the_wait_is_refused():
    with pytest.raises(PirkitError, match="pd_op.relu: it reads the result of dist.all_reduce_start"):
        run(*local(lambda x: [pd.relu(dist.all_reduce_start(x, over=DP))], x=(floats(2), "_")))


@pytest.mark.parametrize(("rows", "over"), [(4, MP), (5, MP), (4, MESH_2X2)])
def test_reduce_scatter_halves_the_traffic(rows, over):
    def step(x):
        piece = dist.slice(dist.all_reduce(x, over=over), over=MP, dim=0)
        return [joined(joined(piece, 0), 1, DP)]

    before, after = compared(local(step, x=(floats(rows, 6, 4), "_ dp mp")), SEQUENCE)
    first, scattered = ({"collectives": result.ranks[0]["collectives"][:1]} for result in (before, after))
    assert kinds(after)[0] == "reduce_scatter" and sent(scattered) <= sent(first) / 2


def test_promoted_bias_is_added_once():
    def step(x, w, b):
        return [dist.all_reduce(x @ w, over=MP) + b]

    zeros, ones = np.zeros((4, 3), "float32"), np.ones(3, "float32")
    program, inputs = local(step, x=(floats(2, 4), "_ mp"), w=(zeros, "mp _"), b=(ones, "_"))
    program = apply(program, f"{PROMOTION},fuse_gemm_epilogue")
    assert count(program, "fused_gemm_epilogue") == 1
    assert run(program, inputs).outputs["out0"].tolist() == [[1, 1, 1]] * 2


def test_promotion_lets_row_parallel_layers_fuse():
    program = apply(GPT.load(), plan=plan(PROMOTION, "fuse_gemm_epilogue"))
    assert count(program, "fused_gemm_epilogue") == 24
    GPT.verify(program)


@pytest.mark.parametrize(("rows", "padding"), [(6, -1), (5, -1), (5, 3)])
def test_table_is_never_gathered(rows, padding):
    def step(ids, table):
        whole = joined(table, 0)
        out = pd.embedding(ids, whole, padding_idx=padding)
        gradient = dist.all_reduce(pd.embedding_grad(ids, whole, out + 1.0, padding_idx=padding), over=DP)
        return joined(out, 0, DP), joined(dist.slice(gradient, over=MP, dim=0), 0)

    case = local(step, ids=(np.array([4, 0, 3, 4, 2, 1]), "dp"), table=(floats(rows, 4), "mp _"))
    _, after = compared(case, EMBEDDING)
    assert kinds(after).count("all_gather") == 2  # for the two fetches


@pytest.mark.parametrize("classes", [6, 5])
@pytest.mark.parametrize("options", [{}, {"ignore_index": 4}, {"soft_label": True}], ids=["hard", "ignored", "soft"])
@pytest.mark.parametrize("trains", [False, True])
def test_logits_are_never_gathered(classes, options, trains):
    def step(x, w, label):
        softmax, loss = pd.cross_entropy_with_softmax(joined(x @ w, 1), label, **options)
        if not trains:
            return [loss]
        gradient = pd.cross_entropy_with_softmax_grad(label, softmax, loss * 2.0, **options)
        return loss, joined(dist.slice(gradient, over=MP, dim=1), 1)

    label = np.abs(floats(3, classes)) if "soft_label" in options else np.array([[4], [0], [2]])
    _, after = compared(
        local(step, x=(floats(3, 2), "_ _"), w=(floats(2, classes), "_ mp"), label=(label, "_ _")), LOSS
    )
    assert kinds(after) == ["all_reduce"] * 3 + ["all_gather"] * trains


def test_a_replicated_gradient_counts_once():
    def step(copied, rows, blocks):
        wholes = [copied, joined(rows, 0), joined(joined(blocks, 0, DP), 1)]
        return [pd.sqrt(pd.sum(pd.stack([pd.squared_l2_norm(x) for x in wholes])))]

    def norm(copied, rows, blocks):
        case = local(
            step,
            copied=(np.float32([copied, 0]), "_"),
            rows=(np.float32([0, 0, rows]), "mp"),
            blocks=(np.full((2, 2), blocks / 2, "float32"), "dp mp"),
        )
        _, after = compared(case, CLIP)
        assert [(c["kind"], c["bytes"]) for c in after.ranks[0]["collectives"]] == [("all_reduce", 4)]
        return after.outputs["out0"]

    assert (norm(3, 0, 0), norm(0, 3, 0), norm(3, 4, 12)) == (3, 3, 13)


def collective_orders(program):
    """The orders in which the collectives come, over some random legal orders of the ops."""
    ops, orders = list(main_function(program).body.block.ops), set()
    above = {op: set(producers(op)) for op in ops}
    for seed in range(5):
        draw, times = random.Random(seed), {}
        for op in ops:
            times[op] = max((times[other] for other in above[op]), default=0) + draw.expovariate(1) ** 4 + 1e-6
        orders.add(tuple(op for op in sorted(ops, key=times.get) if op.name.startswith("dist.all_")))
    return orders


def test_any_legal_order_gives_one_order_of_collectives():
    free = apply(LLAMA.load(), plan=plan(OVERLAP, gated=True))
    chained = apply(free, DEPENDENCIES)
    assert len(collective_orders(free)) > 1 and len(collective_orders(chained)) == 1
    assert LLAMA.verify(chained) == LLAMA.verify(free)


def test_all_together():
    program = apply(LLAMA.load(), plan=plan(*ALL, "fuse", gated=True))
    assert sum(c["axes"] == ["dp"] for c in LLAMA.verify(program)[0]["collectives"]) == 2


@pytest.mark.parametrize(
    ("other", "options", "most"),
    [
        ("auto_parallel_sharding", {"stage": 1, "axis": "dp"}, 4),
        ("pipeline_scheduler_1F1B", {"num_micro_batches": 2}, 2),
    ],
)
def test_with_other_training_passes(other, options, most):
    chosen = plan(*ALL, gated=True, dp=3 if "stage" in options else 2, mp=1)
    chosen["passes"][other] = options
    if other.startswith("pipeline"):
        chosen |= {"mesh": chosen["mesh"] | {"pp": 2}, "pipeline": {"axis": "pp"}}
    ranks = LLAMA.verify(apply(LLAMA.load(), plan=chosen))
    assert 0 < sum("dp" in c["axes"] for c in ranks[0]["collectives"]) <= most


def test_without_a_mesh_there_is_nothing_to_do():
    program = build(pd.sqrt, x=floats(1))
    reports = PassManager([new_pass(name) for name in ALL]).apply(program).reports
    assert [report.notes for report in reports] == [["nothing to do"]] * len(ALL)
    verify(program)


def test_bad_use_is_named():
    with pytest.raises(PirkitError, match="max_memory_size .* must be above 0"):
        new_pass("fuse_all_reduce", {"max_memory_size": 0})
    with pytest.raises(PirkitError, match="amp_level"):
        new_pass(PROMOTION, {"amp_level": "fast"})
    with pytest.raises(PirkitError, match="after spmd-lower"):
        apply(build(pd.relu, x=floats(2)), "fuse_all_reduce", {"mesh": {"dp": 2}})
