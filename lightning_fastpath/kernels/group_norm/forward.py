# mypy: ignore-errors
"""Forward kernels. No atomics, so results are reproducible."""

import triton
import triton.language as tl

from lightning_fastpath.kernels.group_norm.launch import Launch
from lightning_fastpath.kernels.group_norm.tiles import (
    last_tile,
    load,
    parts_tile,
    per_channel,
    place,
    tile,
    tile_to_groups,
    to_channels,
    to_groups,
)


@triton.jit
def _moments(x, added, rows, channels, member, T: tl.constexpr):
    """Each group's count, mean and sum of squared deviations, over the program's rows."""
    start, stop = rows[1], rows[2]
    offsets, mask = tile(start, rows, channels, T)
    first = load(x, offsets, mask, False)
    # Sums are taken around the first tile's mean, so that a large mean cannot cancel a small variance.
    pivot = tl.sum(first, 0) / tl.minimum(stop - start, T.rows)
    total = tl.where(mask, first - pivot[None, :], 0.0)
    squares = total * total
    for row in tl.range(start + T.rows, stop, T.rows, num_stages=T.stages, loop_unroll_factor=T.unroll):
        offsets, mask = tile(row, rows, channels, T)
        shifted = tl.where(mask, load(x, offsets, mask, False) - pivot[None, :], 0.0)
        total += shifted
        squares += shifted * shifted
    sums, length = tl.sum(total, 0), (stop - start).to(tl.float32)
    deviations = tl.maximum(tl.sum(squares, 0) - sums * sums / length, 0.0)
    width = tl.maximum(tl.sum(member.to(tl.float32), 1), 1.0)
    rough = to_groups(pivot + added, member) / width
    excess = (pivot - to_channels(rough, member) + added) + sums / length
    correction = to_groups(excess, member) / width
    spread = to_groups(deviations + excess * excess * length, member) - correction * correction * width * length
    return width * length, rough + correction, spread


@triton.jit
def _joined(partials, sample, parts, G, g, g_mask, BLOCK: tl.constexpr):
    """The moments of all parts together, by Chan's rule."""
    at = partials + (sample * parts * 3 + 1) * G + g
    pivot = tl.load(at, mask=g_mask, other=0.0)
    count, mean, deviations = tl.zeros_like(pivot), tl.zeros_like(pivot), tl.zeros_like(pivot)
    for first in range(0, parts, BLOCK):
        offsets, mask = parts_tile(sample, first, parts, G, g, g_mask, 3, BLOCK)
        counts = tl.load(partials + offsets, mask=mask, other=0.0)
        means = tl.load(partials + offsets + G, mask=mask, other=0.0) - pivot[None, :]
        squares = tl.load(partials + offsets + 2 * G, mask=mask, other=0.0)
        more = tl.maximum(tl.sum(counts, 0), 1.0)
        their_mean = tl.sum(means * counts, 0) / more
        away = means - their_mean[None, :]
        step, share = their_mean - mean, more / (count + more)
        deviations += tl.sum(squares + away * away * counts, 0) + step * step * count * share
        mean += step * share
        count += more
    return count, pivot + mean, deviations


@triton.jit
def _store_moments(partials, index, G, g, g_mask, count, mean, deviations):
    tl.store(partials + index * 3 * G + g, count, mask=g_mask)
    tl.store(partials + (index * 3 + 1) * G + g, mean, mask=g_mask)
    tl.store(partials + (index * 3 + 2) * G + g, deviations, mask=g_mask)


@triton.jit
def _save_statistics(stats, sample, G, g, mask, count, mean, deviations, eps):
    rstd = tl.div_rn(1.0, tl.sqrt_rn(tl.div_rn(tl.maximum(deviations, 0.0), count) + tl.cast(eps, tl.float32)))
    tl.store(stats + (sample * G + g) * 2, mean, mask=mask)
    tl.store(stats + (sample * G + g) * 2 + 1, rstd, mask=mask)
    return rstd


@triton.jit
def _store_output(y, offsets, mask, centered, scale, offset, SILU: tl.constexpr):
    z = centered * scale[None, :] + offset[None, :]
    if SILU:
        z *= tl.sigmoid(z)
    tl.store(y + offsets, z.to(y.dtype.element_ty), mask=mask)


@triton.jit(do_not_specialize=["vectors", "G", "D", "band_vectors", "pieces"])
def group_norm_moments(x, shift, partials, S, vectors, G, D, band_vectors, pieces, rows_per_split, T: tl.constexpr):
    sizes = (S, vectors, G, D, band_vectors, pieces, rows_per_split)
    sample, part, parts, rows, channels, groups = place(tl.program_id(0), sizes, T)
    g, g_mask, member = groups
    count, mean, deviations = _moments(x, per_channel(shift, channels, 0.0), rows, channels, member, T)
    _store_moments(partials, sample * parts + part, G, g, g_mask, count, mean, deviations)


@triton.jit(do_not_specialize=["G", "parts"])
def group_norm_merge(partials, merged, G, parts, BLOCK: tl.constexpr):
    sample, g = (tl.program_id(0) // G).to(tl.int64), tl.program_id(0) % G + tl.arange(0, 1)
    count, mean, deviations = _joined(partials, sample, parts, G, g, g < G, BLOCK)
    _store_moments(merged, sample, G, g, g < G, count, mean, deviations)


@triton.jit(do_not_specialize=["parts", "vectors", "G", "D", "band_vectors", "pieces"])
def group_norm_apply(
    x, y, weight, bias, shift, stats, partials, parts, eps, S, vectors, G, D, band_vectors, pieces, rows_per_split,
    T: tl.constexpr, SILU: tl.constexpr,
):  # fmt: skip
    """Without ``partials``, each program holds whole groups and finds their moments itself."""
    sizes = (S, vectors, G, D, band_vectors, pieces, rows_per_split)
    sample, part, _, rows, channels, groups = place(tl.num_programs(0) - 1 - tl.program_id(0), sizes, T)
    g, g_mask, member = groups
    scale, offset = per_channel(weight, channels, 1.0), per_channel(bias, channels, 0.0)
    added = per_channel(shift, channels, 0.0)
    if T.on_chip:
        offsets, mask = tile(0, rows, channels, T)
        values = load(x, offsets, mask, True)
        if shift is not None:
            values = tl.where(mask, values + added[None, :], 0.0)
        count = tl.cast(S, tl.float32) * D
        rough = tile_to_groups(values, member, T) / count
        values = tl.where(mask, values - to_channels(rough, member)[None, :], 0.0)
        correction = tl.zeros_like(rough)
        if x.dtype.element_ty == tl.float32:  # a sum of narrower values is exact enough
            correction = tile_to_groups(values, member, T) / count
            values = tl.where(mask, values - to_channels(correction, member)[None, :], 0.0)
        deviations = tile_to_groups(values * values, member, T)
        rstd = _save_statistics(stats, sample, G, g, g_mask, count, rough + correction, deviations, eps)
        _store_output(y, offsets, mask, values, scale * to_channels(rstd, member), offset, SILU)
    else:
        if partials is None:
            count, mean, deviations = _moments(x, added, rows, channels, member, T)
        else:
            count, mean, deviations = _joined(partials, sample, parts, G, g, g_mask, T.parts)
        rstd = _save_statistics(stats, sample, G, g, g_mask & (part == 0), count, mean, deviations, eps)
        center, scale = to_channels(mean, member) - added, scale * to_channels(rstd, member)
        last = last_tile(rows, T)
        for back in tl.range(0, rows[2] - rows[1], T.rows, num_stages=T.stages, loop_unroll_factor=T.unroll):
            offsets, mask = tile(last - back, rows, channels, T)
            _store_output(y, offsets, mask, load(x, offsets, mask, True) - center[None, :], scale, offset, SILU)


def run(x, y, weight, bias, shift, stats, eps: float, silu: bool, launch: Launch) -> None:
    """Fill ``y``, and ``stats`` with each group's mean and reciprocal deviation."""
    samples, groups, _ = stats.shape
    grid, partials, parts = (launch.programs,), None, launch.parts
    if parts > 1:
        partials = stats.new_empty(samples, parts, 3, groups)
        group_norm_moments[grid](x, shift, partials, *launch.sizes, launch.tile, num_warps=launch.warps)
    if launch.merges:
        merged = stats.new_empty(samples, 1, 3, groups)
        group_norm_merge[(samples * groups,)](partials, merged, groups, parts, 512)
        partials, parts = merged, 1
    group_norm_apply[grid](
        x, y, weight, bias, shift, stats, partials, parts, eps, *launch.sizes, launch.tile, silu, num_warps=launch.warps
    )
