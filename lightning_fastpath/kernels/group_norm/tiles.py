# mypy: ignore-errors
"""Addressing shared by the forward and backward kernels. `launch.py` explains the words.

S counts rows, C channels and G groups, and D is the size of a group.
"""

import triton
import triton.language as tl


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
    member = (tl.arange(0, T.groups)[:, None] == (in_band // D)[None, :]) & c_mask[None, :]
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
def to_groups(values, member):
    """Sums of a value for each channel."""
    return tl.sum(tl.where(member, values[None, :], 0.0), 1)


@triton.jit
def to_channels(values, member):
    """A value for each group, repeated for its channels."""
    return tl.sum(tl.where(member, values[:, None], 0.0), 0)


@triton.jit
def tile_to_groups(values, member, T: tl.constexpr):
    """Sums of a tile that is zero where it is masked."""
    if T.groups == 1:
        sums = tl.full([1], 0.0, tl.float32) + tl.sum(values)
    else:
        sums = to_groups(tl.sum(values, 0), member)
    return sums


@triton.jit
def parts_tile(sample, first, parts, G, g, g_mask, FIELDS: tl.constexpr, BLOCK: tl.constexpr):
    """Offsets of the first field, and the mask, in a table of partial results: [sample, part, field, group]."""
    part = first + tl.arange(0, BLOCK)
    return (sample * parts + part[:, None]) * FIELDS * G + g[None, :], (part < parts)[:, None] & g_mask[None, :]
