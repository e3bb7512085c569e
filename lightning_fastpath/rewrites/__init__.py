"""Changes to how a region computes, never to what it computes."""

from collections.abc import Callable
from pkgutil import resolve_name

from lightning_fastpath.config import Option
from lightning_fastpath.rewrites.protocol import Rewrite

_IN_ORDER = (
    "channels_last:ChannelsLast",
    "group_norm:FusedGroupNorm",
    "max_pooling:MaxPooling",
    "frozen_weights:FrozenWeights",
    "attention:AttentionShapes",
    "attention_planning:UnplannedAttention",
    "grouped_matmul:GroupedMatmul",
    "gated_activation:GatedActivation",
    "bias_gelu:BiasGelu",
    "depthwise:Depthwise",
    "sibling_linears:SiblingLinears",
    "head_loss:HeadLoss",
    "padded_heads:PaddedHeads",
    "patches:Patches",
    "upsampling:Upsampling",
    "batched_casts:BatchedCasts",  # last, since the passes before it look for weights as they were traced
)
REWRITES: tuple[Callable[[], Rewrite], ...] = tuple(resolve_name(f"{__name__}.{name}") for name in _IN_ORDER)


def declared_options() -> list[Option]:
    return [option for create in REWRITES for option in create().options]
