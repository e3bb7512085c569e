# mypy: ignore-errors
"""A thread takes 4 channels of a strip: some rows of one column. Each value that it loads serves several rows."""

import torch
import triton
import triton.language as tl

_TILE, _WARPS = 512, 4
_MOST_ROWS = 7


@triton.jit
def _strips(first, N, H, W, ROWS: tl.constexpr, BLOCK_S: tl.constexpr):
    """The sample, the top row and the column of each, in maps of H by W, and whether there is such a strip."""
    strip, per_column = first + tl.arange(0, BLOCK_S)[:, None], (H + ROWS - 1) // ROWS
    return strip // W // per_column, strip // W % per_column * ROWS, strip % W, strip < N * per_column * W


@triton.jit
def _column(maps, n, top, w, c, mask, H, W, C, ROWS: tl.constexpr):
    """Zeros beyond the edges."""
    at, mask, rows = maps + ((n * H + top) * W + w) * C + c, mask & (w >= 0) & (w < W) & (c < C), ()
    for row in tl.static_range(ROWS):
        rows += (tl.load(at + row * W * C, mask=mask & (top + row >= 0) & (top + row < H), other=0.0).to(tl.float32),)
    return rows


@triton.jit
def depthwise_forward(
    x, taps, bias, y, N, SIZES: tl.constexpr, ROWS: tl.constexpr, BLOCK_S: tl.constexpr, BLOCK_C: tl.constexpr
):
    C: tl.constexpr = SIZES[0]
    H: tl.constexpr = SIZES[1]
    W: tl.constexpr = SIZES[2]
    KH: tl.constexpr = SIZES[3]
    KW: tl.constexpr = SIZES[4]
    OH: tl.constexpr = H + 2 * SIZES[5] - KH + 1
    OW: tl.constexpr = W + 2 * SIZES[6] - KW + 1
    PER_STRIP: tl.constexpr = (C + BLOCK_C - 1) // BLOCK_C
    c = tl.program_id(0) % PER_STRIP * BLOCK_C + tl.arange(0, BLOCK_C)[None, :]
    n, top, w, mask = _strips(tl.program_id(0) // PER_STRIP * BLOCK_S, N, OH, OW, ROWS, BLOCK_S)
    zeros = tl.full([BLOCK_S, BLOCK_C], 0, tl.int32)
    totals = (zeros.to(tl.float32),) * ROWS
    for across in range(KW):
        values = _column(x, n, top - SIZES[5], w + across - SIZES[6], c, mask, H, W, C, ROWS + KH - 1)
        for down in tl.static_range(KH):
            tap, added = tl.load(taps + (down * KW + across) * C + c + zeros, mask=c < C).to(tl.float32), ()
            for row in tl.static_range(ROWS):
                added += (totals[row] + values[row + down] * tap,)
            totals = added
    offset = 0.0 if bias is None else tl.load(bias + c + zeros, mask=c < C).to(tl.float32)
    for row in tl.static_range(ROWS):
        at = y + ((n * OH + top + row) * OW + w) * C + c
        tl.store(at, (totals[row] + offset).to(y.dtype.element_ty), mask=mask & (top + row < OH) & (c < C))


@triton.jit
def depthwise_tap_gradients(
    x, dy, sums, N, PARTS, SIZES: tl.constexpr, ROWS: tl.constexpr, BLOCK_S: tl.constexpr, BLOCK_C: tl.constexpr
):
    C: tl.constexpr = SIZES[0]
    H: tl.constexpr = SIZES[1]
    W: tl.constexpr = SIZES[2]
    KH: tl.constexpr = SIZES[3]
    KW: tl.constexpr = SIZES[4]
    OH: tl.constexpr = H + 2 * SIZES[5] - KH + 1
    OW: tl.constexpr = W + 2 * SIZES[6] - KW + 1
    across, part = tl.program_id(0), tl.program_id(2)
    channels = tl.program_id(1) * BLOCK_C + tl.arange(0, BLOCK_C)
    totals = (tl.full([BLOCK_S, BLOCK_C], 0, tl.float32),) * KH
    for first in range(part * BLOCK_S, N * ((OH + ROWS - 1) // ROWS) * OW, PARTS * BLOCK_S):
        n, top, w, mask = _strips(first, N, OH, OW, ROWS, BLOCK_S)
        values = _column(x, n, top - SIZES[5], w + across - SIZES[6], channels[None, :], mask, H, W, C, ROWS + KH - 1)
        gradients = _column(dy, n, top, w, channels[None, :], mask, OH, OW, C, ROWS)
        for row in tl.static_range(ROWS):
            added = ()
            for down in tl.static_range(KH):
                added += (totals[down] + values[row + down] * gradients[row],)
            totals = added
    for down in tl.static_range(KH):
        tl.store(sums + ((part * KH + down) * KW + across) * C + channels, tl.sum(totals[down], 0), mask=channels < C)


def _settings(x, filter_sides, padding, height: int):
    """The constants, and the number of blocks of strips."""
    channels, width = x.shape[-1], x.shape[2] + 2 * padding[1] - filter_sides[1] + 1
    rows, block_c = triton.cdiv(height, triton.cdiv(height, _MOST_ROWS)), 32 if channels % 64 else 64
    blocks = triton.cdiv(len(x) * triton.cdiv(height, rows) * width, _TILE // block_c)
    return ((channels, *x.shape[1:3], *filter_sides, *padding), rows, _TILE // block_c, block_c), blocks


def forward(x, taps, bias, y, padding) -> None:
    constants, blocks = _settings(x, taps.shape[:2], padding, y.shape[1])
    with torch.cuda.device_of(x):
        depthwise_forward[(blocks * triton.cdiv(x.shape[-1], constants[-1]),)](
            x, taps, bias, y, len(x), *constants, num_warps=_WARPS, num_stages=1, enable_fp_fusion=True
        )


def backward(x, dy, sums, padding) -> None:
    parts, _, across, channels = sums.shape
    constants, _ = _settings(x, sums.shape[1:3], padding, dy.shape[1])
    with torch.cuda.device_of(x):
        depthwise_tap_gradients[across, triton.cdiv(channels, constants[-1]), parts](
            x, dy, sums, len(x), parts, *constants, num_warps=_WARPS, num_stages=1, enable_fp_fusion=True
        )
