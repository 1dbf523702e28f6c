"""A transformer's feed-forward block becomes one op."""

from dataclasses import dataclass
from typing import Any

from ...drr import Destination, Pattern, Source, Value, attribute, pattern, tensor
from .base import TransformerFusion
from .spellings import dropout, layer_norm, linear, one_dtype


def _block(is_pre_norm: bool) -> Pattern:
    @pattern(name=f"feedforward_{'pre' if is_pre_norm else 'post'}_norm")
    def block(
        src: Source,
        dst: Destination,
        x: Value = tensor("... e"),
        is_test: bool = attribute(False, True),
        approximate: bool = attribute(False, True),
    ) -> dict[Value, Any]:
        x.like("b s e")
        norm = layer_norm(src, x) if is_pre_norm else None
        up, w1, b1 = linear(src, norm[0] if norm else x, "up", "e", "f")
        active = src.either(relu=src.relu(up), gelu=src.gelu(up, approximate=approximate))
        hidden, first = dropout(src, active, is_test)
        down, w2, b2 = linear(src, hidden, "down", "f", "e")
        dropped, second = dropout(src, down, is_test)
        total = src.optional(x + dropped, dropped)
        normed, vectors, epsilon = norm or layer_norm(src, total)
        one_dtype(src, x, b1, b2)

        options = {"first_key": first.key, "key": second.key, f"ln{2 - is_pre_norm}_epsilon": epsilon}
        for name, drop in (("dropout1", first), ("dropout2", second)):
            options |= dict(
                zip((f"{name}_{field}" for field in ("prob", "implementation", "fix_seed", "seed_val")), drop)
            )
        norms = [*vectors, None, None] if is_pre_norm else [None, None, *vectors]
        options |= {"act_method": active.which, "approximate": approximate, "add_residual": total.which}
        fused = dst.fused_feedforward(
            x, None, None, w1, b1, w2, b2, *norms, pre_layer_norm=is_pre_norm, is_test=is_test, **options
        )
        return {total if is_pre_norm else normed: fused[0]}

    return block


@dataclass(frozen=True)
class FusedFeedforwardPass(TransformerFusion):
    """Fuse a feed-forward block: norm, two linear layers, activation and residual."""

    name = "fused-feedforward"
    priority = 60
    patterns = (_block(True), _block(False))
