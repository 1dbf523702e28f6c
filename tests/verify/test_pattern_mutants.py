"""How many small changes to our own patterns `prove` catches. The share stands in docs/adding-a-pattern.md."""

import pytest
from mutants import mutants, sampled_mutants
from pirkit.passes.fusion.everything import FUSIONS
from pirkit.passes.inference import everything
from pirkit.runtime import Disproved, prove
from pirkit.verify.patterns.proof import DiffersOnIntegers

STEPS = (*FUSIONS, *everything.SIMPLIFICATIONS, *everything.FUSIONS)
PATTERNS = {pattern.name: pattern for step in STEPS for pattern in getattr(step, "patterns", ())}

NO_RESULT_DEPENDS_ON_IT = (
    "may have any accumulation_count",
    "may have any lazy_mode",
    "has another general",
    "activation_of_sum: fused_elemwise_add_activation swaps x and y",
    "scale_conv: depthwise_conv2d may have any fuse_relu_before_depthwise_conv",
    "conv_multiply: depthwise_conv2d may have any fuse_relu_before_depthwise_conv",
    "add_norm: skip_layernorm swaps x and y",
    "idle_dropout: dropout may have any offset",
    "rms_norm: it does not need a positive epsilon",
    "a weight that nothing else reads, since it would be copied",
    "a sum of the biases that is no larger than they are",
)
ONLY_ROUNDING_DOES = (
    "no cast that rounds on purpose",
    "a bias of the result's dtype",
    "q and k, or their product, in the result's dtype",
    "it does not need one dtype",
)
THE_TYPES_RULE_IT_OUT = (
    "reshape may have any allow_zero",
    "split_with_num may have any num",
    "flatten may have any stop_axis",
    "it does not need one axis",
    "it does not need a result of the shape of x",
    "it does not need an even, static head size",
    "rotary_halves: concat may have any axis",
    "whole_slice: slice may have any decrease_axis",
    "embeddings_norm: layer_norm may have any begin_norm_axis",
    "self_attention: slice may have any starts",
    "self_attention: slice may have any ends",
    "fused_conv2d_add_act has another groups",
    "it does not need static heads",
    "it does not need masks of at most four dimensions",
)
EQUIVALENT = (*NO_RESULT_DEPENDS_ON_IT, *ONLY_ROUNDING_DOES, *THE_TYPES_RULE_IT_OUT)


def passes(pattern, mutant):
    with mutant:
        try:
            return bool(prove(pattern))
        except (Disproved, DiffersOnIntegers, ValueError):  # the last from a function of the pattern itself
            return False


def test_each_wrong_flag_and_operand_order_of_a_product_is_caught():
    pattern = PATTERNS["transposed_right"]
    changes = {words: mutant for words, mutant in mutants(pattern) if "another" in words or "swaps" in words}
    assert len(changes) == 3
    assert [words for words, mutant in changes.items() if passes(pattern, mutant)] == []


@pytest.mark.sweep
def test_the_share_of_mutants_that_is_caught():
    survives = {}
    for name, pattern in PATTERNS.items():
        for words, mutant in sampled_mutants(pattern, 2, seed=0).items():
            if not f"{name}: {words}".endswith(EQUIVALENT):
                survives[f"{name}: {words}"] = passes(pattern, mutant)
    missed = [words for words in survives if survives[words]]
    print(f"caught {len(survives) - len(missed)} of {len(survives)}; missed:", *missed, sep="\n")
    assert len(missed) <= 0.2 * len(survives)
