"""Gives 16-bit, channels-last depthwise convolutions in compiled blocks a quicker backward pass."""

from collections import Counter
from typing import Any

import torch
from torch import fx
from torch.nn import functional as F

from lightning_fastpath.kernels import depthwise as _registers_the_op  # noqa: F401
from lightning_fastpath.rewrites.nodes import example, fuse, has_static_shape, pair
from lightning_fastpath.rewrites.protocol import Edit, Rewrite, Site

MIN_ELEMENTS = 1 << 20  # on fewer, it saves less than it takes to mirror the filter


class Depthwise(Rewrite):
    name = "depthwise"

    def prepare(self, site: Site) -> Edit | None:
        return Edit(graph_pass=mirror_filters) if site.global_state.device_type == "cuda" else None


def mirror_filters(module: fx.GraphModule) -> Counter[str]:
    counts: Counter[str] = Counter()
    for node in module.graph.find_nodes(op="call_function", target=F.conv2d):
        operands, padding, groups = _arguments(*node.args, **node.kwargs)
        x, weight, y = *map(example, operands[:2]), example(node)
        if padding is None or x is None or weight is None or y is None or x.dim() != 4 or not has_static_shape(x):
            continue
        is_depthwise = groups == x.shape[1] == len(weight) and x.is_contiguous(memory_format=torch.channels_last)
        fits = all(each < side for each, side in zip(padding, weight.shape[2:], strict=True))
        if is_depthwise and fits and x.requires_grad and y.itemsize == 2 and x.numel() >= MIN_ELEMENTS:
            fuse([node], torch.ops.fastpath.depthwise.default, (*operands, padding, y.dtype))
            counts[Depthwise.name] += 1
    module.recompile()
    return counts


def _arguments(
    input: Any, weight: Any, bias: Any = None, stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: Any = 1
) -> tuple[tuple[Any, Any, Any], list[int] | None, Any]:
    """With no padding, unless that is numbers and the filter moves by single elements."""
    is_plain = pair(stride) == pair(dilation) == (1, 1) and all(isinstance(each, int) for each in pair(padding))
    return (input, weight, bias), list(pair(padding)) if is_plain else None, groups
