"""A pipeline takes the model's own loss and a dynamic batch, or says what stands in the way."""

import numpy as np
import pytest
from pirkit.dialects import PirkitError, pd
from pirkit.formats import load
from pirkit.runtime import run
from pirkit.verify import verify_programs
from small_steps import pipeline, sgd_step
from support import apply, assert_close, assert_same, count, floats

WEIGHTS = {"a": floats(4, 4) / 2, "b": floats(4, 4, seed=1) / 2}
MERGE = {"auto_parallel_gradient_merge_pass": {"k_steps": 2}}


def batch(rows=8, ignored=3):
    """The first rows have no loss, so a whole micro-batch keeps nothing."""
    x = floats(rows, 4)
    x[:ignored] = 0
    return {"x": x}


def losses(x, a, b):
    return pd.square(pd.tanh(x @ a) @ b)


def kept(loss):
    return pd.greater_than(loss, pd.full(shape=[], value=0))


def mask(loss):
    return pd.cast(kept(loss), dtype="float32")


LOSSES = {
    "masked": lambda loss: pd.sum(loss * mask(loss)) / pd.sum(mask(loss)),
    "weights_divided": lambda loss: pd.sum(loss * (mask(loss) / pd.sum(mask(loss)))),
    "two_sums": lambda loss: (pd.sum(loss) + pd.sum(pd.sin(loss)) * 0.1) / (pd.sum(mask(loss)) + 1e-3),
    "selected": lambda loss: pd.mean(pd.masked_select(loss, kept(loss))),
    "einsum": lambda loss: pd.sum(pd.einsum([loss, mask(loss)], equation="ij,ij->i")[0]) / pd.sum(mask(loss)),
    "root_of_mean": lambda loss: pd.sqrt(pd.mean(loss)),
}


def step(loss_of, **options):
    return sgd_step(lambda **values: loss_of(losses(**values)), batch(), WEIGHTS, **options)


def plan(passes=None, scheduler="1F1B"):
    return pipeline(scheduler, 2, 2, passes) | {"mesh": {"dp": 2, "pp": 2}, "shard": {"x": ["dp", "_"]}}


def assert_trains_alike(program, lowered, inputs):
    assert_same(run(lowered, inputs, WEIGHTS).outputs, run(program, inputs, WEIGHTS).outputs)


@pytest.mark.parametrize("name", LOSSES)
def test_a_figure_of_the_whole_batch_is_applied_to_the_summed_gradients(name):
    program = step(LOSSES[name], clip=0.5 if name == "selected" else None)
    lowered = apply(program, plan=plan(scheduler="ZBH1" if name == "masked" else "1F1B"))
    assert_trains_alike(program, lowered, batch())
    assert count(lowered, "matmul") == 2
    assert (verdict := verify_programs(program, lowered)), verdict


def test_a_mean_of_no_selected_loss_moves_no_weight():
    got = run(apply(step(LOSSES["selected"]), plan=plan()), batch(ignored=8), WEIGHTS).outputs
    assert np.isnan(got["loss"])
    assert_close(got["state/a"], WEIGHTS["a"])


def test_each_merged_step_has_its_own_count():
    program, inputs = step(LOSSES["masked"]), [batch(ignored=1), batch(ignored=6)]
    lowered, state = apply(program, plan=plan(MERGE)), WEIGHTS
    for each in inputs:
        state = run(lowered, each, state).state
    apart = [run(program, each, WEIGHTS).outputs["state/a"] for each in inputs]
    assert_close(state["a"], (apart[0] + apart[1]) / 2)


@pytest.mark.parametrize(("dtype", "size"), [("bfloat16", 1), ("float16", 1), ("float16", 1e-4)])
def test_the_count_is_applied_in_16_bits(dtype, size):
    """Small gradients need the loss scale, and large ones would overflow without the count."""
    program = step(lambda loss: pd.sum(loss * mask(loss) * size) / pd.sum(mask(loss)))
    lowered = apply(program, plan=plan({"auto_parallel_amp": {"dtype": dtype, "init_loss_scaling": 16384.0}}))
    got, want = (run(each, batch(), WEIGHTS).outputs["state/a"] - WEIGHTS["a"] for each in (lowered, program))
    assert_close(got / size, want / size, 0.03)


@pytest.mark.parametrize("otherwise", ["sum", "zero"])
def test_a_loss_that_branches_on_its_count(otherwise, tmp_path):
    import paddle

    paddle.enable_static()
    main = paddle.static.Program()
    with paddle.static.program_guard(main, paddle.static.Program()), paddle.utils.unique_name.guard():
        a, b = (paddle.static.create_parameter([4, 4], "float32", attr=paddle.ParamAttr(name)) for name in "ab")
        loss = paddle.square(paddle.tanh(paddle.static.data("x", [8, 4]) @ a) @ b)
        weights = (loss > 0).astype("float32")
        total = weights.sum()
        fallback = {"sum": lambda: (loss * weights).sum(), "zero": lambda: paddle.zeros([])}[otherwise]
        loss = paddle.static.nn.cond(total > 0, lambda: (loss * weights).sum() / total, fallback)
        paddle.optimizer.SGD(1.0).minimize(loss)
        paddle._pir_ops.fetch(loss, "loss", 0)
    (tmp_path / "model.pir").write_text(str(main))
    program = load(tmp_path / "model.pir")
    lowered = apply(program, plan=plan())
    state = WEIGHTS | {"learning_rate_0": np.ones((), "float32")}
    assert count(program, "if") == 2 and count(lowered, "if") == 0
    assert (verdict := verify_programs(program, lowered)), verdict
    for inputs in (batch(), batch(ignored=8)):
        assert_same(run(lowered, inputs, state).outputs, run(program, inputs, state).outputs)


def test_a_dynamic_batch_is_measured_on_the_inputs():
    """No one factor serves two means, and dropout needs each micro-batch's place in the batch."""

    def loss(x, a, b):
        hidden = pd.dropout(pd.tanh(x @ a), p=0.5)[0]
        return pd.mean(pd.square(hidden @ b)) + pd.mean(pd.reshape(hidden, shape=[-1]))

    program = sgd_step(loss, batch(), WEIGHTS, any_batch=True)
    lowered = apply(program, plan=plan())
    for rows in (8, 11, 1):
        assert_trains_alike(program, lowered, batch(rows, ignored=0))


def test_a_dead_statistic_is_no_obstacle():
    def loss(each):
        pd.cumsum(each - pd.mean(each), axis=0)
        return pd.mean(each)

    program = step(loss)
    for passes in ({}, MERGE):
        assert count(apply(program, plan=plan(passes)), "cumsum") == 0


@pytest.mark.parametrize(
    ("loss", "says"),
    [
        (
            lambda loss: LOSSES["masked"](loss) + pd.mean(pd.sin(loss)),
            r"pd_op.sum.*because of .*pd_op.add.*inputs alone",
        ),
        (lambda loss: pd.mean(pd.tanh(loss / pd.sum(loss))), r"pd_op.sum.*whole batch.*local_statistics"),
        (lambda loss: pd.mean(pd.sin(loss - pd.mean(loss, axis=[0]))), r"whole batch.*local_statistics"),
    ],
    ids=["one_term_divided", "not_linear", "a_vector"],
)
def test_what_cannot_be_applied_late_is_refused(loss, says):
    with pytest.raises(PirkitError, match=says):
        apply(step(loss), plan=plan())


def test_too_many_micro_batches_are_refused():
    with pytest.raises(PirkitError, match="num_micro_batches is 1,000,000,000, but the limit is 65,536"):
        apply(step(pd.mean), plan=pipeline("1F1B", 2, 10**9))
