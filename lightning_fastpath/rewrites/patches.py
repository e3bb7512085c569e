"""Convolutions whose channels are no multiple of 8, for which cuDNN has only kernels for older cards.

Each patch of a stride's size becomes one position with more channels. Where windows do not overlap, as in a patch
embedding or a segmentation head, a linear layer is all that is left. A ResNet's stem becomes a convolution of stride 1.
"""

import math
from collections import Counter
from collections.abc import Sequence

from torch import fx
from torch.nn import functional as F

from lightning_fastpath.rewrites.convolutions import TracedConvolution, convolutions_in
from lightning_fastpath.rewrites.nodes import ALIGNED, chained, padded_rows
from lightning_fastpath.rewrites.protocol import Edit, Rewrite, Site

MIN_ELEMENTS = 1 << 20  # of its input


class Patches(Rewrite):
    name = "patches"

    def prepare(self, site: Site) -> Edit | None:
        return Edit(graph_pass=fold_patches) if site.global_state.device_type == "cuda" else None


def fold_patches(module: fx.GraphModule) -> Counter[str]:
    counts: Counter[str] = Counter()
    for each in filter(_gains, convolutions_in(module)):
        with module.graph.inserting_before(each.node):
            maps = _on_patches(each)
        each.replace_with(maps)
        counts[Patches.name] += 1
    module.recompile()
    return counts


def _gains(convolution: TracedConvolution) -> bool:
    outputs, inputs, *window = convolution.weight.shape
    is_stem = inputs < ALIGNED and max(convolution.stride) > 1
    is_linear = window == convolution.stride and bool(inputs % ALIGNED or outputs % ALIGNED)
    return (is_stem or is_linear) and convolution.groups == 1 and convolution.x.numel() >= MIN_ELEMENTS


def _on_patches(convolution: TracedConvolution) -> fx.Node:
    (x, weight, bias), stride, graph = convolution.operands, convolution.stride, convolution.node.graph
    outputs, _, *window = convolution.weight.shape
    taps = [math.ceil(side / step) for side, step in zip(window, stride, strict=True)]
    sides = [side + each - 1 for side, each in zip(convolution.y.shape[2:], taps, strict=True)]
    patches = _folded(x, convolution.x.shape, convolution.padding, sides, stride)
    filters = _folded(weight, convolution.weight.shape, [0] * len(taps), taps, stride)
    if max(taps) > 1:
        operands = (chained(each, ("movedim", -1, 1)) for each in (patches, filters))
        return graph.call_function(F.conv2d if len(taps) == 2 else F.conv3d, (*operands, bias))
    product = graph.call_function(F.linear, (patches, *padded_rows(chained(filters, ("flatten", 1)), bias, outputs)))
    return chained(product, ("narrow", -1, 0, outputs), ("movedim", -1, 1))


def _folded(node: fx.Node, shape: Sequence[int], before: list[int], sides: list[int], stride: list[int]) -> fx.Node:
    """So many patches along each axis, with their values last. Zeros fill the edges, and those values up to 8."""
    graph, axes = node.graph, list(zip(shape[2:], before, sides, stride, strict=True))
    edges = [each for size, first, side, step in axes[::-1] for each in (first, side * step - size - first)]
    split = [*shape[:2], *(each for *_, side, step in axes for each in (side, step))]
    order, values = [0, *range(2, len(split), 2), *range(3, len(split), 2), 1], shape[1] * math.prod(stride)
    node = graph.call_function(F.pad, (node, edges)) if any(edges) else node
    node = chained(node, ("reshape", split), ("permute", order), ("flatten", 1 + len(axes)))
    node = graph.call_function(F.pad, (node, (0, -values % ALIGNED))) if values % ALIGNED else node
    return chained(node, ("contiguous",))
