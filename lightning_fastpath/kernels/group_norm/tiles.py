# mypy: ignore-errors
"""Addressing shared by the forward and backward kernels. S counts rows and C channels."""

import triton
import triton.language as tl


@triton.jit
def tile(sample, start, stop, c, c_mask, S, C, BLOCK_S: tl.constexpr, CHANNELS_LAST: tl.constexpr):
    """Offsets and mask of BLOCK_S rows from ``start``, for the channels ``c``."""
    rows = start + tl.arange(0, BLOCK_S)
    mask = (rows < stop)[:, None] & c_mask[None, :]
    if CHANNELS_LAST:
        offsets = rows[:, None].to(tl.int64) * C + c[None, :]
    else:
        offsets = rows[:, None] + c[None, :].to(tl.int64) * S
    return sample.to(tl.int64) * S * C + offsets, mask


@triton.jit
def split_of(program, S, C, rows_per_split, BLOCK_C: tl.constexpr):
    """The rows and channels of one program of a split launch, and its row in the table of partial sums."""
    channel_blocks = tl.cdiv(C, BLOCK_C)
    splits = tl.cdiv(S, rows_per_split)
    partial = program // channel_blocks
    start = (partial % splits) * rows_per_split
    c = (program % channel_blocks) * BLOCK_C + tl.arange(0, BLOCK_C)
    return partial // splits, start, tl.minimum(start + rows_per_split, S), c, partial.to(tl.int64)


@triton.jit
def partials_tile(
    sample, group, first_split, first_channel, splits, C, D, BLOCK_P: tl.constexpr, BLOCK_D: tl.constexpr
):
    """A tile of one group's partial sums, which are laid out as [sample, split, 2, C]."""
    split = first_split + tl.arange(0, BLOCK_P)
    d = first_channel + tl.arange(0, BLOCK_D)
    offsets = (sample.to(tl.int64) * splits + split[:, None]) * 2 * C + group * D + d[None, :]
    return offsets, (split < splits)[:, None] & (d < D)[None, :], split


@triton.jit
def per_channel(values, c, c_mask, DEFAULT: tl.constexpr):
    if values is None:
        loaded = tl.full(c.shape, DEFAULT, tl.float32)
    else:
        loaded = tl.load(values + c, mask=c_mask, other=0.0).to(tl.float32)
    return loaded


@triton.jit
def per_group(pairs, sample, c, c_mask, G, D):
    """Both numbers of a [sample, group, 2] table, repeated for each channel."""
    at = pairs + (sample.to(tl.int64) * G + c // D) * 2
    return tl.load(at, mask=c_mask, other=0.0), tl.load(at + 1, mask=c_mask, other=0.0)
