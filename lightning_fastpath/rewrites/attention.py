"""Gives attention in compiled blocks another form where its shape suits no fused kernel."""

import math
from collections import Counter
from typing import Any

import torch
from torch import fx
from torch.nn import functional as F

from lightning_fastpath.kernels import attention as _registers_the_ops  # noqa: F401
from lightning_fastpath.rewrites.nodes import example, fuse, has_static_shape
from lightning_fastpath.rewrites.protocol import Edit, Rewrite, Site

_KEYS_PER_PROGRAM = 64
_ENOUGH_PROGRAMS = 256
_MIN_QUERIES = 256
_MAX_FUSED_WIDTH = 256
_MAX_SCORES = 1 << 28


class AttentionShapes(Rewrite):
    name = "attention"

    def prepare(self, site: Site) -> Edit | None:
        return Edit(graph_pass=reshape_attention) if site.global_state.device_type == "cuda" else None


def reshape_attention(module: fx.GraphModule) -> Counter[str]:
    counts: Counter[str] = Counter()
    for node in module.graph.find_nodes(op="call_function", target=F.scaled_dot_product_attention):
        operands, scale, is_plain = _arguments(*node.args, **node.kwargs)
        tensors = [tensor for tensor in map(example, [*operands, node]) if tensor is not None]
        if not is_plain or len(tensors) < 4 or {t.dtype for t in tensors} not in ({torch.bfloat16}, {torch.float16}):
            continue
        if not all(has_static_shape(t) and t.dim() == 4 and t.shape[:2] == tensors[0].shape[:2] for t in tensors):
            continue
        (samples, heads, queries, width), keys = tensors[0].shape, tensors[1].shape[2]
        if tensors[3].requires_grad:
            programs = max(samples * heads * math.ceil(keys / _KEYS_PER_PROGRAM), 1)
            most = min(_ENOUGH_PROGRAMS // programs, queries // _MIN_QUERIES)
            pieces = max((count for count in range(1, most + 1) if queries % count == 0), default=1)
            if pieces >= 4:
                fuse([node], torch.ops.fastpath.split_queries.default, (*operands, scale, pieces))
                counts["attention_split_queries"] += 1
        elif width > _MAX_FUSED_WIDTH and samples * heads * queries * keys <= _MAX_SCORES:
            fuse([node], torch.ops.fastpath.wide_heads.default, (*operands, scale))
            counts["attention_wide_heads"] += 1
    module.recompile()
    return counts


def _arguments(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: Any = 0.0,
    is_causal: Any = False,
    scale: Any = None,
    enable_gqa: Any = False,
) -> tuple[tuple[Any, ...], Any, bool]:
    is_plain = attn_mask is None and dropout_p == 0 and is_causal is False and not isinstance(scale, fx.Node)
    return (query, key, value), scale, is_plain
