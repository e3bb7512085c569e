# mypy: ignore-errors
import torch
import triton
import triton.language as tl

_ROWS, _COLUMNS, _DEPTH = 128, 128, 32
_LAUNCH = {"num_warps": 8, "num_stages": 3}


@triton.jit
def _add_product(left, right, total, SPLITS: tl.constexpr):
    if SPLITS:
        left_high, right_high = left.to(tl.bfloat16), right.to(tl.bfloat16)
        left_low = (left - left_high.to(tl.float32)).to(tl.bfloat16)
        right_low = (right - right_high.to(tl.float32)).to(tl.bfloat16)
        total = tl.dot(left_high, right_high, tl.dot(left_low, right_high, tl.dot(left_high, right_low, total)))
    else:
        total = tl.dot(left, right, total, input_precision="ieee")
    return total


@triton.jit
def group_products(
    a, w, out, ends, G, M, N, K, a_m, a_k, w_g, w_k, w_n,
    GROUPS: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, SPLITS: tl.constexpr,
):  # fmt: skip
    """Each group starts a new tile of rows. The rows after the last group are one more, with nothing to sum."""
    groups = tl.arange(0, GROUPS)
    stops = tl.minimum(tl.load(ends + groups, mask=groups < G, other=M), M)
    starts = tl.minimum(tl.load(ends + groups - 1, mask=(groups > 0) & (groups <= G), other=0), M)
    tiles = tl.where(groups <= G, tl.cdiv(stops - starts, BLOCK_M), 0)
    passed = tl.cumsum(tiles, 0)
    tile = tl.program_id(0)
    group = tl.sum((passed <= tile).to(tl.int32), 0)
    own = groups == group
    first = tl.sum(tl.where(own, starts + (tile - passed + tiles) * BLOCK_M, 0), 0)
    stop = tl.sum(tl.where(own, stops, 0), 0)

    m = (first + tl.arange(0, BLOCK_M)).to(tl.int64)[:, None]
    n = (tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)).to(tl.int64)[None, :]
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for depth in range(0, tl.where(group < G, K, 0), BLOCK_K):
        k = (depth + tl.arange(0, BLOCK_K)).to(tl.int64)
        left = tl.load(a + m * a_m + k[None, :] * a_k, mask=(m < stop) & (k[None, :] < K), other=0.0)
        place = w + group.to(tl.int64) * w_g + k[:, None] * w_k + n * w_n
        right = tl.load(place, mask=(k[:, None] < K) & (n < N), other=0.0)
        total = _add_product(left, right, total, SPLITS)
    tl.store(out + m * N + n, total, mask=(m < stop) & (n < N))


@triton.jit
def group_sums(
    a, b, out, ends, M, K, N, a_m, a_k, b_m, b_n, out_g, out_k, out_n,
    BLOCK_K: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_M: tl.constexpr, SPLITS: tl.constexpr,
):  # fmt: skip
    group = tl.program_id(2)
    start = tl.load(ends + group - 1, mask=group > 0, other=0)
    stop = tl.minimum(tl.load(ends + group), M)
    k = (tl.program_id(0) * BLOCK_K + tl.arange(0, BLOCK_K)).to(tl.int64)[:, None]
    n = (tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)).to(tl.int64)[None, :]
    total = tl.zeros((BLOCK_K, BLOCK_N), tl.float32)
    for first in range(start, stop, BLOCK_M):
        m = (first + tl.arange(0, BLOCK_M)).to(tl.int64)
        left = tl.load(a + m[None, :] * a_m + k * a_k, mask=(m[None, :] < stop) & (k < K), other=0.0)
        right = tl.load(b + m[:, None] * b_m + n * b_n, mask=(m[:, None] < stop) & (n < N), other=0.0)
        total = _add_product(left, right, total, SPLITS)
    tl.store(out + group.to(tl.int64) * out_g + k * out_k + n * out_n, total, mask=(k < K) & (n < N))


def products(rows, weights, ends, splits):
    (count, depth), (groups, _, width) = rows.shape, weights.shape
    out = rows.new_empty((count, width))
    grid = (triton.cdiv(count, _ROWS) + groups, triton.cdiv(width, _COLUMNS))
    group_products[grid](
        rows, weights, out, ends, groups, count, width, depth, *rows.stride(), *weights.stride(),
        triton.next_power_of_2(groups + 1), _ROWS, _COLUMNS, _DEPTH, splits, **_LAUNCH,
    )  # fmt: skip
    return out


def sums(rows, gradient, ends, weights, splits):
    """``rows.T @ gradient`` over each group's rows, laid out as ``weights`` are."""
    out = torch.empty_like(weights)
    groups, depth, width = out.shape
    group_sums[triton.cdiv(depth, _ROWS), triton.cdiv(width, _COLUMNS), groups](
        rows, gradient, out, ends, len(rows), depth, width, *rows.stride(), *gradient.stride(), *out.stride(),
        _ROWS, _COLUMNS, _DEPTH, splits, **_LAUNCH,
    )  # fmt: skip
    return out
