"""Max pooling with windows that overlap, as in a ResNet's stem, on a large channels-last map that is trained."""

import math
from collections import Counter
from typing import TypeGuard

import torch
from torch import Tensor, fx, nn

from lightning_fastpath import kernels
from lightning_fastpath.kernels.max_pool import MAX_WINDOW, max_pool
from lightning_fastpath.rewrites.nodes import pair
from lightning_fastpath.rewrites.protocol import Edit, Rewrite, Site, count

MIN_ELEMENTS = 1 << 22  # of the input. Torch's kernels are done with fewer before ours are launched
_MAX_ELEMENTS = 1 << 31


class MaxPooling(Rewrite):
    name = "max_pooling"

    def prepare(self, site: Site) -> Edit | None:
        if not (site.one_path and "channels_last" in site.earlier and kernels.on_gpu(site.global_state.device_type)):
            return None
        mixins = [(each, _KernelPooling) for each in filter(_overlaps, site.modules)]
        return Edit(mixins=mixins, graph_pass=_count_pools) if mixins else None


def _count_pools(module: fx.GraphModule) -> Counter[str]:
    pools = module.graph.find_nodes(op="call_function", target=torch.ops.fastpath.max_pool.default)
    return Counter({MaxPooling.name: len(pools)})


def _overlaps(module: nn.Module) -> TypeGuard[nn.MaxPool2d]:
    """Inductor fuses other windows well with their neighbours."""
    if not isinstance(module, nn.MaxPool2d) or type(module).forward is not nn.MaxPool2d.forward or not module.stride:
        return False
    size = math.prod(pair(module.kernel_size))
    is_plain = pair(module.dilation) == (1, 1) and not (module.return_indices or module.ceil_mode)
    return is_plain and math.prod(pair(module.stride)) < size <= MAX_WINDOW


class _KernelPooling:
    kernel_size: int | tuple[int, int]
    stride: int | tuple[int, int]
    padding: int | tuple[int, int]

    def forward(self, input: Tensor) -> Tensor:
        is_large = input.dim() == 4 and input.shape[1] > 1 and MIN_ELEMENTS <= input.numel() < _MAX_ELEMENTS
        is_trained = input.requires_grad and torch.is_grad_enabled() and input.dtype in kernels.DTYPES
        if not (is_large and is_trained and input.is_contiguous(memory_format=torch.channels_last)):
            return super().forward(input)  # type: ignore[misc]
        kernel, stride, padding = pair(self.kernel_size), pair(self.stride), pair(self.padding)
        size = [(input.shape[2 + axis] + 2 * padding[axis] - kernel[axis]) // stride[axis] + 1 for axis in (0, 1)]
        if not torch.compiler.is_compiling():
            count({MaxPooling.name: 1})
        return max_pool(input, size, [*kernel, *stride, *padding])[0]
