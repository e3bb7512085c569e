"""APEX's GroupNorm kernels behind the signature of ours. As ops of our own, any build of them can be compiled."""

import math
from functools import cache
from typing import Any

import torch
from torch import Tensor

_ONE_PASS_PIXELS = 1024
_WIDEST_FOR_ONE_PASS = 3072  # channels, from 512 pixels on


@cache
def _sizes() -> tuple[frozenset[int], frozenset[int]]:
    from apex.contrib.group_norm import GroupNorm

    norm = GroupNorm(32, 128)  # older builds list them on the instance
    return frozenset(norm.SUPPORTED_GROUPS), frozenset(norm.SUPPORTED_CHANNELS)


def takes(groups: int, channels: Any, affine: bool) -> bool:
    return affine and isinstance(channels, int) and groups in _sizes()[0] and channels in _sizes()[1]


def _as_image(rows: Tensor) -> Tensor:
    return rows.contiguous().unsqueeze(2).permute(0, 3, 1, 2)


def _passes(x: Tensor) -> int:
    _, pixels, channels = x.shape
    return 2 if pixels > _ONE_PASS_PIXELS or (pixels >= 512 and channels > _WIDEST_FOR_ONE_PASS) else 1


@torch.library.custom_op("fastpath::apex_group_norm_forward", mutates_args=())
def forward_op(x: Tensor, groups: int, weight: Tensor, bias: Tensor, eps: float, silu: bool) -> tuple[Tensor, Tensor]:
    """``x`` is [samples, pixels, channels]."""
    import group_norm_cuda

    if not x.numel():
        return _forward_buffers(x, groups)
    with torch.cuda.device_of(x):
        y, sums = group_norm_cuda.forward(_as_image(x), groups, weight, bias, eps, _passes(x), silu)
    return y.squeeze(3).mT.contiguous(), sums.flatten()


@torch.library.custom_op("fastpath::apex_group_norm_backward", mutates_args=())
def backward_op(
    dy: Tensor, sums: Tensor, x: Tensor, groups: int, weight: Tensor, bias: Tensor, eps: float, silu: bool
) -> tuple[Tensor, Tensor, Tensor]:
    import group_norm_cuda

    if not x.numel():
        return x.new_empty(x.shape), torch.zeros_like(weight), torch.zeros_like(bias)
    with torch.cuda.device_of(x):
        images = _as_image(dy), sums, _as_image(x)
        dx, dweight, dbias = group_norm_cuda.backward(*images, groups, weight, bias, eps, _passes(x), silu)
    return dx.squeeze(3).mT.contiguous(), dweight, dbias


def _forward_buffers(x: Tensor, groups: int, *_: Any) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), x.new_empty(2 * x.shape[0] * groups, dtype=torch.float32)


@backward_op.register_fake
def _fake_backward(dy: Tensor, sums: Tensor, x: Tensor, groups: int, weight: Tensor, *_: Any) -> tuple[Tensor, ...]:
    return x.new_empty(x.shape), torch.empty_like(weight), torch.empty_like(weight)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    x, ctx.groups, weight, bias, ctx.eps, ctx.silu = inputs
    ctx.save_for_backward(output[1], x, weight, bias)
    ctx.mark_non_differentiable(output[1])


def _differentiate(ctx: Any, dy: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    sums, x, weight, bias = ctx.saved_tensors
    dx, dweight, dbias = backward_op(dy, sums, x, ctx.groups, weight, bias, ctx.eps, ctx.silu)
    return dx, None, dweight, dbias, None, None


forward_op.register_fake(_forward_buffers)
forward_op.register_autograd(_differentiate, setup_context=_save)


def group_norm(
    x: Tensor, groups: int, weight: Tensor, bias: Tensor, eps: float, silu: bool, dtype: torch.dtype
) -> Tensor:
    return forward_pass(x, groups, weight, bias, eps, silu, dtype)[0]


def forward_pass(
    x: Tensor, groups: int, weight: Tensor, bias: Tensor, eps: float, silu: bool, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """With the sums, for a compiler that has an autograd of its own."""
    y, sums = forward_op(_as_rows(x, dtype), groups, weight, bias, eps, silu)
    return _as_map(y, x, dtype), sums


def backward_pass(
    dy: Tensor, sums: Tensor, x: Tensor, groups: int, weight: Tensor, bias: Tensor, eps: float, silu: bool, dtype: Any
) -> tuple[Tensor | None, ...]:
    """The gradients of the first four arguments of ``forward_pass``."""
    dx, dweight, dbias = backward_op(_as_rows(dy, x.dtype), sums, _as_rows(x, dtype), groups, weight, bias, eps, silu)
    return _as_map(dx, x, x.dtype), None, dweight, dbias


def _as_rows(x: Tensor, dtype: torch.dtype) -> Tensor:
    """APEX stores what it reads, so a wider result needs a wider input. It also knows only channels-last."""
    last = x.to(torch.promote_types(x.dtype, dtype)).movedim(1, -1)
    return last.reshape(x.shape[0], math.prod(x.shape[2:]), x.shape[1])


def _as_map(rows: Tensor, like: Tensor, dtype: torch.dtype) -> Tensor:
    y = rows.view(like.movedim(1, -1).shape).movedim(-1, 1).to(dtype)
    return y.contiguous() if like.is_contiguous() else y


torch.library.define(
    "fastpath::apex_group_norm",
    "(Tensor x, int groups, Tensor weight, Tensor bias, float eps, bool silu, ScalarType dtype) -> Tensor",
)
torch.library.impl("fastpath::apex_group_norm", "CompositeImplicitAutograd", group_norm)
