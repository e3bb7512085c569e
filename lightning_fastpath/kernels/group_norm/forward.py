# mypy: ignore-errors
"""Forward kernels. No atomics, so results are reproducible. G counts groups and D is their size."""

import torch
import triton
import triton.language as tl

from lightning_fastpath.kernels.group_norm.launch import Launch, alignment, ceil_div, merge_blocks
from lightning_fastpath.kernels.group_norm.tiles import partials_tile, per_channel, per_group, split_of, tile


@triton.jit
def _channel_moments(
    x,
    sample,
    start,
    stop,
    c,
    c_mask,
    S,
    C,
    BLOCK_S: tl.constexpr,
    CHANNELS_LAST: tl.constexpr,
    STAGES: tl.constexpr,
    UNROLL: tl.constexpr,
):
    """Each channel's mean and sum of squared deviations over the rows from ``start`` to ``stop``."""
    offsets, mask = tile(sample, start, stop, c, c_mask, S, C, BLOCK_S, CHANNELS_LAST)
    first = tl.load(x + offsets, mask=mask, other=0.0).to(tl.float32)
    # Sums are taken around the first tile's mean, so that a large mean cannot cancel a small variance.
    pivot = tl.sum(first, 0) / tl.minimum(stop - start, BLOCK_S)
    total = tl.where(mask, first - pivot[None, :], 0.0)
    squares = total * total
    for row in tl.range(start + BLOCK_S, stop, BLOCK_S, num_stages=STAGES, loop_unroll_factor=UNROLL):
        offsets, mask = tile(sample, row, stop, c, c_mask, S, C, BLOCK_S, CHANNELS_LAST)
        shifted = tl.where(mask, tl.load(x + offsets, mask=mask, other=0.0).to(tl.float32) - pivot[None, :], 0.0)
        total += shifted
        squares += shifted * shifted
    sums = tl.sum(total, 0)
    excess = sums / (stop - start)
    return pivot + excess, tl.maximum(tl.sum(squares, 0) - sums * excess, 0.0)


@triton.jit
def _normalize_rows(
    x, y, weight, bias, mean, rstd, sample, start, stop, c, c_mask, S, C,
    SILU: tl.constexpr, BLOCK_S: tl.constexpr, CHANNELS_LAST: tl.constexpr,
    STAGES: tl.constexpr, UNROLL: tl.constexpr,
):  # fmt: skip
    scale = per_channel(weight, c, c_mask, 1.0) * rstd
    offset = per_channel(bias, c, c_mask, 0.0)
    for row in tl.range(start, stop, BLOCK_S, num_stages=STAGES, loop_unroll_factor=UNROLL):
        offsets, mask = tile(sample, row, stop, c, c_mask, S, C, BLOCK_S, CHANNELS_LAST)
        z = (tl.load(x + offsets, mask=mask, other=0.0).to(tl.float32) - mean[None, :]) * scale[None, :]
        z += offset[None, :]
        if SILU:
            z *= tl.sigmoid(z)
        tl.store(y + offsets, z.to(y.dtype.element_ty), mask=mask)


@triton.jit(do_not_specialize=["G", "vectors"])
def group_norm_whole(
    x, y, weight, bias, shift, stats, S, C, G, vectors, eps,
    ALIGN: tl.constexpr, SILU: tl.constexpr, BLOCK_S: tl.constexpr, BLOCK_C: tl.constexpr, CHANNELS_LAST: tl.constexpr,
    STAGES: tl.constexpr, UNROLL: tl.constexpr,
):  # fmt: skip
    program = tl.program_id(0)
    sample, D = program // G, vectors * ALIGN
    c_mask = tl.arange(0, BLOCK_C) < D
    c = (program % G) * D + tl.arange(0, BLOCK_C)
    means, deviations = _channel_moments(x, sample, 0, S, c, c_mask, S, C, BLOCK_S, CHANNELS_LAST, STAGES, UNROLL)
    added = per_channel(shift, c, c_mask, 0.0)
    means += added
    mean = tl.sum(means) / D
    spread = tl.where(c_mask, means - mean, 0.0)
    rstd = 1.0 / tl.sqrt(tl.sum(deviations / S + spread * spread) / D + eps)
    tl.store(stats + program.to(tl.int64) * 2, mean)
    tl.store(stats + program.to(tl.int64) * 2 + 1, rstd)
    _normalize_rows(
        x,
        y,
        weight,
        bias,
        mean - added,
        rstd,
        sample,
        0,
        S,
        c,
        c_mask,
        S,
        C,
        SILU,
        BLOCK_S,
        CHANNELS_LAST,
        STAGES,
        UNROLL,
    )


@triton.jit
def group_norm_moments(
    x,
    shift,
    partials,
    S,
    C,
    rows_per_split,
    BLOCK_S: tl.constexpr,
    BLOCK_C: tl.constexpr,
    CHANNELS_LAST: tl.constexpr,
    STAGES: tl.constexpr,
    UNROLL: tl.constexpr,
):
    sample, start, stop, c, partial = split_of(tl.program_id(0), S, C, rows_per_split, BLOCK_C)
    means, deviations = _channel_moments(x, sample, start, stop, c, c < C, S, C, BLOCK_S, CHANNELS_LAST, STAGES, UNROLL)
    tl.store(partials + partial * 2 * C + c, means + per_channel(shift, c, c < C, 0.0), mask=c < C)
    tl.store(partials + partial * 2 * C + C + c, deviations, mask=c < C)


@triton.jit(do_not_specialize=["S", "C", "G", "D", "rows_per_split"])
def group_norm_merge(partials, stats, S, C, G, D, rows_per_split, eps, BLOCK_P: tl.constexpr, BLOCK_D: tl.constexpr):
    program = tl.program_id(0)
    sample, group, splits = program // G, program % G, tl.cdiv(S, rows_per_split)
    count, mean, deviations = 0.0, 0.0, 0.0
    for first_channel in range(0, D, BLOCK_D):
        for first_split in range(0, splits, BLOCK_P):
            at, mask, split = partials_tile(sample, group, first_split, first_channel, splits, C, D, BLOCK_P, BLOCK_D)
            rows = tl.where(mask, tl.minimum(S - split * rows_per_split, rows_per_split)[:, None], 0).to(tl.float32)
            means, squares = (
                tl.load(partials + at, mask=mask, other=0.0),
                tl.load(partials + at + C, mask=mask, other=0.0),
            )
            tile_count = tl.sum(rows)
            tile_mean = tl.sum(means * rows) / tile_count
            tile_deviations = tl.sum(squares + (means - tile_mean) * (means - tile_mean) * rows)
            # Chan's rule for joining the moments of two sets.
            step, share = tile_mean - mean, tile_count / (count + tile_count)
            deviations += tile_deviations + step * step * count * share
            mean += step * share
            count += tile_count
    tl.store(stats + program.to(tl.int64) * 2, mean)
    tl.store(stats + program.to(tl.int64) * 2 + 1, 1.0 / tl.sqrt(deviations / count + eps))


@triton.jit(do_not_specialize=["G", "D"])
def group_norm_apply(
    x, y, weight, bias, shift, stats, S, C, G, D, rows_per_split,
    SILU: tl.constexpr, BLOCK_S: tl.constexpr, BLOCK_C: tl.constexpr, CHANNELS_LAST: tl.constexpr,
    STAGES: tl.constexpr, UNROLL: tl.constexpr,
):  # fmt: skip
    # In reverse, because the end of the map is what the first pass left in the cache.
    sample, start, stop, c, _ = split_of(tl.num_programs(0) - 1 - tl.program_id(0), S, C, rows_per_split, BLOCK_C)
    mean, rstd = per_group(stats, sample, c, c < C, G, D)
    mean -= per_channel(shift, c, c < C, 0.0)
    _normalize_rows(
        x,
        y,
        weight,
        bias,
        mean,
        rstd,
        sample,
        start,
        stop,
        c,
        c < C,
        S,
        C,
        SILU,
        BLOCK_S,
        CHANNELS_LAST,
        STAGES,
        UNROLL,
    )


def run(x, y, weight, bias, shift, stats, eps: float, silu: bool, channels_last: bool, launch: Launch) -> None:
    """Fill ``y``, and ``stats`` with each group's mean and reciprocal deviation."""
    samples, groups, _ = stats.shape
    rows, channels = x.shape[1:] if channels_last else reversed(x.shape[1:])
    size, per_split = channels // groups, launch.rows_per_split
    tiles = (launch.block_rows, launch.block_channels, channels_last, launch.stages, launch.unroll)
    if launch.whole_groups:
        align = alignment(size)
        group_norm_whole[(samples * groups,)](
            x, y, weight, bias, shift, stats, rows, channels, groups, size // align, eps, align, silu, *tiles,
            num_warps=launch.warps,
        )  # fmt: skip
        return
    splits = ceil_div(rows, per_split)
    grid = (samples * splits * ceil_div(channels, launch.block_channels),)
    partials = torch.empty(samples, splits, 2, channels, dtype=torch.float32, device=x.device)
    group_norm_moments[grid](x, shift, partials, rows, channels, per_split, *tiles, num_warps=launch.warps)
    group_norm_merge[(samples * groups,)](
        partials, stats, rows, channels, groups, size, per_split, eps, *merge_blocks(splits, size)
    )
    group_norm_apply[grid](
        x, y, weight, bias, shift, stats, rows, channels, groups, size, per_split, silu, *tiles, num_warps=launch.warps
    )
