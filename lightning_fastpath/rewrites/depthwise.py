"""Runs the large, channels-last depthwise convolutions of compiled blocks on our kernels."""

from collections import Counter

import torch
from torch import fx

from lightning_fastpath import kernels
from lightning_fastpath.kernels import depthwise as _registers_the_op  # noqa: F401
from lightning_fastpath.rewrites.convolutions import TracedConvolution, convolutions_in
from lightning_fastpath.rewrites.nodes import ALIGNED, fuse
from lightning_fastpath.rewrites.protocol import Edit, Rewrite, Site

MIN_ELEMENTS = 1 << 20  # on fewer, it saves less than it takes to rearrange the filter
_MAX_ELEMENTS = 1 << 30  # the kernels' offsets have 32 bits
_MAX_SIDE = 7  # a filter's column has to fit in registers


class Depthwise(Rewrite):
    name = "depthwise"

    def prepare(self, site: Site) -> Edit | None:
        return Edit(graph_pass=fuse_depthwise) if kernels.on_gpu(site.global_state.device_type) else None


def fuse_depthwise(module: fx.GraphModule) -> Counter[str]:
    counts: Counter[str] = Counter()
    for each in filter(_fits, convolutions_in(module)):
        fuse([each.node], torch.ops.fastpath.depthwise.default, (*each.operands, each.padding, each.y.dtype))
        counts[Depthwise.name] += 1
    module.recompile()
    return counts


def _fits(convolution: TracedConvolution) -> bool:
    x, weight, channels = convolution.x, convolution.weight, convolution.groups
    is_depthwise = channels == x.shape[1] == len(weight) and channels % ALIGNED == 0 and convolution.stride == [1, 1]
    is_narrow = all(each < side <= _MAX_SIDE for each, side in zip(convolution.padding, weight.shape[2:], strict=True))
    is_large = MIN_ELEMENTS <= max(x.numel(), convolution.y.numel()) <= _MAX_ELEMENTS
    return is_depthwise and is_narrow and is_large and x.is_contiguous(memory_format=torch.channels_last)
