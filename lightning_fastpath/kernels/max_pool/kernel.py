# mypy: ignore-errors
"""A program takes some pixels of the map that it writes, and some channels of each."""

import torch
import triton
import triton.language as tl

_TILE, _MAX_CHANNELS = 2048, 128
_SIZES = ["pixels", "H", "W", "OH", "OW"]


@triton.jit
def _tile(pixels, C, rows, columns, BLOCK_P: tl.constexpr, BLOCK_C: tl.constexpr):
    """Each element's image, row, column and channel, its offset, and whether it exists."""
    channel_blocks = tl.cdiv(C, BLOCK_C)
    p = (tl.program_id(0) // channel_blocks * BLOCK_P + tl.arange(0, BLOCK_P))[:, None]
    c = (tl.program_id(0) % channel_blocks * BLOCK_C + tl.arange(0, BLOCK_C))[None, :]
    return p // (rows * columns), p // columns % rows, p % columns, c, p.to(tl.int64) * C + c, (p < pixels) & (c < C)


@triton.jit(do_not_specialize=_SIZES)
def max_pool_forward(
    x, y, places, pixels, C, H, W, OH, OW,
    KH: tl.constexpr, KW: tl.constexpr, SH: tl.constexpr, SW: tl.constexpr, PH: tl.constexpr, PW: tl.constexpr,
    BLOCK_P: tl.constexpr, BLOCK_C: tl.constexpr,
):  # fmt: skip
    n, oh, ow, c, at, mask = _tile(pixels, C, OH, OW, BLOCK_P, BLOCK_C)
    best = tl.full([BLOCK_P, BLOCK_C], float("-inf"), tl.float32)
    place = tl.full([BLOCK_P, BLOCK_C], -1, tl.int32)
    for k in tl.static_range(KH * KW):
        h, w = oh * SH - PH + k // KW, ow * SW - PW + k % KW
        is_inside = mask & (h >= 0) & (h < H) & (w >= 0) & (w < W)
        value = tl.load(x + ((n * H + h) * W + w).to(tl.int64) * C + c, mask=is_inside).to(tl.float32)
        # As in torch: the first of equal values, and the last NaN.
        wins = is_inside & ((value > best) | (value != value) | (place < 0))
        best, place = tl.where(wins, value, best), tl.where(wins, k, place)
    tl.store(y + at, best.to(y.dtype.element_ty), mask=mask)
    tl.store(places + at, place.to(tl.int8), mask=mask)


@triton.jit(do_not_specialize=_SIZES)
def max_pool_backward(
    dx, dy, places, pixels, C, H, W, OH, OW,
    KH: tl.constexpr, KW: tl.constexpr, SH: tl.constexpr, SW: tl.constexpr, PH: tl.constexpr, PW: tl.constexpr,
    BLOCK_P: tl.constexpr, BLOCK_C: tl.constexpr,
):  # fmt: skip
    """Each element gathers from the windows that hold it, so it needs no atomics."""
    n, h, w, c, at, mask = _tile(pixels, C, H, W, BLOCK_P, BLOCK_C)
    total = tl.zeros([BLOCK_P, BLOCK_C], tl.float32)
    for i in tl.static_range(1 - (KH + SH - 1) // SH, 1):
        for j in tl.static_range(1 - (KW + SW - 1) // SW, 1):
            oh, ow = (h + PH) // SH + i, (w + PW) // SW + j
            kh, kw = h + PH - oh * SH, w + PW - ow * SW
            holds = mask & (oh >= 0) & (oh < OH) & (kh < KH) & (ow >= 0) & (ow < OW) & (kw < KW)
            window = ((n * OH + oh) * OW + ow).to(tl.int64) * C + c
            is_largest = tl.load(places + window, mask=holds, other=-1) == kh * KW + kw
            total += tl.where(is_largest, tl.load(dy + window, mask=holds).to(tl.float32), 0.0)
    tl.store(dx + at, total.to(dx.dtype.element_ty), mask=mask)


def run(kernel, written, large, pooled, places, window) -> None:
    channels = written.shape[1]
    pixels, block_c = written.numel() // channels, min(triton.next_power_of_2(channels), _MAX_CHANNELS)
    block_p, sides = _TILE // block_c, (*large.shape[2:], *pooled.shape[2:])
    grid = (triton.cdiv(pixels, block_p) * triton.cdiv(channels, block_c),)
    with torch.cuda.device_of(written):
        kernel[grid](large, pooled, places, pixels, channels, *sides, *window, block_p, block_c, enable_fp_fusion=True)
