"""Convolutions in the layout that tensor cores want.

Parameters keep their own layout, so checkpoints, optimizer state and DDP's buckets are not affected.
A weight is laid out anew in the cast that autocast would make anyway.
"""

import operator
from collections import Counter
from collections.abc import Iterator
from functools import cache
from typing import TypeGuard

import torch
from torch import Tensor, fx, nn

from lightning_fastpath import kernels
from lightning_fastpath._compat.modules import ConvolutionMixin
from lightning_fastpath.core.members import Convolution
from lightning_fastpath.core.precision import autocast_dtype
from lightning_fastpath.kernels.transpose import transpose_cast
from lightning_fastpath.rewrites.nodes import example
from lightning_fastpath.rewrites.protocol import Declined, Edit, Option, Rewrite, Site

_OPTION = Option("channels_last", ("auto", True, False))


class ChannelsLast(Rewrite):
    name = "channels_last"
    options = (_OPTION,)

    def alternatives(self, module: nn.Module, device_type: str) -> Iterator[tuple[Option, bool]]:
        if any(map(_is_convolution, module.modules())):
            yield _OPTION, device_type != "cuda"

    def prepare(self, site: Site) -> Edit | Declined | None:
        convolutions = list(filter(_is_convolution, site.modules))
        if site.options[_OPTION] is False or not convolutions:
            return None
        device_type = site.global_state.device_type
        if site.options[_OPTION] == "auto":
            if device_type != "cuda":
                return Declined("it is chosen by itself only on a CUDA device")
            if site.draws_random_maps and not site.dropout_orders:
                return Declined("dropout or noise on a feature map would fall on other elements than in eager")
            if all(module.weight.dtype == torch.float64 for module in convolutions):
                return Declined("fp64 convolutions gain nothing from it")
        mixin = _PlainConvolution if kernels.why_unavailable(device_type) else _KernelConvolution
        return Edit(
            counts={self.name: len(convolutions)},
            mixins=[
                *((module, _TransposedConvolution if module.transposed else mixin) for module in convolutions),
                *((module, _dropout_in(order)) for module, order in site.dropout_orders.items()),
            ],
            graph_pass=keep_residuals_channels_last,
            layouts={module: _weight_layout(module) for module in convolutions},
        )


def keep_residuals_channels_last(module: fx.GraphModule) -> Counter[str]:
    """A sum has its first operand's layout. If a block returned another than it got, eager would copy at each edge."""
    output = module.graph.output_node()
    for total in [each for each in output.all_input_nodes if each.target is operator.add and len(each.users) == 1]:
        if layout := _lost_layout(total):
            with module.graph.inserting_before(output):
                laid_out = module.graph.call_method("contiguous", (total,), {"memory_format": layout})
            output.replace_input_with(total, laid_out)
    module.recompile()
    return Counter()


def _lost_layout(total: fx.Node) -> torch.memory_format | None:
    result, residual = example(total), example(total.args[1])
    if result is None or residual is None or not result.requires_grad or result.dim() not in (4, 5):
        return None
    layout = _layout(result.dim() == 4)
    is_lost = residual.is_contiguous(memory_format=layout) and not residual.is_contiguous() and result.is_contiguous()
    return layout if is_lost else None


def _is_convolution(module: nn.Module) -> TypeGuard[Convolution]:
    """A transposed one has no method that sees its operands, so its ``forward`` has to be torch's own."""
    is_transposed = type(module).forward in (nn.ConvTranspose2d.forward, nn.ConvTranspose3d.forward)
    return is_transposed or isinstance(module, nn.Conv2d | nn.Conv3d)


def _layout(is_2d: bool) -> torch.memory_format:
    return torch.channels_last if is_2d else torch.channels_last_3d


def _weight_layout(module: Convolution) -> torch.memory_format:
    """A transposed one follows its input. On one of 1x1, Inductor and cuDNN disagree if the weight has to decide."""
    return torch.contiguous_format if module.transposed else _layout(len(module.kernel_size) == 2)


def _safe_for_group_norm(output: Tensor) -> Tensor:
    """Torch's CPU GroupNorm crashes in backward on a channels-last input that needs no gradient."""
    is_frozen = output.device.type == "cpu" and torch.is_grad_enabled() and not output.requires_grad
    return output.contiguous() if is_frozen else output


@cache
def _dropout_in(order: tuple[int, ...]) -> type:
    """Its mask is drawn in memory order, so it is given its input as eager has it."""
    back = tuple(map(order.index, range(len(order))))

    class Dropout:
        def forward(self, input: Tensor) -> Tensor:
            if input.dim() == len(order):
                input = input.permute(order).contiguous().permute(back)
            return super().forward(input)  # type: ignore[misc]

    return Dropout


class _TransposedConvolution:
    kernel_size: tuple[int, ...]

    def forward(self, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        if input.dim() == len(self.kernel_size) + 2:
            input = input.contiguous(memory_format=_layout(input.dim() == 4))
        return _safe_for_group_norm(super().forward(input, output_size))  # type: ignore[misc]


class _PlainConvolution(ConvolutionMixin):
    def _lay_out(self, weight: Tensor, layout: torch.memory_format) -> Tensor:
        return weight.contiguous(memory_format=layout)

    def fastpath_convolve(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if input.dim() == weight.dim():
            layout = _layout(weight.dim() == 4)
            input, weight = input.contiguous(memory_format=layout), self._lay_out(weight, layout)
        return _safe_for_group_norm(super().fastpath_convolve(input, weight, bias))


class _KernelConvolution(_PlainConvolution):
    def _lay_out(self, weight: Tensor, layout: torch.memory_format) -> Tensor:
        if weight.is_contiguous(memory_format=layout) or weight.dtype not in kernels.DTYPES:
            return super()._lay_out(weight, layout)
        swapped = transpose_cast(weight.flatten(2), autocast_dtype(weight.device.type) or weight.dtype)
        return swapped.unflatten(1, weight.shape[2:]).movedim(-1, 1)
