"""The registered ops. The inner two take a map as [samples, rows, channels] or [samples, channels, rows]."""

import math
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from lightning_fastpath.kernels.ahead import is_ahead
from lightning_fastpath.kernels.group_norm import launch
from lightning_fastpath.kernels.group_norm.reference import group_norm_reference

_STAND_IN_ELEMENTS = 1 << 25  # bounds its fp32 copies


def _choose(x: Tensor, groups: int, channels_last: bool, backward: bool) -> launch.Launch:
    rows, channels = x.shape[1:] if channels_last else reversed(x.shape[1:])
    shape = launch.Shape(x.shape[0], rows, channels, groups, channels_last, _launches_early(x.device))
    choice = launch.choose(shape, backward)
    return replace(choice, registers=None) if torch.version.hip else choice  # Triton for AMD refuses the limit


@cache
def _launches_early(device: torch.device) -> bool:
    return device.type == "cuda" and not torch.version.hip and torch.cuda.get_device_capability(device) >= (9, 0)


def _dense(vector: Tensor | None) -> Tensor | None:
    return None if vector is None else vector.contiguous()


def _forward_buffers(
    x: Tensor,
    groups: int,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    silu: bool,
    channels_last: bool,
    dtype: torch.dtype,
    shift: Tensor | None,
) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape, dtype=dtype), x.new_empty((x.shape[0], groups, 2), dtype=torch.float32)


@torch.library.custom_op("fastpath::group_norm_forward", mutates_args=())
def forward_op(
    x: Tensor,
    groups: int,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    silu: bool,
    channels_last: bool,
    dtype: torch.dtype,
    shift: Tensor | None,
) -> tuple[Tensor, Tensor]:
    from lightning_fastpath.kernels.group_norm import forward

    y, stats = _forward_buffers(x, groups, weight, bias, eps, silu, channels_last, dtype, shift)
    if x.numel():
        choice = _choose(x, groups, channels_last, backward=False)
        with torch.cuda.device_of(x):
            forward.run(x.contiguous(), y, _dense(weight), _dense(bias), _dense(shift), stats, eps, silu, choice)
        if is_ahead():  # true values all the same, since the model may make indices of them
            _stand_in(
                x.mT if channels_last else x, y.mT if channels_last else y, groups, weight, bias, eps, silu, shift
            )
    return y, stats


def _stand_in(x: Tensor, y: Tensor, groups: int, weight: Any, bias: Any, eps: float, silu: bool, shift: Any) -> None:
    weight, bias = (None if each is None else each.float() for each in (weight, bias))
    at_once = max(_STAND_IN_ELEMENTS // x[0].numel(), 1)
    for samples, result in zip(x.split(at_once), y.split(at_once), strict=True):
        shifted = samples.float() if shift is None else samples.float() + shift[:, None]
        normed = torch.group_norm(shifted.contiguous(), groups, weight, bias, eps)
        result.copy_(F.silu(normed) if silu else normed)


def _backward_buffers(
    dy: Tensor, x: Tensor, weight: Tensor | None, bias: Tensor | None, stats: Tensor, silu: bool, channels_last: bool
) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), stats.new_empty((2, x.shape[2 if channels_last else 1]))


@torch.library.custom_op("fastpath::group_norm_backward", mutates_args=())
def backward_op(
    dy: Tensor, x: Tensor, weight: Tensor | None, bias: Tensor | None, stats: Tensor, silu: bool, channels_last: bool
) -> tuple[Tensor, Tensor]:
    from lightning_fastpath.kernels.group_norm import backward

    dx, totals = _backward_buffers(dy, x, weight, bias, stats, silu, channels_last)
    if not x.numel():
        return dx, totals.zero_()
    choice = _choose(x, stats.shape[1], channels_last, backward=True)
    with torch.cuda.device_of(x):
        backward.run(x.contiguous(), dy.contiguous(), dx, _dense(weight), _dense(bias), stats, totals, silu, choice)
    return (dx.zero_(), totals.zero_()) if is_ahead() else (dx, totals)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    x, _, weight, bias, ctx.eps, ctx.silu, ctx.channels_last, _, shift = inputs
    if shift is not None:
        raise ValueError("A GroupNorm with a shift has no backward pass.")
    ctx.save_for_backward(x, weight, bias, output[1])
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)  # or zeros would be written for the statistics


def _differentiate(ctx: Any, dy: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    x, weight, bias, stats = ctx.saved_tensors
    if dy is None:
        return (None,) * 9
    if torch.is_grad_enabled():  # the result will be differentiated again, as by a gradient penalty
        turn = (lambda each: each.mT) if ctx.channels_last else (lambda each: each)
        y = turn(group_norm_reference(turn(x), stats.shape[1], weight, bias, ctx.eps, ctx.silu))
        leaves = [each if each is not None and each.requires_grad else None for each in (x, weight, bias)]
        found = iter(torch.autograd.grad(y, [each for each in leaves if each is not None], dy, create_graph=True))
        dx, dweight, dbias = (None if each is None else next(found) for each in leaves)
    else:
        dx, totals = backward_op(dy.contiguous(), x, weight, bias, stats, ctx.silu, ctx.channels_last)
        dweight = totals[1].to(weight.dtype) if ctx.needs_input_grad[2] else None
        dbias = totals[0].to(bias.dtype) if ctx.needs_input_grad[3] else None
    return dx, None, dweight, dbias, None, None, None, None, None


forward_op.register_fake(_forward_buffers)
backward_op.register_fake(_backward_buffers)
forward_op.register_autograd(_differentiate, setup_context=_save)


def group_norm(
    x: Tensor,
    groups: int,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    silu: bool,
    dtype: torch.dtype,
    shift: Tensor | None = None,
) -> Tensor:
    """GroupNorm of ``x`` ([samples, channels, ...]) in fp32 arithmetic, stored as ``dtype`` in the layout of ``x``.

    ``shift`` is added to each channel first.
    """
    return forward_pass(x, groups, weight, bias, eps, silu, dtype, shift)[0]


def forward_pass(
    x: Tensor,
    groups: int,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    silu: bool,
    dtype: torch.dtype,
    shift: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """With the statistics, for a compiler that has an autograd of its own."""
    channels, last = x.shape[1], is_channels_last(x)
    if channels % groups or any(vector is not None and vector.shape != (channels,) for vector in (weight, bias, shift)):
        raise ValueError(f"{groups} groups, the weight and the bias must fit the {channels} channels of the input.")
    y, stats = forward_op(_as_rows(x, last), groups, weight, bias, eps, silu, last, dtype, shift)
    return _as_map(y, x, last), stats


def backward_pass(
    dy: Tensor,
    stats: Tensor,
    x: Tensor,
    groups: int,
    weight: Any,
    bias: Any,
    eps: float,
    silu: bool,
    dtype: torch.dtype,
) -> tuple[Tensor | None, ...]:
    """The gradients of the first four arguments of ``forward_pass``."""
    last = is_channels_last(x)
    dx, totals = backward_op(_as_rows(dy, last), _as_rows(x, last), weight, bias, stats, silu, last)
    dweight, dbias = (None if each is None else totals[row].to(each.dtype) for row, each in ((1, weight), (0, bias)))
    return _as_map(dx, x, last), None, dweight, dbias


def is_channels_last(x: Tensor) -> bool:
    return x.stride(1) == 1 and not x.is_contiguous()


def _as_rows(x: Tensor, channels_last: bool) -> Tensor:
    """A copy made here is traced, so a compiler fuses it with what writes ``x``. Inside an op it would be eager's."""
    samples, channels, rows = *x.shape[:2], math.prod(x.shape[2:])
    flat = x.movedim(1, -1).reshape(samples, rows, channels) if channels_last else x.reshape(samples, channels, rows)
    return flat.contiguous()


def _as_map(rows: Tensor, like: Tensor, channels_last: bool) -> Tensor:
    return rows.view(like.movedim(1, -1).shape).movedim(-1, 1) if channels_last else rows.view(like.shape)


# As a composite op it can stand in a compiler's graph, which traces through it with the true strides.
torch.library.define(
    "fastpath::group_norm",
    "(Tensor x, int groups, Tensor? weight, Tensor? bias, float eps, bool silu, ScalarType dtype, Tensor? shift=None)"
    " -> Tensor",
)
torch.library.impl("fastpath::group_norm", "CompositeImplicitAutograd", group_norm)
