"""Changes to how a region computes, never to what it computes."""

from collections.abc import Callable

from lightning_fastpath.rewrites.attention import AttentionShapes
from lightning_fastpath.rewrites.batched_casts import BatchedCasts
from lightning_fastpath.rewrites.channels_last import ChannelsLast
from lightning_fastpath.rewrites.frozen_weights import FrozenWeights
from lightning_fastpath.rewrites.gated_activation import GatedActivation
from lightning_fastpath.rewrites.group_norm import FusedGroupNorm
from lightning_fastpath.rewrites.padded_heads import PaddedHeads
from lightning_fastpath.rewrites.protocol import Rewrite
from lightning_fastpath.rewrites.sibling_linears import SiblingLinears

REWRITES: tuple[Callable[[], Rewrite], ...] = (
    ChannelsLast,
    FusedGroupNorm,
    FrozenWeights,
    AttentionShapes,
    GatedActivation,
    SiblingLinears,
    PaddedHeads,
    BatchedCasts,  # last, since the passes before it look for weights as they were traced
)
