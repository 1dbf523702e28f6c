"""Wrong programs fail the check, and none is called equal."""

import pytest
from plan_cases import seeds
from program_mutants import judged

# The gradient's norm stays above the clip on the check's data, so no run tells them apart.
NOT_TAKEN = {35: ["lost pd_op.maximum"]}


@pytest.mark.parametrize("seed", seeds(2, 40))
def test_a_mutant_that_runs_differently_is_caught(seed):
    wrong = [found for found in judged(seed, 4 if seed < 2 else 10) if found.is_wrong]
    assert wrong
    assert [found.name for found in wrong if found.check != "failed"] == NOT_TAKEN.get(seed, [])
    assert [found.name for found in wrong if found.verdict.outcome != "differ"] == NOT_TAKEN.get(seed, [])
    assert [found.name for found in wrong if found.verdict.outcome == "equal"] == []
