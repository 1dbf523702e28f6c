"""The exact verifier on what the passes make, and on the bugs that distributed trainers have."""

import re

import pytest
from pirkit import pir
from pirkit.dialects import pd
from pirkit.formats import parse, save
from pirkit.formats.mlir.text import print_mlir
from pirkit.pir import ops
from pirkit.tools import compile_program
from pirkit.verify import NotEqual, verify_programs
from plan_cases import draw_case, seeds
from support import Model, apply, build, command, floats, megatron

pytestmark = pytest.mark.filterwarnings("ignore::pirkit.dialects.PirkitWarning")

ZERO = {"auto_parallel_sharding": {"stage": 1, "axis": "dp"}}
HUGE = 1 << 20
"""No kernel could run on a batch of this size, so the verdict rests on algebra alone."""


def assert_equal(before, after):
    verdict = verify_programs(before, after)
    assert verdict.outcome == "equal", verdict.reason


@pytest.mark.parametrize("seed", seeds(10, 400))
def test_any_plan_is_equal(seed):
    case = draw_case(seed)
    print(case)
    assert_equal(case.program, apply(case.program, plan=case.plan))


@pytest.mark.parametrize("seed", [57, 99, 393])
def test_a_rare_plan_is_equal(seed):
    """A bucket that waits for another; sizes that are listed over two axes; and such lists in a bucket."""
    test_any_plan_is_equal(seed)


@pytest.mark.parametrize(
    ("name", "plan"),
    [
        ("llama_adamw", megatron(gated=True, dp=3, passes={"fuse": {}, "fuse_all_reduce": {}})),
        ("resnet_momentum", {"mesh": {"dp": 2}, "shard": {"image": ["dp", "_", "_", "_"]}, "passes": {"fuse": {}}}),
        ("control_flow", {"mesh": {"dp": 3}, "shard": {"x": ["dp", "_"]}}),
        ("moe", {"mesh": {"ep": 2}, "shard": {"layers.*.up.weight": ["ep", "_", "_"]}}),
    ],
)
def test_saved_models_are_equal_under_a_plan(name, plan):
    program = Model(name).load()
    assert_equal(program, apply(program, plan=plan))


@pytest.mark.parametrize("name", ["resnet", "bert"])
def test_folded_weights_are_equal_to_what_they_were_folded_from(name):
    program = Model(name).load()
    assert_equal(program, apply(program, "inference"))


def biased_by_position(x):
    """As ALiBi is: the same for each sample, with the samples and heads merged."""
    slopes = pd.expand(pd.reshape(pd.arange(start=0, end=6, step=1, dtype="float32"), shape=[1, 2, 3]), shape=[4, 2, 3])
    return pd.softmax(pd.reshape(x, shape=[8, 3]) + pd.reshape(slopes, shape=[8, 3]))


def anchors(x):
    image = pd.reshape(x, shape=[0, 1, 2, 3])
    return pd.prior_box(pd.tanh(image), image, min_sizes=[1.0], aspect_ratios=[1.0], variances=[0.1] * 4)[0]


@pytest.mark.parametrize(("function", "dynamic"), [(biased_by_position, []), (anchors, ["x"])])
def test_a_split_batch_is_followed(function, dynamic):
    program = build(function, dynamic, x=floats(4, 2, 3))
    assert_equal(program, apply(program, plan={"mesh": {"dp": 2}, "shard": {"x": ["dp", "_", "_"]}}))


def test_a_strided_slice_is_one_element_of_each_group():
    def neighbours(index):
        return build(lambda x: pd.strided_slice(x, axes=[1], starts=[index], ends=[6], strides=[2]), x=floats(2, 6))

    odd = build(lambda x: pd.unbind(pd.reshape(x, shape=[2, 3, 2]), axis=2)[1], x=floats(2, 6))
    assert_equal(neighbours(1), odd)
    assert verify_programs(neighbours(0), odd).outcome == "differ"


def step(rows=HUGE):
    """Two layers, a tied head, a global norm and weight decay."""
    with pir.program_guard(pir.Program()) as program:
        table = pir.parameter("embed", [64, 16])
        x = ops.embedding(pir.data("ids", [rows, 8], "int64"), table)
        for layer in range(2):
            up, down = pir.parameter(f"{layer}.up", [16, 32]), pir.parameter(f"{layer}.down", [32, 16])
            x = ops.softmax(ops.tanh(x @ up) @ down) * pir.parameter(f"{layer}.gain", [16])
        logits = ops.matmul(x, table, transpose_y=True)
        loss = ops.mean(ops.cross_entropy_with_softmax(logits, pir.data("labels", [rows, 8, 1], "int64"))[1])
        clip = pir.optimizer.ClipGradByGlobalNorm(1.0)
        pir.optimizer.AdamW(1e-4, grad_clip=clip, weight_decay=0.1).minimize(loss)
        pir.fetch(loss, "loss")
    return program.module


def plan(**passes):
    shard = {"ids": ["dp", "_"], "labels": ["dp", "_", "_"], "*.up": ["_", "mp"], "*.down": ["mp", "_"]}
    found = {"mesh": {"dp": 2, "mp": 2}, "shard": shard, "passes": passes}
    if "pipeline_scheduler_1F1B" in passes:
        found |= {"mesh": {"pp": 2, "dp": 2, "mp": 2}, "pipeline": {"axis": "pp"}}
    return found


def replaced(pattern, new, which=0):
    def edit(text):
        found = list(re.finditer(pattern, text))[which]
        return text[: found.start()] + found.expand(new) + text[found.end() :]

    return edit


def bypassed(pattern, which=0):
    """Readers get the op's operand."""

    def edit(text):
        found = list(re.finditer(rf"(%\w+) = {pattern}", text))[which]
        return text[: found.end()] + re.sub(rf"{found[1]}\b", found[2], text[found.end() :])

    return edit


def twice(text):
    found = re.search(r"(%\w+) = dist.all_reduce\((%\w+)(, over = <mp.*\n)", text)
    return text.replace(found[0], f"%once = dist.all_reduce({found[2]}{found[3]}{found[0].replace(found[2], '%once')}")


def swapped_layers(text):
    return re.sub(r'(parameter\(name = ")([01])\.up', lambda found: f"{found[1]}{1 - int(found[2])}.up", text)


def one_update_lost(text):
    return re.sub(r' *pd_op.write_back\(%\w+, name = "shared_embed".*\n', "", text)


PIPELINE = {"pipeline_scheduler_1F1B": {"num_micro_batches": 4}}
TIED = PIPELINE | {"auto_parallel_sync_shared_params": {}}
MERGE = {"auto_parallel_gradient_merge_pass": {"k_steps": 4}}
BUGS = {
    "lost": ({}, bypassed(r"dist.all_reduce\((%\w+), over = <mp"), r"is a partial sum over mp; softmax needs it whole"),
    "doubled": (PIPELINE, twice, r"%once is the same on all ranks along mp, so it counts 2 times"),
    "wrong group": ({}, replaced(r"(all_reduce\(%\w+, over = <)mp", r"\1dp"), r"the ranks along dp hold no parts"),
    "wrong slice": (ZERO, replaced(r"(dist.slice\(%\w+, over = <)dp", r"\1mp"), r"split over (mp|dp)"),
    "local count": (
        {},
        replaced(r"value = 8\.?388608(\.0|e\+06)", "value = 4194304.0"),
        r"'loss' is 2 times what it was",
    ),
    "not averaged": (MERGE, replaced(r"(value = )4\.0\)", r"\g<1>1.0)", -1), r"4 times the right value"),
    "norm of one shard": ({}, bypassed(r"dist.all_reduce\((%\w+), over = <mp", -1), r"sqrt needs it whole"),
    "norm of one stage": (PIPELINE, replaced(r"(stack\(\[)(%\w+), %\w+", r"\1\2, \2"), r"it leaves out"),
    "stale copy": (TIED, one_update_lost, r"the derived state 'shared_embed'"),
    "no decay": (ZERO, replaced("with_decay = true", "with_decay = false"), r"its with_decay is False, but True"),
    "other weight": ({}, swapped_layers, r"it reads '1.up' in the place of '0.up'"),
}


@pytest.mark.parametrize("bug", BUGS)
def test_a_bug_is_found_and_placed(bug, tmp_path):
    passes, edit, message = BUGS[bug]
    before, path = step(), tmp_path / "after.mlir"
    path.write_text(edit(print_mlir(apply(before, plan=plan(**passes)))))
    verdict = verify_programs(before, path)
    assert verdict.outcome == "differ" and not verdict, verdict
    assert re.search(r"after\.mlir:\d+", verdict.reason) and re.search(message, verdict.reason), verdict.reason


def test_merged_steps_must_add_up_all_their_batches():
    """Four times the last gradient is right while every step has the same batch."""
    before = step()
    text = print_mlir(apply(before, "auto_parallel_gradient_merge_pass{k_steps=4}"))
    assert_equal(before, parse(text))
    state = re.search(r'(%\w+) = pd_op.data\(name = "embed@GRAD@MERGE"', text)[1]
    total, gradient = re.search(rf"(%\w+) = pd_op.add\({state}, (%\w+)\)", text).groups()
    edited = re.sub(rf"pd_op.divide\({total}, %\w+\)", f"pd_op.assign({gradient})", text)
    assert edited != text and not verify_programs(before, parse(edited))


def program(function, rows=HUGE):
    with pir.program_guard(pir.Program()) as made:
        pir.fetch(function(pir.data("x", [rows, 64]), pir.parameter("w", [64, 64])), "out")
    return made


SAME = {
    "distributed": (lambda x, w: (x + ops.tanh(x)) @ w, lambda x, w: ops.tanh(x) @ w + x @ w),
    "factor moved": (lambda x, w: ops.relu(x @ w / 24), lambda x, w: ops.relu(x @ (w * (1 / 24)))),
    "transposed": (lambda x, w: x @ w, lambda x, w: ops.transpose(ops.matmul(w, x, True, True), [1, 0])),
    "softmax": (lambda x, w: ops.softmax(x @ w), lambda x, w: ops.exp(ops.log_softmax(x @ w))),
    "packed": (lambda x, w: x @ w, lambda x, w: ops.split(x @ ops.concat([w, w * w], axis=1), [64, 64], axis=1)[0]),
}
OTHER = {
    "transposed": (lambda x, w: x @ w, lambda x, w: ops.matmul(x, w, False, True)),
    "commuted": (lambda x, w: x @ w @ ops.tanh(w), lambda x, w: x @ ops.tanh(w) @ w),
    "axis": (lambda x, w: x @ ops.softmax(w, 0), lambda x, w: x @ ops.softmax(w, 1)),
    "sum of products": (lambda x, w: x * ops.sum(w * w), lambda x, w: x * ops.sum(w) * ops.sum(w)),
    "halves": (lambda x, w: (x @ w)[:, :32], lambda x, w: (x @ w)[:, 32:]),
    "diagonal": (lambda x, w: x @ ops.tril(w * 0 + 1) @ w, lambda x, w: x @ ops.tril(w * 0 + 1, 1) @ w),
    "rounded": (lambda x, w: x @ w, lambda x, w: (x @ w).astype("int64").astype("float32")),
}


@pytest.mark.parametrize("name", SAME)
def test_algebra_finds_what_is_equal(name):
    assert_equal(*map(program, SAME[name]))


@pytest.mark.parametrize("name", OTHER)
def test_a_near_miss_is_never_equal_and_a_small_one_is_refuted(name):
    assert not verify_programs(*map(program, OTHER[name]))
    assert verify_programs(*(program(function, rows=4) for function in OTHER[name])).outcome == "differ"


def test_an_identity_that_it_lacks_is_not_decided():
    spellings = lambda x, w: ops.tanh(x @ w), lambda x, w: ops.sigmoid(x @ w * 2) * 2 - 1  # noqa: E731
    assert verify_programs(*map(program, spellings)).outcome == "not decided"
    verdict = verify_programs(*(program(function, rows=4) for function in spellings))
    assert verdict.outcome == "not decided" and "sampled data finds no difference" in verdict.reason


UNKNOWN = """
builtin.module {{ func.func @main() {{
  %x = pd_op.data(name = "x", shape = [4], dtype = float32) : tensor<4xf32>
  %{0} = "pd_op.opaque"(%x) <{{op_name = "my.{0}", operand_layout = "t", result_layout = "t"}}> {type}
  %{1} = "pd_op.opaque"(%x) <{{op_name = "my.{1}", operand_layout = "t", result_layout = "t"}}> {type}
  %y = pd_op.add(%a, %b) : tensor<4xf32>
  pd_op.fetch(%y, name = "y")
  func.return
}} }}
"""


def test_an_unknown_op_may_stay_but_not_move():
    first, second = (parse(UNKNOWN.format(*names, type=": (tensor<4xf32>) -> tensor<4xf32>")) for names in ("ab", "ba"))
    assert_equal(first, first.clone())
    verdict = verify_programs(first, second)
    assert verdict.outcome == "not decided" and "my.b" in verdict.reason


def test_a_loop_is_held_to_its_body():
    before = Model("control_flow").load()
    text = print_mlir(before)
    body = text.index("pd_op.while")
    edited = text[:body] + text[body:].replace("pd_op.add(", "pd_op.subtract(", 1)
    assert edited != text and not verify_programs(before, parse(edited))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [('"ids"', '"tokens"', "no input 'ids'"), ('"loss"', '"cost"', "no fetch 'loss'"), ('"0.gain"', '"g"', "no state")],
)
def test_other_names_are_told_apart_at_once(old, new, message):
    verdict = verify_programs(step(), parse(print_mlir(step()).replace(old, new)))
    assert verdict.outcome == "differ" and message in verdict.reason


def test_the_command_has_a_status_for_each_outcome(tmp_path):
    before, after = tmp_path / "before.mlir", tmp_path / "after.mlir"
    save(step(), before)

    def status(program, *options):
        save(program, after)
        return command("pirkit-verify", before, after, *options).returncode

    assert status(apply(step(), plan=plan())) == 0
    assert status(step(rows=8)) == 1
    assert status(apply(step(), "auto_parallel_quantization")) == 3
    missing = command("pirkit-verify", before, tmp_path / "absent.mlir")
    assert missing.returncode == 2 and "absent.mlir" in missing.stderr


WRONG_PATTERN = """
from pirkit.drr import pattern, tensor

@pattern
def careless(src, dst, x=tensor("... n")):
    return {src.softmax(x, axis=-1): dst.softmax(x, axis=0)}
"""


def test_each_pass_is_verified(tmp_path):
    source, output, patterns = tmp_path / "step.mlir", tmp_path / "out.mlir", tmp_path / "careless.py"
    save(program(lambda x, w: ops.softmax(x @ w + ops.sum(w, axis=[0]))), source)
    patterns.write_text(WRONG_PATTERN)
    done = command("pirkit-opt", source, "--load", patterns, "-p", "fuse,careless", "--verify", "-o", output)
    assert done.returncode == 1 and "after careless the results differ" in done.stderr and not output.exists()
    assert command("pirkit-opt", source, "-p", "auto_parallel_quantization", "--verify").returncode == 3

    recipe = plan(**ZERO, **TIED, **MERGE, auto_parallel_fp16={}, auto_parallel_recompute={}, fuse={})
    compile_program(step(), recipe, verify=True)
    with pytest.raises(NotEqual, match="rounds") as raised:
        compile_program(step(), passes="auto_parallel_quantization", verify=True)
    assert raised.value.verdict.outcome == "not decided"
