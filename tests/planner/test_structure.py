"""What the planner reads off dataflow, and the globs in which it writes that down."""

import fnmatch
import random

import pytest
from pirkit.dialects.ir.program import main_function
from pirkit.formats import Plan
from pirkit.passes import apply_plan
from pirkit.planner.globs import Globs
from pirkit.planner.ranking.stages import Layout, balanced_cuts
from pirkit.planner.structure.blocks import find_blocks
from pirkit.planner.structure.dimensions import Dimensions
from pirkit.planner.structure.model import Model
from pirkit.planner.structure.recompute import RecomputeChoices
from support import Model as Saved


def model_of(name):
    return Model(main_function(Saved(name).load()), {})


@pytest.fixture(scope="module")
def llama():
    return model_of("llama_adamw")


def test_the_classes_are_megatrons(llama):
    dimensions = Dimensions(llama)
    assert [found.inputs for found in dimensions.batch] == [{"input_ids": 0, "label": 0}]
    assert dimensions.sequence.inputs == {"input_ids": 1, "label": 1}
    split = {weight.name: dim for found in dimensions.tensor for weight, dim in found.matrices}
    layer = {"q": 1, "k": 1, "v": 1, "o": 0, "gate": 1, "up": 1, "down": 0}
    expected = {f"layers.{index}.{part}.weight": dim for index in range(4) for part, dim in layer.items()}
    assert split == expected | {"embed.weight": 0, "head.weight": 1}


def test_attention_is_split_only_between_its_key_heads(llama):
    dimensions = Dimensions(llama)
    split = {ways: {w.name for c in dimensions.tensor_over(ways) for w, _ in c.matrices} for ways in (2, 16)}
    assert "layers.0.k.weight" in split[2] - split[16]
    assert "layers.0.up.weight" in split[16]


def test_stacked_experts_and_batch_statistics_are_seen():
    experts = Dimensions(model_of("moe")).experts
    assert {"layers.1.up.weight", "layers.1.down.weight"} <= {weight.name for weight, _ in experts[1].matrices}
    convolutional = Dimensions(model_of("resnet_momentum"))
    assert convolutional.batch[0].has_statistics
    assert not convolutional.experts and convolutional.sequence is None


def test_the_repeated_blocks_are_the_layers(llama):
    repeated = [block for block in find_blocks(llama) if block.is_repeated]
    assert [{weight.name[:8] for weight in block.weights} for block in repeated] == [{f"layers.{i}"} for i in range(4)]
    assert len({block.kind for block in repeated}) == 1


def test_recompute_is_foreseen_as_the_pass_does_it(llama):
    none, cheapest, *_, dearest = RecomputeChoices(llama, find_blocks(llama)).all()
    assert none.options is None
    for choice in cheapest, dearest:
        program = Saved("llama_adamw").load()
        apply_plan(program, Plan.of({"passes": {"auto_parallel_recompute": choice.options}}))
        assert sum("bwd_recompute_id" in op.attributes for op in program.walk()) == len(choice.cloned)


def test_stages_are_balanced_though_their_chunks_cannot_be():
    layout = Layout(4, 2)
    cuts = balanced_cuts([1.0] * 60, layout)
    sizes = [end - start for start, end in zip(cuts, cuts[1:])]
    assert [sizes[stage] + sizes[stage + 4] for stage in range(4)] == [15] * 4


def test_globs_are_few():
    names = [f"layers.{index}.{part}.weight" for index in range(24) for part in ("q", "k", "v", "up")]
    globs = Globs(names)
    assert globs.cover([name for name in names if ".up." not in name]) == ["layers.*.[kqv].weight"]
    assert globs.cover(names[32:64]) == ["layers.[89].*", "layers.1[0-5].*"]


@pytest.mark.parametrize("seed", range(5))
def test_globs_match_exactly_the_wanted_names(seed):
    draw = random.Random(seed)
    parts = ["a", "b", "1", "2", "12", ".", "_", "*", "[", "]", "?", "é", "\n", "-"]
    names = sorted({"".join(draw.choices(parts, k=draw.randint(1, 4))) for _ in range(150)})
    wanted = draw.sample(names, 70)
    cover = Globs(names).cover(wanted)
    assert {name for name in names for glob in cover if name == glob or fnmatch.fnmatchcase(name, glob)} == set(wanted)
