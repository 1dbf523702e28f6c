"""Any program trains under any plan as it does on one rank."""

import numpy as np
import pytest
from pirkit.runtime import run
from plan_cases import draw_case, seeds
from support import apply

pytestmark = pytest.mark.filterwarnings("ignore::pirkit.dialects.PirkitWarning")

UPDATES = 2
TOLERANCES = {"float32": 1e-3, "float16": 0.03, "bfloat16": 0.2}


def movements(case, outputs):
    """How far each weight has moved, by its float32 copy if it has one."""
    moved = {}
    for name, start in case.weights.items():
        end = outputs.get(f"state/{name}@MASTER", outputs.get(f"state/{name}", start))
        moved[name] = end.astype("float64") - start
    return moved


@pytest.mark.parametrize("seed", seeds(10, 400))
def test_any_plan_trains_as_one_rank_does(seed):
    case = draw_case(seed)
    print(case)
    merged, tolerance = case.steps_per_update, TOLERANCES[case.dtype]
    want = run(case.program, case.inputs, case.weights, steps=UPDATES).outputs
    got = run(apply(case.program, plan=case.plan), case.inputs, case.weights, steps=UPDATES * merged).outputs

    np.testing.assert_allclose(got["loss"], np.repeat(want["loss"], merged), rtol=tolerance / 4)
    wanted, moved = movements(case, want), movements(case, got)
    largest = max(map(np.linalg.norm, wanted.values()))
    for name in case.weights:
        error = np.linalg.norm(moved[name] - wanted[name])
        assert error <= tolerance * (np.linalg.norm(wanted[name]) + largest / 10), name
    merged_gradients = {name for name in got if "@MERGE" in name}
    trained = [name for name in case.weights if f"state/{name}" in want]
    assert merged_gradients == {f"state/{name}@GRAD@MERGE" for name in trained if merged > 1}
