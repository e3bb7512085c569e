# mypy: ignore-errors
"""What is shared by the forward and backward kernels. `launch.py` explains the words.

S counts rows, C channels and G groups, and D is the size of a group.
"""

import torch
import triton
import triton.language as tl
from triton.language.extra import cuda

from lightning_fastpath.kernels.ahead import launcher

_HAS_PTX = tl.constexpr(torch.version.hip is None and not triton.knobs.runtime.interpret)


@triton.jit
def place(program, sizes, T: tl.constexpr):
    """One program's sample, rows and channels, and the groups that those belong to."""
    S, vectors, G, D, band_vectors, pieces, rows_per_split = sizes
    C, band_size = vectors * T.align, band_vectors * T.align  # products, from which Triton sees the alignment
    bands, splits = tl.cdiv(C, band_size), tl.cdiv(S, rows_per_split)
    piece, band, strip = program % pieces, program // pieces % bands, program // pieces // bands
    sample, split = (strip // splits).to(tl.int64), strip % splits
    start = split * rows_per_split
    in_band = piece * T.channels + tl.arange(0, T.channels)
    c = band * band_size + in_band
    c_mask = (in_band < band_size) & (c < C)
    g = band * (band_size // D) + tl.arange(0, T.groups)
    g_mask = (tl.arange(0, T.groups) < band_size // D) & (g < G)
    member = (tl.minimum(in_band // D, T.groups - 1), D)  # each channel's group within the band, and its size
    rows = (sample * S * C, start, tl.minimum(start + rows_per_split, S), S, C)
    return sample, split * pieces + piece, splits * pieces, rows, (c, c_mask), (g, g_mask, member)


@triton.jit
def tile(first_row, rows, channels, T: tl.constexpr):
    """Offsets and mask of the tile that begins at ``first_row``."""
    base, _, stop, S, C = rows
    c, c_mask = channels
    row = first_row + tl.arange(0, T.rows)
    if T.wide:
        row, c = row.to(tl.int64), c.to(tl.int64)
    offsets = row[:, None] * C + c[None, :] if T.channels_last else row[:, None] + c[None, :] * S
    return base + offsets, (row < stop)[:, None] & c_mask[None, :]


@triton.jit
def last_tile(rows, T: tl.constexpr):
    """A second pass begins here and goes back, because the first pass left its end in the cache."""
    return rows[1] + (rows[2] - rows[1] - 1) // T.rows * T.rows


@triton.jit
def load(pointer, offsets, mask, LAST_USE: tl.constexpr):
    policy: tl.constexpr = "evict_first" if LAST_USE else ""
    return tl.load(pointer + offsets, mask=mask, other=0.0, eviction_policy=policy).to(tl.float32)


@triton.jit
def per_channel(values, channels, DEFAULT: tl.constexpr):
    c, c_mask = channels
    if values is None:
        loaded = tl.where(c_mask, DEFAULT, 0.0)
    else:
        loaded = tl.load(values + c, mask=c_mask, other=0.0).to(tl.float32)
    return loaded


@triton.jit
def sigmoid(z):
    """As accurate as Triton's, without its six instructions for denormal numbers."""
    denominator = 1.0 + tl.exp2(z * -1.4426950408889634)
    if _HAS_PTX:
        return tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [denominator], tl.float32, True, 1)
    else:
        return 1.0 / denominator


@triton.jit
def accumulator(T: tl.constexpr):
    return tl.full([T.rows // T.fold, T.channels], 0, tl.float32)


@triton.jit
def folded(values, T: tl.constexpr):
    """The sum of the rows that one thread holds, which saves it registers."""
    if T.fold > 1:
        values = tl.sum(tl.reshape(values, [T.fold, T.rows // T.fold, T.channels]), 0)
    return values


# Sums come in pairs, as the last dimension, so that two of them share one exchange between the warps.


@triton.jit
def _gathered(pairs, index):
    first, second = tl.split(pairs)  # Triton 3.6 cannot compile this gather in two dimensions
    return tl.join(tl.gather(first, index, 0), tl.gather(second, index, 0))


@triton.jit
def to_groups(pairs, member, T: tl.constexpr):
    """From the sums of each channel, which are zero where it is masked, to those of each group."""
    if T.groups == 1:
        sums = tl.sum(pairs, 0)[None, :]
    else:
        slot, D = tl.arange(0, T.groups * T.group_channels), member[1]
        channel = tl.minimum(slot // T.group_channels * D + slot % T.group_channels, T.channels - 1)
        pairs = tl.where((slot % T.group_channels < D)[:, None], _gathered(pairs, channel), 0.0)
        sums = tl.sum(tl.reshape(pairs, [T.groups, T.group_channels, 2]), 1)
    return sums


@triton.jit
def to_channels(pairs, member, T: tl.constexpr):
    """Two values for each group, repeated for its channels."""
    if T.groups == 1:
        pairs = tl.broadcast_to(pairs, [T.channels, 2])
    else:
        pairs = _gathered(pairs, member[0])
    return tl.split(pairs)


@triton.jit
def store_pairs(table, index, G, g, g_mask, pairs):
    tl.store(table + ((index * G + g) * 2)[:, None] + tl.arange(0, 2)[None, :], pairs, mask=g_mask[:, None])


@triton.jit
def sum_of_parts(partials, sample, parts, G, g, g_mask, BLOCK: tl.constexpr):
    """``partials`` is [sample, part, group, 2]."""
    total = tl.full([BLOCK, g.shape[0], 2], 0, tl.float32)
    for first in range(0, parts, BLOCK):
        part = first + tl.arange(0, BLOCK)
        at = partials + ((sample * parts + part[:, None]) * G + g[None, :]) * 2
        mask = (part < parts)[:, None] & g_mask[None, :]
        total += tl.load(at[:, :, None] + tl.arange(0, 2)[None, None, :], mask=mask[:, :, None], other=0.0)
    return tl.sum(total, 0)


@triton.jit
def let_next_launch_begin(EARLY: tl.constexpr):
    if EARLY:
        cuda.gdc_launch_dependents()


@triton.jit
def wait_for_last_launch(EARLY: tl.constexpr):
    if EARLY:
        cuda.gdc_wait()


@triton.jit(do_not_specialize=["G", "parts"])
def group_norm_merge(partials, merged, G, parts, EARLY: tl.constexpr):
    let_next_launch_begin(EARLY)
    sample, g = (tl.program_id(0) // G).to(tl.int64), tl.program_id(0) % G + tl.arange(0, 1)
    wait_for_last_launch(EARLY)
    store_pairs(merged, sample, G, g, g < G, sum_of_parts(partials, sample, parts, G, g, g < G, 1024))


def following(launch) -> dict:
    """Options for a launch that may begin before the one that it depends on has ended."""
    return {"launch_pdl": True} if launch.tile.early else {}


def merged_if_many(partials, launch):
    if not launch.merges:
        return partials
    samples, parts, groups, _ = partials.shape
    merged = partials.new_empty(samples, 1, groups, 2)
    launcher(group_norm_merge, samples * groups)(
        partials, merged, groups, parts, launch.tile.early, **following(launch)
    )
    return merged
