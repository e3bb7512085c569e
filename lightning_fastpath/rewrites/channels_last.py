"""Convolutions in the layout that tensor cores want.

Parameters keep their own layout, so checkpoints, optimizer state and DDP's buckets are not affected.
A weight is laid out anew in the cast that autocast would make anyway.
"""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from lightning_fastpath import kernels
from lightning_fastpath._compat.modules import ConvolutionMixin
from lightning_fastpath.core.precision import autocast_dtype
from lightning_fastpath.kernels.transpose import transpose_cast
from lightning_fastpath.rewrites.protocol import Declined, Edit, Option, Rewrite, Site

_OPTION = Option("channels_last", ("auto", True, False))


class ChannelsLast(Rewrite):
    name = "channels_last"
    options = (_OPTION,)

    def alternatives(self, module: nn.Module, device_type: str) -> Iterator[tuple[Option, bool]]:
        if any(isinstance(member, nn.Conv2d | nn.Conv3d) for member in module.modules()):
            yield _OPTION, device_type != "cuda"

    def prepare(self, site: Site) -> Edit | Declined | None:
        convolutions = [module for module in site.modules if isinstance(module, nn.Conv2d | nn.Conv3d)]
        if site.options[_OPTION] is False or not convolutions:
            return None
        device_type = site.global_state.device_type
        if site.options[_OPTION] == "auto":
            if device_type != "cuda":
                return Declined("it is chosen by itself only on a CUDA device")
            if site.draws_random_maps:
                return Declined("dropout or noise on a feature map would fall on other elements than in eager")
            if all(module.weight.dtype == torch.float64 for module in convolutions):
                return Declined("fp64 convolutions gain nothing from it")
        mixin = _PlainConvolution if kernels.why_unavailable(device_type) else _KernelConvolution
        return Edit(
            counts={self.name: len(convolutions)},
            mixins=[(module, mixin) for module in convolutions],
            layouts={module: _layout(isinstance(module, nn.Conv2d)) for module in convolutions},
        )


def _layout(is_2d: bool) -> torch.memory_format:
    return torch.channels_last if is_2d else torch.channels_last_3d


class _PlainConvolution(ConvolutionMixin):
    def _lay_out(self, weight: Tensor, layout: torch.memory_format) -> Tensor:
        return weight.contiguous(memory_format=layout)

    def fastpath_convolve(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if input.dim() == weight.dim():
            layout = _layout(weight.dim() == 4)
            input, weight = input.contiguous(memory_format=layout), self._lay_out(weight, layout)
        output = super().fastpath_convolve(input, weight, bias)
        if output.device.type == "cpu" and torch.is_grad_enabled() and not output.requires_grad:
            # torch's CPU GroupNorm crashes in backward on a channels-last input that needs no gradient.
            return output.contiguous()
        return output


class _KernelConvolution(_PlainConvolution):
    def _lay_out(self, weight: Tensor, layout: torch.memory_format) -> Tensor:
        if weight.is_contiguous(memory_format=layout) or weight.dtype not in kernels.DTYPES:
            return super()._lay_out(weight, layout)
        swapped = transpose_cast(weight.flatten(2), autocast_dtype(weight.device.type) or weight.dtype)
        return swapped.unflatten(1, weight.shape[2:]).movedim(-1, 1)
