# mypy: ignore-errors
"""Backward kernels. They need only the input and its statistics, and compute the SiLU again.

With n the normalised input and dz the gradient before the activation, each channel needs the sums
of dz and of dz * n. Over samples they give the gradients of bias and weight. Weighted over a group
they give the two means that the input's gradient subtracts.
"""

import torch
import triton
import triton.language as tl

from lightning_fastpath.kernels.group_norm.launch import Launch, alignment, ceil_div, merge_blocks
from lightning_fastpath.kernels.group_norm.tiles import partials_tile, per_channel, per_group, split_of, tile


@triton.jit
def _before_activation(x, dy, offsets, mask, mean, rstd, scale, shift, SILU: tl.constexpr):
    n = (tl.load(x + offsets, mask=mask, other=0.0).to(tl.float32) - mean[None, :]) * rstd[None, :]
    dz = tl.load(dy + offsets, mask=mask, other=0.0).to(tl.float32)
    if SILU:
        z = n * scale[None, :] + shift[None, :]
        gate = tl.sigmoid(z)
        dz *= gate * (1.0 + z * (1.0 - gate))
    return n, dz


@triton.jit
def _channel_sums(
    x, dy, out, mean, rstd, scale, shift, sample, start, stop, c, c_mask, S, C,
    SILU: tl.constexpr, BLOCK_S: tl.constexpr, BLOCK_C: tl.constexpr, CHANNELS_LAST: tl.constexpr,
    STAGES: tl.constexpr, UNROLL: tl.constexpr,
):  # fmt: skip
    plain = tl.zeros([BLOCK_S, BLOCK_C], tl.float32)
    weighted = tl.zeros([BLOCK_S, BLOCK_C], tl.float32)
    for row in tl.range(start, stop, BLOCK_S, num_stages=STAGES, loop_unroll_factor=UNROLL):
        offsets, mask = tile(sample, row, stop, c, c_mask, S, C, BLOCK_S, CHANNELS_LAST)
        n, dz = _before_activation(x, dy, offsets, mask, mean, rstd, scale, shift, SILU)
        plain += dz
        weighted += dz * n
    dz_sums, dzn_sums = tl.sum(plain, 0), tl.sum(weighted, 0)
    tl.store(out + c, dz_sums, mask=c_mask)
    tl.store(out + C + c, dzn_sums, mask=c_mask)
    return dz_sums, dzn_sums


@triton.jit
def _input_gradient(
    x, dy, dx, mean, rstd, scale, shift, dz_mean, dzn_mean, sample, start, stop, c, c_mask, S, C,
    SILU: tl.constexpr, BLOCK_S: tl.constexpr, CHANNELS_LAST: tl.constexpr,
    STAGES: tl.constexpr, UNROLL: tl.constexpr,
):  # fmt: skip
    for row in tl.range(start, stop, BLOCK_S, num_stages=STAGES, loop_unroll_factor=UNROLL):
        offsets, mask = tile(sample, row, stop, c, c_mask, S, C, BLOCK_S, CHANNELS_LAST)
        n, dz = _before_activation(x, dy, offsets, mask, mean, rstd, scale, shift, SILU)
        gradient = (dz * scale[None, :] - dz_mean[None, :] - n * dzn_mean[None, :]) * rstd[None, :]
        tl.store(dx + offsets, gradient.to(dx.dtype.element_ty), mask=mask)


@triton.jit(do_not_specialize=["G", "vectors"])
def group_norm_grad_whole(
    x, dy, dx, weight, bias, stats, totals, S, C, G, vectors,
    ALIGN: tl.constexpr, SILU: tl.constexpr, BLOCK_S: tl.constexpr, BLOCK_C: tl.constexpr, CHANNELS_LAST: tl.constexpr,
    STAGES: tl.constexpr, UNROLL: tl.constexpr,
):  # fmt: skip
    program = tl.program_id(0)
    sample, D = program // G, vectors * ALIGN
    c_mask = tl.arange(0, BLOCK_C) < D
    c = (program % G) * D + tl.arange(0, BLOCK_C)
    each = tl.zeros([BLOCK_C], tl.float32)
    mean = each + tl.load(stats + program.to(tl.int64) * 2)
    rstd = each + tl.load(stats + program.to(tl.int64) * 2 + 1)
    scale, shift = per_channel(weight, c, c_mask, 1.0), per_channel(bias, c, c_mask, 0.0)
    dz_sums, dzn_sums = _channel_sums(
        x, dy, totals + sample.to(tl.int64) * 2 * C, mean, rstd, scale, shift, sample, 0, S, c, c_mask, S, C,
        SILU, BLOCK_S, BLOCK_C, CHANNELS_LAST, STAGES, UNROLL,
    )  # fmt: skip
    dz_mean, dzn_mean = each + tl.sum(dz_sums * scale) / S / D, each + tl.sum(dzn_sums * scale) / S / D
    _input_gradient(
        x, dy, dx, mean, rstd, scale, shift, dz_mean, dzn_mean, sample, 0, S, c, c_mask, S, C,
        SILU, BLOCK_S, CHANNELS_LAST, STAGES, UNROLL,
    )  # fmt: skip


@triton.jit(do_not_specialize=["G", "D"])
def group_norm_grad_sums(
    x, dy, weight, bias, stats, partials, S, C, G, D, rows_per_split,
    SILU: tl.constexpr, BLOCK_S: tl.constexpr, BLOCK_C: tl.constexpr, CHANNELS_LAST: tl.constexpr,
    STAGES: tl.constexpr, UNROLL: tl.constexpr,
):  # fmt: skip
    sample, start, stop, c, partial = split_of(tl.program_id(0), S, C, rows_per_split, BLOCK_C)
    mean, rstd = per_group(stats, sample, c, c < C, G, D)
    scale, shift = per_channel(weight, c, c < C, 1.0), per_channel(bias, c, c < C, 0.0)
    _channel_sums(
        x, dy, partials + partial * 2 * C, mean, rstd, scale, shift, sample, start, stop, c, c < C, S, C,
        SILU, BLOCK_S, BLOCK_C, CHANNELS_LAST, STAGES, UNROLL,
    )  # fmt: skip


@triton.jit(do_not_specialize=["S", "C", "G", "D", "splits"])
def group_norm_grad_merge(
    partials, weight, totals, means, S, C, G, D, splits, BLOCK_P: tl.constexpr, BLOCK_D: tl.constexpr
):
    program = tl.program_id(0)
    sample, group = program // G, program % G
    dz_total, dzn_total = tl.zeros([BLOCK_D], tl.float32), tl.zeros([BLOCK_D], tl.float32)
    for first_channel in range(0, D, BLOCK_D):
        plain, weighted = tl.zeros([BLOCK_P, BLOCK_D], tl.float32), tl.zeros([BLOCK_P, BLOCK_D], tl.float32)
        for first_split in range(0, splits, BLOCK_P):
            at, mask, _ = partials_tile(sample, group, first_split, first_channel, splits, C, D, BLOCK_P, BLOCK_D)
            plain += tl.load(partials + at, mask=mask, other=0.0)
            weighted += tl.load(partials + at + C, mask=mask, other=0.0)
        c_mask = first_channel + tl.arange(0, BLOCK_D) < D
        c = group * D + first_channel + tl.arange(0, BLOCK_D)
        dz_sums, dzn_sums = tl.sum(plain, 0), tl.sum(weighted, 0)
        tl.store(totals + sample.to(tl.int64) * 2 * C + c, dz_sums, mask=c_mask)
        tl.store(totals + sample.to(tl.int64) * 2 * C + C + c, dzn_sums, mask=c_mask)
        scale = per_channel(weight, c, c_mask, 1.0)
        dz_total += dz_sums * scale
        dzn_total += dzn_sums * scale
    tl.store(means + program.to(tl.int64) * 2, tl.sum(dz_total) / S / D)
    tl.store(means + program.to(tl.int64) * 2 + 1, tl.sum(dzn_total) / S / D)


@triton.jit(do_not_specialize=["G", "D"])
def group_norm_grad_apply(
    x, dy, dx, weight, bias, stats, means, S, C, G, D, rows_per_split,
    SILU: tl.constexpr, BLOCK_S: tl.constexpr, BLOCK_C: tl.constexpr, CHANNELS_LAST: tl.constexpr,
    STAGES: tl.constexpr, UNROLL: tl.constexpr,
):  # fmt: skip
    sample, start, stop, c, _ = split_of(tl.num_programs(0) - 1 - tl.program_id(0), S, C, rows_per_split, BLOCK_C)
    mean, rstd = per_group(stats, sample, c, c < C, G, D)
    dz_mean, dzn_mean = per_group(means, sample, c, c < C, G, D)
    scale, shift = per_channel(weight, c, c < C, 1.0), per_channel(bias, c, c < C, 0.0)
    _input_gradient(
        x, dy, dx, mean, rstd, scale, shift, dz_mean, dzn_mean, sample, start, stop, c, c < C, S, C,
        SILU, BLOCK_S, CHANNELS_LAST, STAGES, UNROLL,
    )  # fmt: skip


def run(x, dy, dx, weight, bias, stats, totals, silu: bool, channels_last: bool, launch: Launch) -> None:
    """Fill ``dx``, and ``totals`` with each sample's share of the gradients of bias and weight."""
    samples, groups, _ = stats.shape
    rows, channels = x.shape[1:] if channels_last else reversed(x.shape[1:])
    size, per_split = channels // groups, launch.rows_per_split
    shape = (rows, channels, groups)
    tiles = (silu, launch.block_rows, launch.block_channels, channels_last, launch.stages, launch.unroll)
    if launch.whole_groups:
        align = alignment(size)
        group_norm_grad_whole[(samples * groups,)](
            x, dy, dx, weight, bias, stats, totals, *shape, size // align, align, *tiles, num_warps=launch.warps
        )
        return
    splits = ceil_div(rows, per_split)
    grid = (samples * splits * ceil_div(channels, launch.block_channels),)
    partials, means = stats.new_empty(samples, splits, 2, channels), torch.empty_like(stats)
    group_norm_grad_sums[grid](
        x, dy, weight, bias, stats, partials, *shape, size, per_split, *tiles, num_warps=launch.warps
    )
    group_norm_grad_merge[(samples * groups,)](
        partials, weight, totals, means, *shape, size, splits, *merge_blocks(splits, size)
    )
    group_norm_grad_apply[grid](
        x, dy, dx, weight, bias, stats, means, *shape, size, per_split, *tiles, num_warps=launch.warps
    )
