# mypy: ignore-errors
import torch
import triton
import triton.language as tl

_BLOCK, _BLOCK_ROWS, _BLOCK_COLUMNS = 2048, 16, 128


@triton.jit
def normal_share(x):
    """The normal distribution's cumulative value and density, from one exponential.

    It is Abramowitz and Stegun's formula 7.1.26. The error of 1e-7 is about that of rounding `1 + erf` to fp32.
    """
    bell = tl.exp2(x * x * -0.7213475204444817)
    t = 1.0 / (1.0 + 0.2316418882663604 * tl.abs(x))
    tail = bell * t * (0.127414796 + t * (-0.142248368 + t * (0.7107068705 + t * (-0.7265760135 + t * 0.5307027145))))
    return tl.where(x < 0, tail, 1.0 - tail), 0.3989422804014327 * bell


@triton.jit
def _share(x, TANH: tl.constexpr):
    """GELU is x times the first value. The second is the first's slope."""
    if TANH:
        square = x * x
        share = 1.0 / (1.0 + tl.exp2(x * (-2.302208198144325 - 0.1029432395800235 * square)))
        return share, share * (1.0 - share) * (1.5957691216057308 + 0.21406444881780076 * square)
    else:
        return normal_share(x)


@triton.jit
def gelu_forward(x, y, size, TANH: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(x + at, mask=at < size).to(tl.float32)
    share, _ = _share(value, TANH)
    tl.store(y + at, (value * share).to(y.dtype.element_ty), mask=at < size)


@triton.jit
def gelu_backward(
    dy, x, dx, sums, R, C, TANH: tl.constexpr, ROWS: tl.constexpr, BLOCK_R: tl.constexpr, BLOCK_C: tl.constexpr
):
    column_blocks = tl.cdiv(C, BLOCK_C)
    part = (tl.program_id(0) // column_blocks).to(tl.int64)
    c = tl.program_id(0) % column_blocks * BLOCK_C + tl.arange(0, BLOCK_C)
    total = tl.full([BLOCK_R, BLOCK_C], 0, tl.float32)
    for first in tl.range(0, ROWS, BLOCK_R, num_stages=3):  # loads run ahead, which saves a quarter of its time
        r = (part * ROWS + first + tl.arange(0, BLOCK_R))[:, None]
        at, mask = r * C + c[None, :], (r < R) & (c < C)[None, :]
        value = tl.load(x + at, mask=mask, other=0.0).to(tl.float32)
        share, slope = _share(value, TANH)
        gradient = tl.load(dy + at, mask=mask, other=0.0).to(tl.float32) * (share + value * slope)
        tl.store(dx + at, gradient.to(dx.dtype.element_ty), mask=mask)
        total += gradient
    tl.store(sums + part * C + c, tl.sum(total, 0), mask=c < C)


def forward(x, y, is_tanh: bool) -> None:
    with torch.cuda.device_of(x):
        gelu_forward[(triton.cdiv(x.numel(), _BLOCK),)](x, y, x.numel(), is_tanh, _BLOCK, enable_fp_fusion=True)


def backward(dy, x, dx, sums, rows_in_part: int, is_tanh: bool) -> None:
    parts, columns = sums.shape
    sizes = x.shape[:-1].numel(), columns, is_tanh, rows_in_part, _BLOCK_ROWS, _BLOCK_COLUMNS
    with torch.cuda.device_of(x):
        gelu_backward[(parts * triton.cdiv(columns, _BLOCK_COLUMNS),)](dy, x, dx, sums, *sizes, enable_fp_fusion=True)
