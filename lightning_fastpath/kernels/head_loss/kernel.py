# mypy: ignore-errors
import torch
import triton
import triton.language as tl

_BLOCK, _WARPS = 2048, 4


@triton.jit
def log_sum_exp(logits, sums, narrow, STRIDE: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    peak, total = tl.full([], -3e38, tl.float32), tl.full([BLOCK], 0, tl.float32)
    for first in range(0, STRIDE, BLOCK):
        c = first + tl.arange(0, BLOCK)
        stored = tl.load(logits + row * STRIDE + c, mask=c < STRIDE)  # by the stride, which keeps the loads wide
        if WIDTH < STRIDE:
            tl.store(narrow + row * WIDTH + c, stored, mask=c < WIDTH)
        x = tl.where(c < WIDTH, stored.to(tl.float32), -float("inf"))
        higher = tl.maximum(peak, tl.max(x, 0))
        peak, total = higher, total * tl.exp(peak - higher) + tl.exp(x - higher)
    tl.store(sums + 2 * row, peak)
    tl.store(sums + 2 * row + 1, tl.log(tl.sum(total, 0)))


@triton.jit
def logit_gradients(
    logits, sums, targets, scales, out, first, count, STRIDE: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr
):
    row, c = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    count, first = tl.multiple_of(count, 8), tl.multiple_of(first, 8)
    x = tl.load(logits + row * STRIDE + first + c, mask=c < count).to(tl.float32)
    share = tl.exp(x - tl.load(sums + 2 * row) - tl.load(sums + 2 * row + 1))
    gradient = (share - (first + c == tl.load(targets + row).to(tl.int32)).to(tl.float32)) * tl.load(scales + row)
    tl.store(out + row * count + c, tl.where(first + c < WIDTH, gradient, 0.0).to(out.dtype.element_ty), mask=c < count)


def forward(logits, narrow):
    """Each row's peak, and the log of its sum below that. Added up, a large peak would round the second away."""
    sums = logits.new_empty(len(logits), 2, dtype=torch.float32)
    with torch.cuda.device_of(logits):
        log_sum_exp[(len(logits),)](logits, sums, narrow, logits.shape[1], narrow.shape[-1], _BLOCK, num_warps=_WARPS)
    return sums


def backward(logits, sums, targets, scales, out, first: int, width: int) -> None:
    rows, count = out.shape
    with torch.cuda.device_of(logits):
        logit_gradients[rows, triton.cdiv(count, _BLOCK)](
            logits, sums, targets, scales, out, first, count, logits.shape[1], width, _BLOCK, num_warps=_WARPS
        )
