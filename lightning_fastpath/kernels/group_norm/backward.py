# mypy: ignore-errors
"""Backward kernels. They need only the input and its statistics, and compute the SiLU again.

With n the normalised input and dz the gradient before the activation, each channel needs the sums
of dz and of dz * n. Over samples they give the gradients of bias and weight. Weighted over a group
they give the two means that the input's gradient subtracts.
"""

import triton
import triton.language as tl

from lightning_fastpath.kernels.ahead import launcher
from lightning_fastpath.kernels.group_norm.launch import Launch, ceil_div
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

_COLUMNS = tl.constexpr(16)  # of the table of channel sums, for each program that adds it up


@triton.jit
def _constants(weight, bias, stats, sample, channels, G, D):
    c, c_mask = channels
    at = stats + (sample * G + c // D) * 2
    mean, rstd = tl.load(at, mask=c_mask, other=0.0), tl.load(at + 1, mask=c_mask, other=0.0)
    return mean, rstd, per_channel(weight, channels, 1.0), per_channel(bias, channels, 0.0)


@triton.jit
def _before_activation(x, dy, offsets, mask, constants, SILU: tl.constexpr, LAST_USE: tl.constexpr):
    mean, rstd, scale, shift = constants
    n = (load(x, offsets, mask, LAST_USE) - mean[None, :]) * rstd[None, :]
    dz = load(dy, offsets, mask, LAST_USE)
    if SILU:
        z = n * scale[None, :] + shift[None, :]
        gate = sigmoid(z)
        dz *= gate * (1.0 + z * (1.0 - gate))
    return n, dz


@triton.jit
def _accumulate(x, dy, constants, rows, channels, T: tl.constexpr, SILU: tl.constexpr):
    plain, weighted = accumulator(T), accumulator(T)
    for row in tl.range(rows[1], rows[2], T.rows, num_stages=T.stages):
        offsets, mask = tile(row, rows, channels, T)
        n, dz = _before_activation(x, dy, offsets, mask, constants, SILU, False)
        plain += folded(dz, T)
        weighted += folded(dz * n, T)
    return plain, weighted


@triton.jit
def _sum_up(sums, strip, plain, weighted, scale, rows, channels, member, T: tl.constexpr):
    """Store each channel's two sums, and give each group's."""
    C, c, c_mask = rows[4], channels[0], channels[1]
    pairs = tl.sum(tl.join(plain, weighted), 0)
    tl.store(sums + (strip * 2 + tl.arange(0, 2)[None, :]) * C + c[:, None], pairs, mask=c_mask[:, None])
    return to_groups(pairs * scale[:, None], member, T)


@triton.jit
def _store_gradient(dx, offsets, mask, n, dz, constants, dz_mean, dzn_mean):
    rstd, scale = constants[1], constants[2]
    gradient = (dz * scale[None, :] - dz_mean[None, :] - n * dzn_mean[None, :]) * rstd[None, :]
    tl.store(dx + offsets, gradient.to(dx.dtype.element_ty), mask=mask)


@triton.jit
def _add_strips(sums, totals, program, strips, columns, BLOCK: tl.constexpr):
    column = program * _COLUMNS + tl.arange(0, _COLUMNS)
    total = tl.zeros([BLOCK, _COLUMNS], tl.float32)
    for first in range(0, strips, BLOCK):
        strip = (first + tl.arange(0, BLOCK)).to(tl.int64)
        mask = (strip < strips)[:, None] & (column < columns)[None, :]
        total += tl.load(sums + strip[:, None] * columns + column[None, :], mask=mask, other=0.0)
    tl.store(totals + column, tl.sum(total, 0), mask=column < columns)


@triton.jit(do_not_specialize=["vectors", "G", "D", "band_vectors", "pieces"])
def group_norm_grad_sums(
    x, dy, weight, bias, stats, sums, partials, S, vectors, G, D, band_vectors, pieces, rows_per_split,
    T: tl.constexpr, SILU: tl.constexpr,
):  # fmt: skip
    let_next_launch_begin(T.early)
    sizes = (S, vectors, G, D, band_vectors, pieces, rows_per_split)
    sample, part, parts, rows, channels, groups = place(tl.program_id(0), sizes, T)
    g, g_mask, member = groups
    constants = _constants(weight, bias, stats, sample, channels, G, D)
    plain, weighted = _accumulate(x, dy, constants, rows, channels, T, SILU)
    index = sample * parts + part
    pairs = _sum_up(sums, index // pieces, plain, weighted, constants[2], rows, channels, member, T)
    store_pairs(partials, index, G, g, g_mask, pairs)


@triton.jit(do_not_specialize=["parts", "strips", "vectors", "G", "D", "band_vectors", "pieces"])
def group_norm_grad_apply(
    x, dy, dx, weight, bias, stats, sums, totals, partials, parts, strips,
    S, vectors, G, D, band_vectors, pieces, rows_per_split,
    T: tl.constexpr, SILU: tl.constexpr,
):  # fmt: skip
    """Without ``partials``, each program holds whole groups. With them, some more programs add up ``sums``."""
    let_next_launch_begin(T.early and partials is None)
    adders = 0 if partials is None else tl.cdiv(2 * vectors * T.align, _COLUMNS)
    if partials is not None and tl.program_id(0) < adders:
        wait_for_last_launch(T.early)
        _add_strips(sums, totals, tl.program_id(0), strips, 2 * vectors * T.align, 64)
    else:
        sizes = (S, vectors, G, D, band_vectors, pieces, rows_per_split)
        sample, _, _, rows, channels, groups = place(tl.num_programs(0) - 1 - tl.program_id(0), sizes, T)
        g, g_mask, member = groups
        constants, count = _constants(weight, bias, stats, sample, channels, G, D), tl.cast(S, tl.float32) * D
        if T.on_chip:
            offsets, mask = tile(0, rows, channels, T)
            n, dz = _before_activation(x, dy, offsets, mask, constants, SILU, True)
            pairs = _sum_up(sums, sample, folded(dz, T), folded(dz * n, T), constants[2], rows, channels, member, T)
        elif partials is None:
            plain, weighted = _accumulate(x, dy, constants, rows, channels, T, SILU)
            pairs = _sum_up(sums, sample, plain, weighted, constants[2], rows, channels, member, T)
        else:
            wait_for_last_launch(T.early)
            pairs = sum_of_parts(partials, sample, parts, G, g, g_mask, T.parts)
        dz_mean, dzn_mean = to_channels(pairs / count, member, T)
        if T.on_chip:
            _store_gradient(dx, offsets, mask, n, dz, constants, dz_mean, dzn_mean)
        else:
            last = last_tile(rows, T)
            for back in tl.range(0, rows[2] - rows[1], T.rows, num_stages=T.stages):
                offsets, mask = tile(last - back, rows, channels, T)
                n, dz = _before_activation(x, dy, offsets, mask, constants, SILU, True)
                _store_gradient(dx, offsets, mask, n, dz, constants, dz_mean, dzn_mean)


@triton.jit(do_not_specialize=["strips"])
def group_norm_grad_totals(sums, totals, strips, columns, EARLY: tl.constexpr):
    wait_for_last_launch(EARLY)
    _add_strips(sums, totals, tl.program_id(0), strips, columns, 32)


def run(x, dy, dx, weight, bias, stats, totals, silu: bool, launch: Launch) -> None:
    """Fill ``dx``, and ``totals`` with the gradients of bias and weight."""
    samples, groups, _ = stats.shape
    strips, adders = samples * launch.splits, ceil_div(totals.numel(), _COLUMNS.value)
    sums = totals if samples * launch.parts == 1 else totals.new_empty(strips, totals.numel())
    common, options = (*launch.sizes, launch.tile, silu), launch.options
    tensors = (x, dy, dx, weight, bias, stats, sums, totals)
    if launch.parts == 1:
        launcher(group_norm_grad_apply, launch.programs)(*tensors, None, 1, strips, *common, **options)
        if samples > 1:
            early = launch.tile.early
            launcher(group_norm_grad_totals, adders)(sums, totals, strips, totals.numel(), early, **following(launch))
        return
    partials = stats.new_empty(samples, launch.parts, groups, 2)
    launcher(group_norm_grad_sums, launch.programs)(x, dy, weight, bias, stats, sums, partials, *common, **options)
    partials = merged_if_many(partials, launch)
    launcher(group_norm_grad_apply, launch.programs + adders)(
        *tensors, partials, partials.shape[1], strips, *common, **options, **following(launch)
    )
