"""Every op gives the same results however it is split. `samples/` holds the calls."""

import pytest
from pirkit.dialects.define.definition import OPS
from sample_programs import sample_program
from samples import all_samples, exemptions
from soundness import check_sample

SAMPLES = all_samples()


def test_every_op_has_a_sample_or_a_reason():
    built = (sample_program(name, sample) for name, samples in SAMPLES.items() for sample in samples)
    covered = {op.name for each in built for op in each.ops}
    # Other tests define ops of their own.
    ours = {name for name, op in OPS.items() if op.kernel.__module__.startswith("pirkit.")}
    ours = {name for name in ours if name.partition(".")[0] in ("pd_op", "dist")}
    assert len(ours) > 300
    missing = " ".join(sorted(ours - covered - set(exemptions())))
    assert not missing, f"add a sample, or a reason for having none, to tests/samples for: {missing}"
    assert all(name in OPS and reason for name, reason in exemptions().items())


@pytest.mark.parametrize("turn", [1, pytest.param(0, marks=pytest.mark.sweep)])
@pytest.mark.parametrize("name", sorted(SAMPLES))
def test_any_split_gives_the_whole_results(name, turn):
    """An op's samples take the two halves of the trials by turns."""
    for index, sample in enumerate(SAMPLES[name]):
        check_sample(name, sample, seed=index, half=(index + turn) % 2)
