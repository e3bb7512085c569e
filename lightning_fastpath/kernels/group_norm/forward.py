# mypy: ignore-errors
"""Forward kernels. No atomics, so results are reproducible."""

import triton
import triton.language as tl

from lightning_fastpath.kernels.ahead import launcher
from lightning_fastpath.kernels.group_norm.launch import Launch
from lightning_fastpath.kernels.group_norm.tiles import (
    accumulator,
    folded,
    following,
    last_tile,
    let_next_launch_begin,
    load,
    merged_if_many,
    per_channel,
    place,
    sigmoid,
    store_pairs,
    sum_of_parts,
    tile,
    to_channels,
    to_groups,
    wait_for_last_launch,
)


@triton.jit
def _pivot(x, shift, rows, g, mask, D, T: tl.constexpr):
    """A value near each group's mean. Sums are taken around it, so that a large mean cannot cancel a small variance.

    It is the median of four elements, which every program of the group finds alike.
    """
    base, _, _, S, C = rows
    for index in tl.static_range(4):
        row = tl.cast(S, tl.int64) * (2 * index + 1) * 12 // 97  # not on the border of an image
        c = (g * D + D * index // 4).to(tl.int64)
        value = load(x, base + (row * C + c if T.channels_last else row + c * S), mask, False)
        value += per_channel(shift, (c, mask), 0.0)
        if index % 2 == 0:
            other = value
        elif index == 1:
            low, high = tl.minimum(value, other), tl.maximum(value, other)
    return (tl.maximum(low, tl.minimum(value, other)) + tl.minimum(high, tl.maximum(value, other))) * 0.5


@triton.jit
def _sums(x, shift, rows, channels, member, D, T: tl.constexpr):
    """Each group's sums of the distances from its pivot, and of their squares, over the program's rows."""
    pivot = _pivot(x, shift, rows, channels[0] // D, channels[1], D, T) - per_channel(shift, channels, 0.0)
    total, squares = accumulator(T), accumulator(T)
    for row in tl.range(rows[1], rows[2], T.rows, num_stages=T.stages):
        offsets, mask = tile(row, rows, channels, T)
        distance = tl.where(mask, load(x, offsets, mask, False) - pivot[None, :], 0.0)
        total += folded(distance, T)
        squares += folded(distance * distance, T)
    return to_groups(tl.sum(tl.join(total, squares), 0), member, T)


@triton.jit
def _reciprocal_deviation(variance, eps):
    return tl.div_rn(1.0, tl.sqrt_rn(tl.where(variance < 0, 0.0, variance) + tl.cast(eps, tl.float32)))


@triton.jit
def _store_output(y, offsets, mask, centered, scale, offset, SILU: tl.constexpr):
    z = centered * scale[None, :] + offset[None, :]
    if SILU:
        z *= sigmoid(z)
    tl.store(y + offsets, z.to(y.dtype.element_ty), mask=mask)


@triton.jit
def _hold(x, weight, bias, shift, rows, first, left, WIDTH: tl.constexpr, T: tl.constexpr):
    channels = (first + tl.arange(0, WIDTH), tl.arange(0, WIDTH) < left)
    offsets, mask = tile(0, rows, channels, T)
    values = load(x, offsets, mask, False)
    if shift is not None:
        values = tl.where(mask, values + per_channel(shift, channels, 0.0)[None, :], 0.0)
    return values, offsets, mask, per_channel(weight, channels, 1.0), per_channel(bias, channels, 0.0)


@triton.jit
def _center(head, head_mask, tail, tail_mask, count, T: tl.constexpr):
    mean = tl.div_rn(tl.sum(head) + (tl.sum(tail) if T.tail else 0.0), count)
    return mean, tl.where(head_mask, head - mean, 0.0), tl.where(tail_mask, tail - mean, 0.0)


@triton.jit(do_not_specialize=["vectors", "G", "group_vectors"])
def group_norm_on_chip(
    x, y, weight, bias, shift, stats, eps, S, vectors, G, group_vectors, T: tl.constexpr, SILU: tl.constexpr
):
    """A program holds one group. A width such as 40 is held as a head of 32 and a tail of 8, not padded to 64."""
    program, C, D = tl.program_id(0).to(tl.int64), vectors * T.align, group_vectors * T.align
    rows, first, count = (program // G * S * C, 0, S, S, C), tl.program_id(0) % G * D, tl.cast(S, tl.float32) * D
    head, head_at, head_mask, head_scale, head_offset = _hold(x, weight, bias, shift, rows, first, D, T.channels, T)
    tail, tail_at, tail_mask, tail_scale, tail_offset = _hold(
        x, weight, bias, shift, rows, first + T.channels, D - T.channels, T.tail or 1, T
    )
    mean, head, tail = _center(head, head_mask, tail, tail_mask, count, T)
    if y.dtype.element_ty == tl.float32:  # which would show the rounding of a large mean
        correction, head, tail = _center(head, head_mask, tail, tail_mask, count, T)
        mean += correction
    rstd = _reciprocal_deviation(tl.div_rn(tl.sum(head * head) + (tl.sum(tail * tail) if T.tail else 0.0), count), eps)
    _store_output(y, head_at, head_mask, head, head_scale * rstd, head_offset, SILU)
    if T.tail:
        _store_output(y, tail_at, tail_mask, tail, tail_scale * rstd, tail_offset, SILU)
    tl.store(stats + program * 2, mean)
    tl.store(stats + program * 2 + 1, rstd)


@triton.jit(do_not_specialize=["vectors", "G", "D", "band_vectors", "pieces"])
def group_norm_sums(x, shift, partials, S, vectors, G, D, band_vectors, pieces, rows_per_split, T: tl.constexpr):
    let_next_launch_begin(T.early)
    sizes = (S, vectors, G, D, band_vectors, pieces, rows_per_split)
    sample, part, parts, rows, channels, groups = place(tl.program_id(0), sizes, T)
    g, g_mask, member = groups
    store_pairs(partials, sample * parts + part, G, g, g_mask, _sums(x, shift, rows, channels, member, D, T))


@triton.jit(do_not_specialize=["parts", "vectors", "G", "D", "band_vectors", "pieces"])
def group_norm_apply(
    x, y, weight, bias, shift, stats, partials, parts, eps, S, vectors, G, D, band_vectors, pieces, rows_per_split,
    T: tl.constexpr, SILU: tl.constexpr,
):  # fmt: skip
    """Without ``partials``, each program has whole groups and finds their sums itself."""
    sizes = (S, vectors, G, D, band_vectors, pieces, rows_per_split)
    sample, part, _, rows, channels, groups = place(tl.num_programs(0) - 1 - tl.program_id(0), sizes, T)
    g, g_mask, member = groups
    scale, offset = per_channel(weight, channels, 1.0), per_channel(bias, channels, 0.0)
    pivot, added = _pivot(x, shift, rows, g, g_mask, D, T), per_channel(shift, channels, 0.0)
    if partials is None:
        sums = _sums(x, shift, rows, channels, member, D, T)
    else:
        wait_for_last_launch(T.early)
        sums = sum_of_parts(partials, sample, parts, G, g, g_mask, T.parts)
    excess, mean_square = tl.split(tl.div_rn(sums, tl.cast(S, tl.float32) * D))
    mean, rstd = pivot + excess, _reciprocal_deviation(mean_square - excess * excess, eps)
    store_pairs(stats, sample, G, g, g_mask & (part == 0), tl.join(mean, rstd))
    center, factor = to_channels(tl.join(mean, rstd), member, T)
    center, scale, last = center - added, scale * factor, last_tile(rows, T)
    for back in tl.range(0, rows[2] - rows[1], T.rows, num_stages=T.stages):
        offsets, mask = tile(last - back, rows, channels, T)
        _store_output(y, offsets, mask, load(x, offsets, mask, True) - center[None, :], scale, offset, SILU)


def run(x, y, weight, bias, shift, stats, eps: float, silu: bool, launch: Launch) -> None:
    """Fill ``y``, and ``stats`` with each group's mean and reciprocal deviation."""
    samples, groups, _ = stats.shape
    tensors, programs, options = (x, y, weight, bias, shift, stats), launch.programs, launch.options
    if launch.tile.on_chip:
        rows, vectors, _, _, group_vectors, _, _ = launch.sizes
        launcher(group_norm_on_chip, programs)(
            *tensors, eps, rows, vectors, groups, group_vectors, launch.tile, silu, **options
        )
        return
    partials, parts = None, 1
    if launch.parts > 1:
        partials = stats.new_empty(samples, launch.parts, groups, 2)
        launcher(group_norm_sums, programs)(x, shift, partials, *launch.sizes, launch.tile, **options)
        partials = merged_if_many(partials, launch)
        parts, options = partials.shape[1], options | following(launch)
    launcher(group_norm_apply, programs)(*tensors, partials, parts, eps, *launch.sizes, launch.tile, silu, **options)
